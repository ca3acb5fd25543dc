"""The serving operators' forms, in the order in which a call tries them, and the arrays that they return.

An allocator takes arrays of any rank and returns some array. The kernel's checks then say what is wrong.
"""

import math
from collections.abc import Sequence
from typing import Any

from attnkit._arrays import AnyArray, DType, empty, library_of, values_per_element
from attnkit._core import MAX_TOP_K
from attnkit._ops.forms import Form
from attnkit._ops.indexer_gradient import indexer_backward
from attnkit._ops.plans import PLAN
from attnkit._ops.tables import Argument, Gradient, Named, flag, option


def _out(query: AnyArray, value_cache: AnyArray, dtype: DType = None) -> AnyArray:
    channels = math.prod(value_cache.shape[3:]) * values_per_element(value_cache)
    return empty(query, (*query.shape[:2], channels), dtype)


def _out_of_any_query(query: AnyArray, value_cache: AnyArray, query_scale: Any, out_dtype: DType) -> AnyArray:
    """Only an int8 query has a scale, and its result is a float."""
    if out_dtype is None and query_scale is not None:
        out_dtype = library_of(query).float32
    return _out(query, value_cache, out_dtype)


def check_out_dtype(out: AnyArray, query_scale: Any) -> None:
    if out is not None or query_scale is None:
        raise ValueError("paged_attention: out_dtype is given, but needs an int8 query and no out")


def _lse(query: AnyArray) -> AnyArray:
    return empty(query, query.shape[:2], library_of(query).float32)


def _keeping_choice(arguments: Named) -> tuple[Named, Named]:
    indices, scores = LIGHTNING_INDEXER[1].call(*arguments.values())
    return {"indices": indices, "scores": scores}, {"indices": indices}


def _attention_forms(name: str, out: Any, *for_out: Argument, added: Sequence[str] = ()) -> list[Form]:
    """With and without ``out=``, and with and without the lse. ``for_out`` serve only to allocate ``out``."""
    return_lse = flag("return_lse")
    return [
        Form(name, {"out": out}, without=["lse"], extra=[*for_out, PLAN], added=added),
        Form(f"{name}.with_lse", {"out": out, "lse": _lse}, extra=[*for_out, return_lse, PLAN], added=added),
        Form(f"{name}_out", {}, without=["lse"], extra=[PLAN], added=added),
        Form(f"{name}_out.with_lse", {"lse": _lse}, extra=[return_lse, PLAN], added=added),
    ]


def _selection_shape(
    query: AnyArray, key_cache: AnyArray, block_tables: AnyArray, top_k: int
) -> tuple[int, ...]:
    heads = block_tables.shape[1:2] if block_tables.ndim == 3 else key_cache.shape[2:3]
    return *query.shape[:1], *heads, top_k if 1 <= top_k <= MAX_TOP_K else 0


def _indices(query: AnyArray, key_cache: AnyArray, block_tables: AnyArray, top_k: int) -> AnyArray:
    return empty(query, _selection_shape(query, key_cache, block_tables, top_k), library_of(query).int32)


def _scores(indices: AnyArray) -> AnyArray:
    return empty(indices, indices.shape, library_of(indices).float32)


PAGED_ATTENTION = [
    # PyTorch's dispatcher spends time on each parameter, given or not, so common calls get a short schema.
    Form("paged_attention.plain", {"out": _out}, only=["query_lens", "scale", "causal"], extra=[PLAN]),
    *_attention_forms(
        "paged_attention",
        _out_of_any_query,
        option("out_dtype", "ScalarType"),
        added=["lookahead", "max_context_len", "share_prefixes"],
    ),
]
SPARSE_ATTENTION = _attention_forms("sparse_attention", _out)
LIGHTNING_INDEXER: list[Form] = [
    Form(
        "lightning_indexer",
        {"indices": _indices},
        without=["scores"],
        extra=[PLAN],
        added=["max_context_len"],
    ),
    Form(
        "lightning_indexer.with_scores",
        {"indices": _indices, "scores": _scores},
        extra=[flag("return_scores"), PLAN],
        added=["max_context_len"],
        gradient=Gradient(
            indexer_backward, ("query", "key_cache", "weights", "key_scale"), _keeping_choice, ("indices",)
        ),
    ),
]
_TOKEN_ZEROS = ("key_token_zero", "value_token_zero")
_ADDED_TO_WRITES = (*_TOKEN_ZEROS, "key_residuals", "residual_pages")
WRITE_KV_CACHE = Form("write_kv_cache", {}, extra=[PLAN], added=_ADDED_TO_WRITES)
ROPE_QUANT_KVCACHE = Form(
    "rope_quant_kvcache",
    {"query_out": lambda query: empty(query, query.shape), "key_out": lambda key: empty(key, key.shape)},
    extra=[PLAN],
    added=_ADDED_TO_WRITES,
)
COMPRESS_KV_CACHE = Form(
    "compress_kv_cache",
    {"context_lens": lambda key, windows: empty(key, windows.shape, library_of(key).int32)},
    added=_TOKEN_ZEROS,
)
