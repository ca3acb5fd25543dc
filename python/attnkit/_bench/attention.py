"""The attention workloads. Our pages are shuffled; a PyTorch peer gets contiguous data, its best case."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnkit
from attnkit import reference
from attnkit._bench.workload import Shape, Trial, relative_error, rounding_tolerance

Call = dict[str, Any]


def paged_call(s: Shape, latent_size: int = 0) -> Call:
    width = -(-s.length // s.page_size)
    keys = s.random(s.batch * width, s.page_size, s.kv_heads, s.head_size)
    call = {
        "query": s.random(s.batch * s.queries, s.heads, s.head_size) * 2,
        "key_cache": keys,
        "value_cache": keys[..., :latent_size] if latent_size else s.random(*keys.shape),
        "block_tables": torch.randperm(len(keys), dtype=torch.int32).view(s.batch, width),
        "context_lens": torch.full((s.batch,), s.length, dtype=torch.int32),
    }
    return call | {"query_lens": torch.full((s.batch,), s.queries)} if s.queries > 1 else call


def contiguous(s: Shape, call: Call, cache: str) -> torch.Tensor:
    rows: torch.Tensor = call[cache][call["block_tables"]].flatten(1, 2)
    return rows[:, : s.length].transpose(1, 2).contiguous()


def _folded_query(s: Shape, call: Call) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each group's heads as rows of their KV head, and the causal mask of those rows if they need one."""
    group = s.heads // s.kv_heads
    query = call["query"].view(s.batch, s.queries, s.kv_heads, group, -1).transpose(1, 2).flatten(2, 3)
    positions = torch.arange(s.length - s.queries, s.length).repeat_interleave(group)
    return query.contiguous(), torch.arange(s.length) <= positions[:, None] if s.queries > 1 else None


def _sdpa_peer(s: Shape, call: Call) -> Callable[[], object]:
    keys, values = contiguous(s, call, "key_cache"), contiguous(s, call, "value_cache")
    if s.queries == s.length:
        query = call["query"].unflatten(0, (s.batch, -1)).transpose(1, 2).contiguous()
        return lambda: sdpa(query, keys, values, is_causal=True, enable_gqa=True)
    query, mask = _folded_query(s, call)
    return lambda: sdpa(query, keys, values, mask)


def _sampled_error(s: Shape, call: Call) -> float:
    """Against the reference, for up to 16 tokens each of the first and the last sequence."""
    sequences = torch.tensor([0, s.batch - 1]).unique()
    offsets = torch.linspace(0, s.queries - 1, min(s.queries, 16)).long()
    rows = (sequences[:, None] * s.queries + offsets).flatten()
    sample = call | {name: call[name][rows] for name in ("query", "mask") if name in call}
    sample |= {name: call[name][sequences] for name in ("block_tables", "context_lens")}
    sample["query_lens"] = torch.full_like(sequences, len(offsets))
    sample["query_positions"] = (s.length - s.queries + offsets).repeat(len(sequences))
    return relative_error(attnkit.paged_attention(**call)[rows], reference.paged_attention(**sample))


def _trial(s: Shape, call: Call, peer: Callable[[], object]) -> Trial:
    query, keys, values = call["query"], call["key_cache"], call["value_cache"]
    channels = s.head_size + values.shape[3:].numel()
    stored = s.head_size if values.data_ptr() == keys.data_ptr() else channels
    return Trial(
        ours=functools.partial(attnkit.paged_attention, **call),
        peer=peer,
        error=functools.partial(_sampled_error, s, call),
        tolerance=rounding_tolerance(query.dtype) if query.is_floating_point() else 0.05,
        operand=query,
        bytes_read=s.batch * s.length * s.kv_heads * stored * keys.itemsize,
        operations=2 * s.batch * s.heads * s.visible_pairs * channels,
    )


def against_sdpa(s: Shape) -> Trial:
    call = paged_call(s)
    return _trial(s, call, _sdpa_peer(s, call))


def call_overhead(s: Shape) -> Trial:
    return dataclasses.replace(against_sdpa(s), operand=None)


def latent(s: Shape) -> Trial:
    call = paged_call(s, s.latent_size)
    keys = contiguous(s, call, "key_cache")
    query, mask = _folded_query(s, call)

    def peer() -> object:
        scores = (query * s.head_size**-0.5) @ keys.mT
        scores = scores if mask is None else scores.masked_fill_(~mask, -torch.inf)
        return scores.softmax(-1) @ keys[..., : s.latent_size]

    return _trial(s, call, peer)


def against_plain(change: Callable[[Shape, Call], Call]) -> Callable[[Shape], Trial]:
    """Our call with the arguments that `change` gives, beside our call without them."""

    def prepare(s: Shape) -> Trial:
        call = paged_call(s)
        return _trial(s, call | change(s, call), functools.partial(attnkit.paged_attention, **call))

    return prepare


def _codes(like: torch.Tensor) -> torch.Tensor:
    return torch.randint_like(like, -127, 128, dtype=torch.int8)


def int8_cache(s: Shape, call: Call) -> Call:
    key_scale, value_scale = (torch.rand(2, s.kv_heads, s.head_size) + 0.5) / 70
    caches = {name: _codes(call[name]) for name in ("key_cache", "value_cache")}
    return caches | {"key_scale": key_scale, "value_scale": value_scale}


def int8_cache_per_token(s: Shape, call: Call) -> Call:
    key_scale, value_scale = (torch.rand(2, *call["key_cache"].shape[:3], 1) + 0.5) / 70
    return int8_cache(s, call) | {"key_scale": key_scale, "value_scale": value_scale}


def all_int8(s: Shape, call: Call) -> Call:
    scale = torch.tensor(1 / 50)
    return int8_cache(s, call) | {"query": _codes(call["query"]), "query_scale": scale, "key_scale": scale}


def alibi(s: Shape, call: Call) -> Call:
    return {"alibi_slopes": 2 ** -torch.linspace(8 / s.heads, 8, s.heads)}


def softcap(s: Shape, call: Call) -> Call:
    return {"softcap": 30.0}


def mask(s: Shape, call: Call) -> Call:
    return {"mask": torch.rand(len(call["query"]), 1, s.length) < 0.9}


def nz_layout(s: Shape, call: Call) -> Call:
    def regroup(cache: torch.Tensor) -> object:
        group = 16 if s.head_size % 16 == 0 else s.head_size
        return cache.unflatten(3, (-1, group)).movedim(1, 3).contiguous().movedim(3, 1)

    return {name: regroup(call[name]) for name in ("key_cache", "value_cache")}
