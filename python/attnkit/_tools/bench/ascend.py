"""The other workloads through the Ascend layer, each beside our own call on the same tensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit import ascend
from attnkit._tools.bench import attention, sparse, writes
from attnkit._tools.bench.paged import paged_call
from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance


def _trial(s: Shape, through_layer: Callable[[], Any], native: Callable[[], Any]) -> Trial:
    """Runs under the profile "any", which takes every shape but still spends the time to check the rules."""

    def ours() -> Any:
        before = ascend.get_profile()
        ascend.set_profile("any")
        try:
            return through_layer()
        finally:
            ascend.set_profile(before)

    def error() -> float:
        wanted = native().double()
        return relative_error(ours().view_as(wanted), wanted)

    return Trial(ours, native, error, rounding_tolerance(getattr(torch, s.dtype)))


def paged(s: Shape, *, latent: bool = False, int8: bool = False) -> Trial:
    call = paged_call(s, s.latent_size if latent else 0)
    param: dict[str, Any] = {"headNum": s.heads, "kvHeadNum": s.kv_heads, "qkScale": s.head_size**-0.5}
    extra = []
    if s.queries > 1:  # ATB is causal only by a mask
        mask = torch.full((s.queries, s.length), -10000.0).triu(s.length - s.queries + 1).repeat(s.batch, 1)
        extra.append(mask.half() if latent else mask.to(call["query"].dtype))
        param |= {"maskType": 3, "calcType": 1}
    if int8:
        call |= attention.int8_cache(s, call)
        extra += [call["key_scale"].flatten(), call["value_scale"].flatten()]
    if s.queries > 1:
        extra.append(call["query_lens"].int())
    op = ascend.PagedAttentionOperation("any", **param, quantType=int8, mlaVHeadSize=s.latent_size * latent)
    names = ("query", "key_cache", *(() if latent else ("value_cache",)), "block_tables", "context_lens")
    through_layer = functools.partial(op, *(call[name] for name in names), *extra)
    return _trial(s, through_layer, functools.partial(attnkit.paged_attention, **call))


def indexer(s: Shape) -> Trial:
    call = sparse.indexer_call(s)
    query, weights = (call[name].unflatten(0, (s.batch, -1)) for name in ("query", "weights"))
    options = {"actual_seq_lengths_key": call["context_lens"], "block_table": call["block_tables"]}
    return _trial(
        s,
        lambda: ascend.npu_lightning_indexer(
            query, call["key_cache"], weights, **options, layout_key="PA_BSND"
        )[0],
        functools.partial(attnkit.lightning_indexer, **call),
    )


def floyd(s: Shape) -> Trial:
    operands = [s.random(s.batch, s.heads, s.length, s.length, s.head_size) for _ in range(5)]
    return _trial(
        s,
        lambda: ascend.npu_fused_floyd_attention(*operands, scale_value=(2 * s.head_size) ** -0.5)[2],
        functools.partial(attnkit.floyd_attention, *operands),
    )


def merge(s: Shape) -> Trial:
    """torch_npu's function has no `out`, so both sides allocate."""
    first, second = (s.random(s.batch * s.length, s.heads, s.head_size) for _ in range(2))
    lse = torch.randn(2, *first.shape[:2])
    largest = lse[..., None].repeat(1, 1, 1, 8)
    totals = torch.ones_like(largest)
    states = (first, largest[0], totals[0], second, largest[1], totals[1])
    options: Any = {"input_layout": "TND", "input_softmax_layout": "TND"}
    options["actual_seq_qlen"] = torch.tensor([0, len(first)])
    return _trial(
        s,
        lambda: ascend.npu_ring_attention_update(*states, **options)[0],
        lambda: attnkit.merge_attention(first, lse[0], second, lse[1])[0],
    )


def rope(s: Shape) -> Trial:
    heads = [s.heads, s.kv_heads, s.kv_heads]
    fused = s.random(s.batch * s.length, sum(heads), s.head_size)
    cos, sin = s.random(2, len(fused), s.head_size)
    (keys, values), slots = writes.caches_and_slots(s, torch.int8)
    scale = (torch.rand(s.kv_heads, s.head_size) + 1) / 40
    inputs = (fused.flatten(1), cos, sin, keys, values, slots, scale.flatten(), scale.flatten())
    splits, (query, key, value) = [count * s.head_size for count in heads], fused.split(heads, 1)
    return _trial(
        s,
        lambda: ascend.npu_rope_quant_kvcache(*inputs, splits, cache_mode="page")[0],
        lambda: attnkit.rope_quant_kvcache(
            query, key, value, cos, sin, keys, values, slots, key_scale=scale, value_scale=scale
        )[0],
    )
