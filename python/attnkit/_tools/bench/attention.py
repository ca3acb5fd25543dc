"""The attention workloads."""

import dataclasses
import functools
from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnkit
from attnkit import reference
from attnkit._arrays import values_per_element
from attnkit._tools.bench import baselines
from attnkit._tools.bench.paged import (
    Call,
    contiguous,
    dense_form,
    folded_query,
    paged_call,
    query_lens,
    ragged_call,
)
from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance


def _sampled_error(call: Call) -> float:
    """The error against the reference, for 16 tokens each of the first and the last sequence."""
    counts = query_lens(call)
    sequences = torch.tensor([0, len(counts) - 1]).unique()
    from_end = (torch.linspace(0, 1, min(int(counts.max()), 16)) * (counts[sequences, None] - 1)).long() + 1
    rows = (counts.cumsum(0)[sequences, None] - from_end).flatten()
    sample = call | {name: call[name][rows] for name in ("query", "mask") if name in call}
    sample |= {name: call[name][sequences] for name in ("block_tables", "context_lens")}
    sample["query_lens"] = torch.full_like(sequences, from_end.shape[1])
    sample["query_positions"] = (sample["context_lens"][:, None] - from_end).flatten()
    return relative_error(attnkit.paged_attention(**call)[rows], reference.paged_attention(**sample))


def _trial(s: Shape, call: Call, baseline: Callable[[], object]) -> Trial:
    query, keys, values = call["query"], call["key_cache"], call["value_cache"]
    channels = s.head_size + values.shape[3:].numel() * values_per_element(values)
    stored = [keys] if values.data_ptr() == keys.data_ptr() else [keys, values]
    stored += [x for name, x in call.items() if name.endswith(("_scale", "_zero")) and x.ndim > 2]
    token_bytes = sum(x[0].nbytes for x in stored) / s.page_size
    sequences = zip(call["context_lens"].tolist(), query_lens(call).tolist(), strict=True)
    pairs = sum(
        dataclasses.replace(s, length=length, queries=count).visible_pairs for length, count in sequences
    )
    return Trial(
        ours=functools.partial(attnkit.paged_attention, **call),
        baseline=baseline,
        error=functools.partial(_sampled_error, call),
        tolerance=rounding_tolerance(query.dtype) if query.is_floating_point() else 0.05,
        operand=query,
        bytes_read=round(int(call["context_lens"].sum()) * token_bytes),
        operations=2 * s.heads * pairs * channels,
    )


def _sdpa(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, causal: bool
) -> torch.Tensor:
    return sdpa(query, keys, values, mask, is_causal=causal, enable_gqa=causal)


def against_sdpa(s: Shape, ragged: bool = False) -> Trial:
    call = ragged_call(s) if ragged else paged_call(s)
    trial = _trial(s, call, dense_form(_sdpa, call)[0])
    return dataclasses.replace(trial, libraries=baselines.of_attention(s, call))


def call_overhead(s: Shape) -> Trial:
    return dataclasses.replace(against_sdpa(s), operand=None)


def latent(s: Shape) -> Trial:
    call = paged_call(s, s.latent_size)
    keys = contiguous(call, "key_cache")
    query, mask = folded_query(call)

    def baseline() -> object:
        scores = (query * s.head_size**-0.5) @ keys.mT
        scores = scores if mask is None else scores.masked_fill_(~mask, -torch.inf)
        return scores.softmax(-1) @ keys[..., : s.latent_size]

    return dataclasses.replace(_trial(s, call, baseline), libraries=baselines.compiled(baseline))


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


def _written(call: Call, arrays: Call) -> Call:
    """Fills a quantised cache and its scales with the call's keys and values."""
    key, value = (call[name].flatten(0, 1) for name in ("key_cache", "value_cache"))
    attnkit.write_kv_cache(key, value, slots=torch.arange(len(key)), **arrays)
    return arrays


def fp8_cache(s: Shape, call: Call) -> Call:
    """As vLLM stores it, with one scale for the keys and one for the values."""
    caches = {
        name: torch.empty_like(call[name], dtype=torch.float8_e4m3fn) for name in ("key_cache", "value_cache")
    }
    return _written(call, caches | {"key_scale": torch.tensor(0.5), "value_scale": torch.tensor(2.0)})


def _cache_with_page_scales(s: Shape, call: Call, dtype: torch.dtype, width: int) -> Call:
    pages = len(call["key_cache"])
    keys, values = (torch.empty(pages, s.page_size, s.kv_heads, width, dtype=dtype) for _ in range(2))
    return {
        "key_cache": keys,
        "value_cache": values,
        "key_scale": torch.zeros(pages, 1, s.kv_heads, 2, s.head_size),
    }


def int8_cache_per_page(s: Shape, call: Call) -> Call:
    """As PagedKVCache stores it."""
    arrays = _cache_with_page_scales(s, call, torch.int8, s.head_size)
    return _written(call, arrays | {"value_scale": torch.empty(*arrays["value_cache"].shape[:3], 1)})


def int4_cache(s: Shape, call: Call) -> Call:
    """As PagedKVCache stores it."""
    if s.head_size % 2:
        raise ValueError(f"--head-size is {s.head_size}, but needs to be even for a 4-bit cache")
    arrays = _cache_with_page_scales(s, call, torch.uint8, s.head_size // 2)
    for name in "value_scale", "value_zero":
        arrays[name] = torch.empty(len(call["key_cache"]), s.kv_heads, s.page_size, 1).transpose(1, 2)
    return _written(call, arrays)


def shared_prefix(s: Shape) -> Trial:
    """Forks of one sequence, each with its last 128 tokens in pages of its own, beside the plain call."""
    width = -(-s.length // s.page_size)
    shared = max(s.length - 128, 0) // s.page_size
    pages = shared + s.batch * (width - shared)
    call = paged_call(dataclasses.replace(s, length=s.page_size))
    call |= {
        name: s.random(pages, s.page_size, s.kv_heads, s.head_size) for name in ("key_cache", "value_cache")
    }
    prefix, own = torch.randperm(pages, dtype=torch.int32).tensor_split([shared])
    call["block_tables"] = torch.cat([prefix.expand(s.batch, -1), own.view(s.batch, -1)], 1)
    call["context_lens"].fill_(s.length)
    trial = _trial(s, call | {"share_prefixes": True}, functools.partial(attnkit.paged_attention, **call))
    return dataclasses.replace(trial, bytes_read=2 * call["key_cache"].nbytes)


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
