"""torch_npu's functions over ATB's SelfAttentionOperation: prefill, with or without a cache."""

from typing import TYPE_CHECKING, Any

from attnkit._arrays import HAVE_TORCH, AnyArray
from attnkit.ascend import _layouts, _sequences
from attnkit.ascend._contracts import (
    NZ_PROFILES,
    get_profile,
    integer,
    require,
    require_indices,
    require_mode,
    require_of_chip,
    require_shape,
    require_tensors,
    with_ascend_errors,
)
from attnkit.ascend._sequences import CAUSAL, Band, Batch

if TYPE_CHECKING or HAVE_TORCH:
    import torch

_NONE, _NORM, _ALIBI, _NORM_COMPRESS, _ALIBI_COMPRESS, _ALIBI_COMPRESS_SQRT = range(6)


def _mask_of(
    op: str, batch: Batch, heads: int, mask_type: int, mask: AnyArray, slopes: AnyArray
) -> tuple[Band, AnyArray, dict[str, Any]]:
    has_slopes = mask_type in (_ALIBI_COMPRESS, _ALIBI_COMPRESS_SQRT)
    require(
        has_slopes == (slopes is not None), f"{op}: slopes go with mask_type 4 and 5, and only with those"
    )
    if mask_type == _NONE:
        require(mask is None, f"{op}: mask is given, but mask_type is 0")
        return Band(), None, {}
    require_tensors(op, mask=mask)
    require(mask.is_floating_point() and mask.ndim >= 2, f"{op}: mask needs to be a matrix of floats")
    if get_profile() in NZ_PROFILES and mask.ndim == 4 and mask.shape[3] == 16:
        mask = mask.transpose(1, 2).flatten(2)
    if has_slopes:  # the mask is a fixed table of distances, and ATB's slopes are negative
        require_tensors(op, slopes=slopes)
        require_shape(op, "slopes", slopes, heads)
        if mask_type == _ALIBI_COMPRESS:
            return CAUSAL, None, {"alibi_slopes": -slopes}
        return CAUSAL, batch.offsets(mask).abs().sqrt() * slopes[:, None, None], {}
    if mask_type == _NORM_COMPRESS:
        _sequences.require_triangle(op, "mask", mask, mask.shape[-1])
        return CAUSAL, None, {}
    if mask.ndim < 4:
        mask = mask[None, None] if mask.ndim == 2 else mask[None] if mask_type == _ALIBI else mask[:, None]
    mask = batch.cropped(op, "mask", mask, heads)
    if mask_type == _ALIBI:
        return CAUSAL, mask, {}
    # In bfloat16 ATB multiplies the mask by the lowest float, so that 1 hides.
    return Band(), mask * -3e38 if mask.dtype == torch.bfloat16 else mask, {}


@with_ascend_errors
def _prefill(
    op: str,
    operands: tuple[AnyArray, AnyArray, AnyArray],
    seq_len: Any,
    scale: float,
    heads: int,
    kv_heads: int,
    out: AnyArray,
    mask_type: int = _NONE,
    mask: AnyArray = None,
    slopes: AnyArray = None,
    pages: tuple[AnyArray, Any] | None = None,
) -> AnyArray:
    """``pages`` is the block table and the context lengths, if the keys and values are caches."""
    query, key, value = operands
    require_tensors(op, query=query, key=key, value=value, out=out)
    heads = integer(f"{op}: num_heads", heads)
    kv_heads = integer(f"{op}: num_kv_heads", kv_heads) or heads
    require(min(heads, kv_heads) > 0, f"{op}: num_heads and num_kv_heads need to be above 0")
    dtypes = (torch.float16,) if get_profile() in NZ_PROFILES else (torch.float16, torch.bfloat16)
    require_of_chip(query.dtype in dtypes, f"{op}: query has dtype {query.dtype}, which has no kernel")
    require(out.dtype == query.dtype, f"{op}: out has dtype {out.dtype}, but needs {query.dtype}")

    def by_head(name: str, x: AnyArray, count: int) -> AnyArray:
        return _layouts.from_layout(op, name, x, "TH" if x.ndim == 2 else "TND", count)

    query, lengths, tables = by_head("query", query, heads), _layouts.integers(op, "seq_len", seq_len), None
    fits = min(lengths, default=0) >= 0 and sum(lengths) <= len(query)
    require(fits, f"{op}: seq_len is {lengths}, but needs to add up to at most {len(query)} tokens")
    if pages is None:
        key, value, batch = (
            by_head("key", key, kv_heads),
            by_head("value", value, kv_heads),
            Batch(lengths, lengths),
        )
    else:
        tables, batch = pages[0], Batch(lengths, _layouts.integers(op, "context_lens", pages[1]))
        require_indices(op, "block_table", tables)
        require_shape(op, "block_table", tables, None, None)
        require(len(batch.keys) == len(lengths), f"{op}: context_lens and seq_len differ in length")
        key, value = (
            _layouts.from_layout(op, name, x, "BSH" if x.ndim == 3 else "BSND", kv_heads)
            for name, x in (("key_cache", key), ("value_cache", value))
        )
    target = by_head("out", out, heads)
    require_shape(op, "out, by token and head,", target, len(query), heads, value.shape[-1])
    band, mask, options = _mask_of(op, batch, heads, mask_type, mask, slopes)
    used = slice(sum(lengths))
    target[used] = _sequences.attend(
        query[used], key, value, batch, band, mask, tables, scale=scale, **options
    )[0]
    return out


def _npu_flash_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    mask: AnyArray,
    seq_len: AnyArray,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: AnyArray,
) -> None:
    sizes = seq_len, scale_value, num_heads, num_kv_heads
    _prefill("_npu_flash_attention", (query, key, value), *sizes, out, _NORM, mask)


def _npu_flash_attention_v2(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    seq_len: Any,
    *,
    mask: AnyArray = None,
    slopes: AnyArray = None,
    kernel_type: int = 0,
    mask_type: int = _ALIBI,
    scale_value: float = 1.0,
    num_heads: int = 0,
    num_kv_heads: int = 0,
    out: AnyArray,
) -> AnyArray:
    op, sizes = "_npu_flash_attention_v2", (seq_len, scale_value, num_heads, num_kv_heads)
    require_mode(op, "kernel_type", kernel_type, 0, 1)  # these choose a precision, and ours is the higher
    require_mode(op, "mask_type", mask_type, _NORM, _ALIBI, _ALIBI_COMPRESS, _ALIBI_COMPRESS_SQRT)
    return _prefill(op, (query, key, value), *sizes, out, mask_type, mask, slopes)


def _npu_flash_attention_v3(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    mask: AnyArray,
    seq_len: AnyArray,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int | None = _NORM_COMPRESS,
    out: AnyArray,
) -> None:
    op, sizes = "_npu_flash_attention_v3", (seq_len, scale_value, num_heads, num_kv_heads)
    require_mode(op, "mask_type", mask_type, _NORM_COMPRESS, None)
    _prefill(op, (query, key, value), *sizes, out, _NORM_COMPRESS, mask)


def _npu_flash_attention_unpad(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    seq_len: AnyArray,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    out: AnyArray,
) -> None:
    sizes = seq_len, scale_value, num_heads, num_kv_heads
    _prefill("_npu_flash_attention_unpad", (query, key, value), *sizes, out)


def _npu_flash_attention_unpad_v2(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    seq_len: AnyArray,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    kernel_type: int | None = 0,
    out: AnyArray,
) -> None:
    op, sizes = "_npu_flash_attention_unpad_v2", (seq_len, scale_value, num_heads, num_kv_heads)
    require_mode(op, "kernel_type", kernel_type, 0, 2, None)  # 2 allows a coarser exponential
    _prefill(op, (query, key, value), *sizes, out)


def _npu_flash_attention_qlens(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_table: AnyArray,
    mask: AnyArray,
    seq_len: AnyArray,
    context_lens: AnyArray,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: AnyArray,
) -> None:
    operands, sizes = (query, key_cache, value_cache), (seq_len, scale_value, num_heads, num_kv_heads)
    pages = block_table, context_lens
    _prefill("_npu_flash_attention_qlens", operands, *sizes, out, _NORM_COMPRESS, mask, None, pages)


def _npu_flash_attention_prefix_v2(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_table: AnyArray,
    mask: AnyArray,
    seq_len: Any,
    context_lens: Any,
    *,
    slopes: AnyArray = None,
    kernel_type: int = 1,
    mask_type: int = _NORM_COMPRESS,
    num_kv_heads: int = 0,
    num_heads: int = 0,
    scale_value: float = 1.0,
    out: AnyArray,
) -> AnyArray:
    op, sizes = "_npu_flash_attention_prefix_v2", (seq_len, scale_value, num_heads, num_kv_heads)
    require_mode(op, "kernel_type", kernel_type, 0, 1)
    require_mode(op, "mask_type", mask_type, _NORM_COMPRESS, _ALIBI_COMPRESS, _ALIBI_COMPRESS_SQRT)
    operands = query, key_cache, value_cache
    return _prefill(op, operands, *sizes, out, mask_type, mask, slopes, (block_table, context_lens))


_npu_flash_attention_v2.out = _npu_flash_attention_v2  # type: ignore[attr-defined]
_npu_flash_attention_prefix_v2.out = _npu_flash_attention_prefix_v2  # type: ignore[attr-defined]
