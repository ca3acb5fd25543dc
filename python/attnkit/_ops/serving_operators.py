"""Each operator's schema, and how its results are allocated. The binding reads arguments in this order."""

import functools
import math
from collections.abc import Callable
from typing import Any

from attnkit import _core
from attnkit._arrays import AnyArray, DType, empty, in_huge_pages, library_of
from attnkit._ops.dispatch import Operator, filled_by, no_results

_HISTORY = "Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, Tensor context_lens"
_PLAIN_OPTIONS = "Tensor? query_lens=None, float? scale=None, bool causal=True"
_ATTENTION_OPTIONS = f"""{_PLAIN_OPTIONS}, SymInt? window=None, float? softcap=None,
    Tensor? query_positions=None, Tensor? mask=None, Tensor? alibi_slopes=None, Tensor? sinks=None,
    Tensor? sequence_scale=None, Tensor? slot_bias=None, Tensor? key_scale=None, Tensor? key_zero=None,
    Tensor? value_scale=None, Tensor? value_zero=None, Tensor? query_scale=None,
    Tensor? probability_scale=None"""
_SPARSE_OPTIONS = """Tensor? query_lens, float? scale, Tensor indices,
    Tensor? key_scale, Tensor? key_zero, Tensor? value_scale, Tensor? value_zero"""
# A per-token scale is written and a per-channel one is not, so a schema needs a parameter for each.
_ROWS_AND_CACHES = """
    Tensor key, Tensor? value,
    Tensor(a!) key_cache, Tensor? key_scale, Tensor? key_zero, Tensor(b!)? key_token_scale,
    Tensor(c!)? value_cache, Tensor? value_scale, Tensor? value_zero, Tensor(d!)? value_token_scale"""


def empty_lse(query: AnyArray) -> AnyArray:
    return empty(query, query.shape[:2], library_of(query).float32)


def _empty_out(query: AnyArray, value_cache: AnyArray, dtype: DType = None) -> AnyArray:
    """Any ranks give some array, and the kernel's checks then say what is wrong with them."""
    return empty(query, (*query.shape[:2], math.prod(value_cache.shape[3:])), dtype)


def _attend_plain(*arguments: Any) -> AnyArray:
    out = _empty_out(arguments[0], arguments[2])
    _core.paged_attention(*arguments[:5], in_huge_pages(out), None, *arguments[5:])
    return out


def _attention_results(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_tables: AnyArray,
    context_lens: AnyArray,
    return_lse: bool = False,
    out_dtype: DType = None,
    *options: Any,
) -> list[AnyArray]:
    if out_dtype is None and query.itemsize == 1:
        out_dtype = library_of(query).float32
    out = _empty_out(query, value_cache, out_dtype)
    return [out, empty_lse(query)] if return_lse else [out]


def _attend(kernel: Callable[..., None], *arguments: Any) -> list[AnyArray]:
    results = _attention_results(*arguments)
    kernel(
        *arguments[:5], in_huge_pages(results[0]), results[1] if len(results) > 1 else None, *arguments[7:]
    )
    return results


def _indexer_results(
    query: AnyArray, key_cache: AnyArray, weights: AnyArray, block_tables: AnyArray, *others: Any
) -> list[AnyArray]:
    top_k, _, _, return_scores = others[2:]
    heads = block_tables.shape[1:2] if block_tables.ndim == 3 else key_cache.shape[2:3]
    shape = (*query.shape[:1], *heads, top_k if 1 <= top_k <= 1 << 24 else 0)  # the kernel refuses any other
    library = library_of(query)
    return [
        empty(query, shape, dtype) for dtype in (library.int32, library.float32)[: 2 if return_scores else 1]
    ]


def _rope_results(query: AnyArray, key: AnyArray, *others: Any) -> tuple[AnyArray, AnyArray]:
    return empty(query, query.shape), empty(key, key.shape)


def _compress_result(key: AnyArray, *others: Any) -> AnyArray:
    windows = others[-2]
    return empty(key, windows.shape, library_of(key).int32)


def _compress(*arguments: Any) -> AnyArray:
    context_lens = _compress_result(*arguments)
    _core.compress_kv_cache(*arguments, context_lens)
    return context_lens


paged_attention = Operator(
    "paged_attention",
    f"{_HISTORY}, bool return_lse=False, ScalarType? out_dtype=None, {_ATTENTION_OPTIONS}",
    "Tensor[]",
    functools.partial(_attend, _core.paged_attention),
    _attention_results,
)
# PyTorch's dispatcher takes time over each parameter, given or not, so common calls have a short schema.
paged_attention_plain = Operator(
    "paged_attention.plain",
    f"{_HISTORY}, {_PLAIN_OPTIONS}",
    "Tensor",
    _attend_plain,
    lambda query, key_cache, value_cache, *others: _empty_out(query, value_cache),
)
paged_attention_out = Operator(
    "paged_attention_out",
    f"{_HISTORY}, Tensor(a!) out, Tensor(b!)? lse, {_ATTENTION_OPTIONS}",
    "()",
    _core.paged_attention,
    no_results,
)
sparse_attention = Operator(
    "sparse_attention",
    f"{_HISTORY}, bool return_lse, ScalarType? out_dtype, {_SPARSE_OPTIONS}",
    "Tensor[]",
    functools.partial(_attend, _core.sparse_attention),
    _attention_results,
)
sparse_attention_out = Operator(
    "sparse_attention_out",
    f"{_HISTORY}, Tensor(a!) out, Tensor(b!)? lse, {_SPARSE_OPTIONS}",
    "()",
    _core.sparse_attention,
    no_results,
)
lightning_indexer = Operator(
    "lightning_indexer",
    """Tensor query, Tensor key_cache, Tensor weights, Tensor block_tables, Tensor context_lens,
    Tensor? query_lens, SymInt top_k, bool causal, Tensor? key_scale, bool return_scores""",
    "Tensor[]",
    *filled_by(_core.lightning_indexer, _indexer_results, 1),
)
write_kv_cache = Operator(
    "write_kv_cache", f"{_ROWS_AND_CACHES}, Tensor slots", "()", _core.write_kv_cache, no_results
)
rope_quant_kvcache = Operator(
    "rope_quant_kvcache",
    f"Tensor query, {_ROWS_AND_CACHES}, Tensor slots, Tensor cos, Tensor sin, bool interleaved",
    "(Tensor, Tensor)",
    *filled_by(_core.rope_quant_kvcache, _rope_results),
)
compress_kv_cache = Operator(
    "compress_kv_cache",
    f"{_ROWS_AND_CACHES}, Tensor first_slots, Tensor sequence_lens, Tensor windows, Tensor? merge_starts",
    "Tensor",
    _compress,
    _compress_result,
)
