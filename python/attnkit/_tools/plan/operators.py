"""Each operator's sizes, and the call that they stand for on either kind of chip."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import attnkit
from attnkit._arrays import HAVE_TORCH, AnyArray, dtype_named, empty, indices, library_of
from attnkit._ops import training_operators

Inputs = dict[str, Any]


def _like() -> AnyArray:
    if not HAVE_TORCH:
        return np.empty(0)
    import torch

    return torch.empty(0)


def _untouched(shape: list[int], dtype: str) -> AnyArray:
    """Planning reads no data, so this takes addresses and no memory."""
    return empty(_like(), shape, dtype_named(_like(), dtype))


def _repeated(shape: list[int], dtype: str, value: int = 1) -> AnyArray:
    one = _untouched([1], dtype)
    one[:] = value
    return library_of(one).broadcast_to(one, shape)


def _described(dtype: str, **shapes: list[int]) -> Inputs:
    return {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}


def _arrays(inputs: Inputs, *names: str) -> list[AnyArray]:
    return [_repeated(**inputs[name]) for name in names]


def _history(s: Namespace) -> dict[str, AnyArray]:
    """Every entry of the tables names the one page."""
    return {
        "query": _repeated([s.batch * s.queries, s.heads, s.head_size], s.dtype),
        "key_cache": _repeated([1, s.page_size, s.kv_heads, s.head_size], s.dtype),
        "block_tables": _repeated([s.batch, -(-s.length // s.page_size)], "int32", 0),
        "context_lens": _repeated([s.batch], "int64", s.length),
        "query_lens": _repeated([s.batch], "int64", s.queries),
    }


def _paged_call(s: Namespace) -> object:
    history = _history(s)
    return attnkit.paged_attention(**history, value_cache=history["key_cache"])


def _rope_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    splits = [heads * s.head_size for heads in (s.heads, s.kv_heads, s.kv_heads)]
    angles, cache = [s.batch, 1, 1, s.head_size], [s.batch, s.length, s.kv_heads, s.head_size]
    inputs = _described(s.dtype, qkv=[s.batch, 1, sum(splits)], cos=angles, sin=angles)
    inputs |= _described("float32", quant_scale=[s.head_size]) | _described(
        "int8", k_cache=cache, v_cache=cache
    )
    return inputs | _described("int32", quant_offset=[s.head_size], indice=[s.batch]), {"size_splits": splits}


def _rope_call(s: Namespace) -> object:
    query, rows = (_repeated([s.batch, heads, s.head_size], s.dtype) for heads in (s.heads, s.kv_heads))
    angles = _repeated([s.batch, s.head_size], s.dtype)
    keys, values = _untouched([2, s.batch, 1, s.kv_heads, s.head_size], "int8")
    slots = indices(query, np.arange(s.batch))
    return attnkit.rope_quant_kvcache(
        query, rows, rows, angles, angles, keys, values, slots, key_scale=1, value_scale=1
    )


def _ring_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    out, statistic = [s.length, s.batch, s.heads * s.head_size], [s.batch, s.heads, s.length, 8]
    inputs: Inputs = {}
    if s.layout != "SBH":
        out, statistic = ([s.batch * s.length, s.heads, last] for last in (s.head_size, 8))
        inputs = _described("int64", actual_seq_qlen=[s.batch + 1])
    for side in "prev", "cur":
        inputs |= _described(s.dtype, **{f"{side}_attn_out": out})
        inputs |= _described("float32", **{f"{side}_softmax_{name}": statistic for name in ("max", "sum")})
    return inputs, {
        "input_layout": s.layout[:3],
        "input_softmax_layout": "TND" if s.layout == "TND-token-major" else "",
    }


def _ring_call(s: Namespace) -> object:
    """Our plan is the same for both orders of TND's statistics."""
    state = _arrays(_ring_inputs(s)[0], "prev_attn_out", "prev_softmax_max", "prev_softmax_sum")
    return training_operators.ring_attention_update(*state, *state, s.layout != "SBH", None)


def _indexer_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    width, rows = -(-s.length // s.page_size), [s.batch, s.queries, s.heads]
    key = [s.batch * width, s.page_size, s.kv_heads, s.head_size]
    inputs = _described(s.dtype, query=[*rows, s.head_size], key=key, weights=rows)
    inputs |= _described("int32", block_table=[s.batch, width], actual_seq_lengths_key=[s.batch])
    inputs["actual_seq_lengths_key"]["values"] = [s.length] * s.batch
    return inputs, {"sparse_count": s.top_k}


def _indexer_call(s: Namespace) -> object:
    history = _history(s)
    return attnkit.lightning_indexer(**history, weights=history["query"][..., 0], top_k=s.top_k)


def _floyd_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    pairs, first, second = (
        [s.batch, s.heads, *axes, s.head_size] for axes in ((s.n, s.m), (s.n, s.k), (s.k, s.m))
    )
    inputs = _described(s.dtype, query=pairs, key1=first, value1=first, key2=second, value2=second)
    inputs |= _described(s.dtype, dy=pairs, attention_in=pairs)
    return inputs | _described("float32", softmax_max=[*pairs[:4], 8], softmax_sum=[*pairs[:4], 8]), {}


def _floyd_call(s: Namespace) -> object:
    *operands, statistic = _arrays(
        _floyd_inputs(s)[0], "query", "key1", "value1", "key2", "value2", "softmax_max"
    )
    saved = (operands[0], statistic[..., 0], statistic[..., 0])
    return training_operators.floyd_attention_grad(
        *operands, None, None, None, None, 0.0, None, *saved, operands[0]
    )


class Plannable(NamedTuple):
    sizes: dict[str, int]  # the flags, with their defaults
    call: Callable[[Namespace], object]  # of our own operator
    cann_inputs: Callable[[Namespace], tuple[Inputs, Inputs]] | None = None  # and attributes
    layouts: tuple[str, ...] = ()


_DECODE = {"batch": 16, "heads": 32, "kv_heads": 8, "head_size": 128, "length": 4096}
OPERATORS = {
    "paged_attention": Plannable(_DECODE | {"queries": 1, "page_size": 16}, _paged_call),
    "rope_quant_kvcache": Plannable(_DECODE, _rope_call, _rope_inputs),
    "ring_attention_update": Plannable(
        {"batch": 2, "heads": 12, "head_size": 128, "length": 1024},
        _ring_call,
        _ring_inputs,
        ("SBH", "TND-token-major", "TND-head-major"),
    ),
    "lightning_indexer": Plannable(
        _DECODE
        | {
            "batch": 4,
            "heads": 64,
            "kv_heads": 1,
            "length": 32768,
            "queries": 1,
            "page_size": 64,
            "top_k": 2048,
        },
        _indexer_call,
        _indexer_inputs,
    ),
    "fused_floyd_attention_grad": Plannable(
        {"batch": 1, "heads": 4, "head_size": 64, "n": 256, "m": 256, "k": 256}, _floyd_call, _floyd_inputs
    ),
}
