"""torch_npu's functions over ATB's two operations. Their arguments give KV heads before query heads."""

import atexit
import functools
from collections.abc import Sequence
from typing import Any

from attnkit._arrays import AnyArray, cast, empty, indices, is_list, library_of
from attnkit.ascend._contracts import NZ_PROFILES, AscendError, describe, get_profile, integer, require_mode
from attnkit.ascend._layouts import is_nz_for
from attnkit.ascend._masks import ALIBI, NORM_COMPRESS, SPEC
from attnkit.ascend._paged_attention import PagedAttentionOperation
from attnkit.ascend._reshape_and_cache import BYPASS, NZ, ReshapeAndCacheOperation

_paged = functools.lru_cache(256, typed=True)(PagedAttentionOperation)
_reshape = functools.cache(ReshapeAndCacheOperation)
# nanobind would report the kept operations as leaks if anything held this module past the interpreter's end.
atexit.register(_paged.cache_clear)
atexit.register(_reshape.cache_clear)


def _operation(kv_heads: int, heads: int, scale: float, **param: Any) -> PagedAttentionOperation:
    try:
        return _paged(get_profile(), headNum=heads, qkScale=scale, kvHeadNum=kv_heads, **param)
    except TypeError:
        pass  # lru_cache may have failed to hash an argument, so let the operation word any error
    return PagedAttentionOperation(get_profile(), headNum=heads, qkScale=scale, kvHeadNum=kv_heads, **param)


def _npu_paged_attention(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: AnyArray,
    context_lens: AnyArray,
    out: AnyArray,
    *,
    workspace: AnyArray = None,
) -> None:
    op = _operation(num_kv_heads, num_heads, scale_value)
    op(query, key_cache, value_cache, block_table, context_lens, out=_required(out))


def _npu_paged_attention_get_workspace(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: AnyArray,
    context_lens: AnyArray,
    out: AnyArray,
) -> AnyArray:
    op = _operation(num_kv_heads, num_heads, scale_value)
    size = op.setup([query, key_cache, value_cache, block_table, context_lens], [out])
    return empty(query, (size,), library_of(query).uint8)


def _npu_paged_attention_mla(
    query: AnyArray,
    key_cache: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: AnyArray,
    context_lens: AnyArray,
    mla_vheadsize: int,
    out: AnyArray,
) -> None:
    op = _operation(num_kv_heads, num_heads, scale_value, mlaVHeadSize=mla_vheadsize)
    op(query, key_cache, block_table, context_lens, out=_required(out))


def _npu_paged_attention_quant(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: AnyArray,
    context_lens: AnyArray,
    quant_type: int,
    outdata_type: int,
    k_descale: AnyArray,
    v_descale: AnyArray,
    out: AnyArray,
) -> None:
    op = _operation(num_kv_heads, num_heads, scale_value, quantType=quant_type, outDataType=outdata_type)
    op(query, key_cache, value_cache, block_table, context_lens, k_descale, v_descale, out=_required(out))


def _npu_paged_attention_splitfuse(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_table: AnyArray,
    context_lens: AnyArray,
    mask: AnyArray,
    seq_len: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: AnyArray,
) -> None:
    op = _operation(num_kv_heads, num_heads, scale_value, maskType=SPEC, calcType=1)
    op(query, key_cache, value_cache, block_table, context_lens, mask, seq_len, out=_required(out))


def _npu_paged_attention_splitfuse_v2(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_table: AnyArray,
    context_lens: AnyArray,
    mask: AnyArray,
    seq_len: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int | None = NORM_COMPRESS,
    out: AnyArray,
) -> None:
    require_mode("_npu_paged_attention_splitfuse_v2", "mask_type", mask_type, NORM_COMPRESS, None)
    op = _operation(num_kv_heads, num_heads, scale_value, maskType=NORM_COMPRESS, calcType=1)
    op(query, key_cache, value_cache, block_table, context_lens, mask, seq_len, out=_required(out))


def _npu_paged_attention_v2(
    query: AnyArray,
    key_cache: AnyArray,
    block_table: AnyArray,
    context_lens: Sequence[int],
    *,
    value_cache: AnyArray = None,
    mask: AnyArray = None,
    num_kv_heads: int = 0,
    num_heads: int = 0,
    scale_value: float = 1.0,
    mask_type: int = 0,
    workspace: AnyArray = None,
    out: AnyArray,
) -> AnyArray:
    if mask_type not in (0, ALIBI):
        raise AscendError(f"_npu_paged_attention_v2: mask_type is {mask_type}, but needs to be 0 or {ALIBI}")
    describe("query", query)
    if not is_list(context_lens):
        raise TypeError(f"_npu_paged_attention_v2: context_lens is {context_lens!r}, but needs to be a list")
    lengths = indices(query, [integer("a context length", length, 32) for length in context_lens])
    inputs = (query, key_cache, value_cache, block_table, cast(lengths, library_of(query).int32), mask)
    op = _operation(num_kv_heads, num_heads, scale_value, maskType=mask_type)
    return op(*(x for x in inputs if x is not None), out=_required(out))


_npu_paged_attention_v2.out = _npu_paged_attention_v2  # type: ignore[attr-defined]


def _required(out: AnyArray) -> AnyArray:
    if out is None:
        raise TypeError("out is None, but needs to be a tensor or an array")
    return out


def _npu_reshape_and_cache(
    key: AnyArray, value: AnyArray, key_cache: AnyArray, value_cache: AnyArray, slot_indices: AnyArray
) -> None:
    rows, cache = describe("key", key).shape, describe("key_cache", key_cache).shape
    is_nz = len(rows) == 3 and get_profile() not in NZ_PROFILES and is_nz_for(cache, *rows[1:])
    _reshape(get_profile(), kvCacheCfg=NZ if is_nz else 0)(key, value, key_cache, value_cache, slot_indices)


def _npu_reshape_and_cache_siso(key: AnyArray, key_cache: AnyArray, slot_indices: AnyArray) -> None:
    _reshape(get_profile(), kvCacheCfg=BYPASS)(key, key_cache, slot_indices)
