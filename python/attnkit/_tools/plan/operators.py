"""Each operator's sizes, and the call that they stand for on either kind of chip."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import attnkit
from attnkit._arrays import HAVE_TORCH, AnyArray, dtype_named, empty, indices, library_of
from attnkit._ops import training_operators

Inputs = dict[str, Any]
Call = tuple[Callable[..., Any], Inputs]  # an operator's function, and its arguments


def _like() -> AnyArray:
    if not HAVE_TORCH:
        return np.empty(0)
    import torch

    return torch.empty(0)


def _untouched(shape: list[int], dtype: str) -> AnyArray:
    """Planning reads no data, so this array is never touched and takes only address space."""
    return empty(_like(), shape, dtype_named(_like(), dtype))


def _repeated(shape: list[int], dtype: str, value: int = 1) -> AnyArray:
    one = _untouched([1], dtype)
    one[:] = value
    return library_of(one).broadcast_to(one, shape)


def _described(dtype: str, **shapes: list[int]) -> Inputs:
    return {name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}


def _paged_arguments(s: Namespace) -> dict[str, AnyArray]:
    """The cache has one page, which every entry of the block tables names."""
    return {
        "query": _repeated([s.batch * s.queries, s.heads, s.head_size], s.dtype),
        "key_cache": _repeated([1, s.page_size, s.kv_heads, s.head_size], s.dtype),
        "block_tables": _repeated([s.batch, -(-s.length // s.page_size)], "int32", 0),
        "context_lens": _repeated([s.batch], "int64", s.length),
        "query_lens": _repeated([s.batch], "int64", s.queries),
    }


def _paged_call(s: Namespace) -> Call:
    paged = _paged_arguments(s)
    return attnkit.paged_attention, paged | {"value_cache": paged["key_cache"]}


def _rope_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    splits = [heads * s.head_size for heads in (s.heads, s.kv_heads, s.kv_heads)]
    angles, cache = [s.batch, 1, 1, s.head_size], [s.batch, s.length, s.kv_heads, s.head_size]
    inputs = _described(s.dtype, qkv=[s.batch, 1, sum(splits)], cos=angles, sin=angles)
    inputs |= _described("float32", quant_scale=[s.head_size]) | _described(
        "int8", k_cache=cache, v_cache=cache
    )
    return inputs | _described("int32", quant_offset=[s.head_size], indice=[s.batch]), {"size_splits": splits}


def _rope_call(s: Namespace) -> Call:
    query, rows = (_repeated([s.batch, heads, s.head_size], s.dtype) for heads in (s.heads, s.kv_heads))
    angles = _repeated([s.batch, s.head_size], s.dtype)
    keys, values = _untouched([2, s.batch, 1, s.kv_heads, s.head_size], "int8")
    slots = indices(query, np.arange(s.batch))
    arguments = {"query": query, "key": rows, "value": rows, "cos": angles, "sin": angles, "slots": slots}
    arguments |= {"key_cache": keys, "value_cache": values, "key_scale": 1, "value_scale": 1}
    return attnkit.rope_quant_kvcache, arguments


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


def _ring_call(s: Namespace) -> Call:
    """Our plan is the same for both orders of TND's statistics."""
    inputs, _ = _ring_inputs(s)
    out, statistic = (_repeated(**inputs[name]) for name in ("prev_attn_out", "prev_softmax_max"))
    state = {"out": out, "max": statistic, "sum": statistic}
    arguments = {f"{side}_{part}": x for side in ("prev", "cur") for part, x in state.items()}
    arguments["layout"] = "SBH" if s.layout == "SBH" else "TND-token-major"
    return training_operators.ring_attention_update, arguments


def _indexer_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    width, rows = -(-s.length // s.page_size), [s.batch, s.queries, s.heads]
    key = [s.batch * width, s.page_size, s.kv_heads, s.head_size]
    inputs = _described(s.dtype, query=[*rows, s.head_size], key=key, weights=rows)
    inputs |= _described("int32", block_table=[s.batch, width], actual_seq_lengths_key=[s.batch])
    inputs["actual_seq_lengths_key"]["values"] = [s.length] * s.batch
    return inputs, {"sparse_count": s.top_k}


def _indexer_call(s: Namespace) -> Call:
    paged = _paged_arguments(s)
    return attnkit.lightning_indexer, paged | {"weights": paged["query"][..., 0], "top_k": s.top_k}


def _floyd_inputs(s: Namespace) -> tuple[Inputs, Inputs]:
    pairs, first, second = (
        [s.batch, s.heads, *axes, s.head_size] for axes in ((s.n, s.m), (s.n, s.k), (s.k, s.m))
    )
    inputs = _described(s.dtype, query=pairs, key1=first, value1=first, key2=second, value2=second)
    inputs |= _described(s.dtype, dy=pairs, attention_in=pairs)
    return inputs | _described("float32", softmax_max=[*pairs[:4], 8], softmax_sum=[*pairs[:4], 8]), {}


def _floyd_call(s: Namespace) -> Call:
    inputs, _ = _floyd_inputs(s)
    arguments = {name: _repeated(**inputs[name]) for name in ("query", "key1", "value1", "key2", "value2")}
    arguments |= dict.fromkeys(("out", "grad_out"), arguments["query"])
    arguments |= dict.fromkeys(("softmax_max", "softmax_sum"), _repeated(**inputs["softmax_max"])[..., 0])
    return training_operators.floyd_attention_grad, arguments


class Plannable(NamedTuple):
    sizes: dict[str, int]  # the flags, with their defaults
    call: Callable[[Namespace], Call]  # for the CPU
    cann_inputs: Callable[[Namespace], tuple[Inputs, Inputs]] | None = None  # CANN's inputs and attributes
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
