"""torch_npu's functions over CANN's operators that fill a paged cache and read it back."""

from typing import TYPE_CHECKING, Any

import attnkit
from attnkit._arrays import HAVE_TORCH, AnyArray, indexable, indices
from attnkit.ascend import _layouts
from attnkit.ascend._contracts import (
    refuse_given,
    require,
    require_indices,
    require_mode,
    require_of_chip,
    require_optional_tensors,
    require_shape,
    require_tensors,
    with_ascend_errors,
)
from attnkit.ascend._sequences import Batch

if TYPE_CHECKING or HAVE_TORCH:
    import torch

_NZ_GROUP_BYTES = 32


def _pages(op: str, name: str, cache: AnyArray, rows: AnyArray, is_nz: bool) -> AnyArray:
    """Views the cache of ``rows`` [T, N, D] as [P, S, N, D], or from NZ as [P, S, N, D / c, c]."""
    require(rows.ndim == 3, f"{op}: the rows for {name} are {list(rows.shape)}, but need to be [T, N, D]")
    require(
        cache.dtype == rows.dtype, f"{op}: {name} has dtype {cache.dtype}, but its rows have {rows.dtype}"
    )
    _, heads, channels = rows.shape
    if not is_nz:
        require_shape(op, name, cache, None, None, heads, channels)
        return cache
    group = cache.shape[-1] if cache.ndim else 0
    fits = cache.ndim in (4, 5) and group and channels % group == 0
    if not fits or cache.shape[1:-2] not in ((heads * channels // group,), (heads, channels // group)):
        require(
            False, f"{op}: {name} has shape {list(cache.shape)}, which is not PA_NZ for {heads} x {channels}"
        )
    return _layouts.from_nz(cache, heads) if cache.ndim == 4 else cache.movedim(3, 1)


def _as_stored(x: AnyArray) -> AnyArray:
    """The same bits in a dtype that our write copies."""
    if x.is_floating_point():
        return x
    return x.view({1: torch.int8, 2: torch.float16, 4: torch.float32}.get(x.itemsize, x.dtype))


@with_ascend_errors
def npu_scatter_pa_kv_cache(
    key: AnyArray,
    value: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    slot_mapping: AnyArray,
    *,
    compress_lens: AnyArray = None,
    compress_seq_offsets: AnyArray = None,
    seq_lens: AnyArray = None,
    cache_mode: str | None = "PA_NZ",
) -> None:
    op = "npu_scatter_pa_kv_cache"
    refuse_given(
        op, compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens
    )
    require_tensors(op, key=key, value=value, key_cache=key_cache, value_cache=value_cache)
    require_mode(op, "cache_mode", cache_mode, "PA_NZ", "Norm", None)
    keys = _pages(op, "key_cache", key_cache, key, cache_mode == "PA_NZ")
    values = _pages(op, "value_cache", value_cache, value, cache_mode == "PA_NZ")
    attnkit.write_kv_cache(*map(_as_stored, (key, value, keys, values)), slots=slot_mapping)  # type: ignore[misc]


@with_ascend_errors
def npu_scatter_pa_cache(
    key: AnyArray,
    slot_mapping: AnyArray,
    *,
    compress_lens: AnyArray = None,
    compress_seq_offsets: AnyArray = None,
    seq_lens: AnyArray = None,
    key_cache: AnyArray,
) -> AnyArray:
    op = "npu_scatter_pa_cache"
    refuse_given(
        op, compress_lens=compress_lens, compress_seq_offsets=compress_seq_offsets, seq_lens=seq_lens
    )
    require_tensors(op, key=key, key_cache=key_cache)
    keys = _pages(op, "key_cache", key_cache, key, False)
    attnkit.write_kv_cache(_as_stored(key), None, _as_stored(keys), None, slot_mapping)
    return key_cache


@with_ascend_errors
def npu_gather_pa_kv_cache(
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_tables: AnyArray,
    seq_lens: AnyArray,
    key: AnyArray,
    value: AnyArray,
    *,
    seq_offset: AnyArray = None,
    is_seq_lens_cumsum: bool = False,
) -> None:
    """Copies each sequence's rows to ``key`` and ``value``. As in CANN, an offset skips only whole blocks."""
    op = "npu_gather_pa_kv_cache"
    require_tensors(op, key_cache=key_cache, value_cache=value_cache, key=key, value=value)
    require_indices(op, "block_tables", block_tables)
    lengths = _layouts.integers(op, "seq_lens", seq_lens)
    if is_seq_lens_cumsum:
        require(lengths[:1] == [0], f"{op}: the running totals in seq_lens need to start with 0")
        lengths = _layouts.packed_lengths(op, "seq_lens", lengths[1:], len(key))
    room = min(len(key), len(value))
    fits = min(lengths, default=0) >= 0 and sum(lengths) <= room
    require(fits, f"{op}: seq_lens is {lengths}, but needs to add up to at most {room} rows")
    offsets = [0] * len(lengths) if seq_offset is None else _layouts.integers(op, "seq_offset", seq_offset)
    require(len(offsets) == len(lengths), f"{op}: seq_offset needs an entry for each sequence")
    require(
        block_tables.ndim == 2 and len(block_tables) >= len(lengths), f"{op}: block_tables has too few rows"
    )
    copies = []
    for name, cache, rows in ("key_cache", key_cache, key), ("value_cache", value_cache, value):
        rows = rows[:, None] if rows.ndim == 2 else rows
        is_nz = rows.ndim == 3 and _layouts.is_nz_for(cache.shape, *rows.shape[1:])
        copies.append((rows, _pages(op, name, cache, rows, is_nz)))
    shape = copies[0][1].shape[:2]
    require(copies[1][1].shape[:2] == shape, f"{op}: the caches differ in blocks or block size")
    sequences, numbers = Batch(lengths, lengths).places(key)
    entries = (indices(key, offsets) // shape[1])[sequences] + numbers // shape[1]
    is_in_table = ((entries >= 0) & (entries < block_tables.shape[1])).all()
    require(is_in_table, f"{op}: a sequence reaches outside its row of block_tables")
    pages = block_tables[sequences, entries]
    require(((pages >= 0) & (pages < shape[0])).all(), f"{op}: block_tables names a block outside the cache")
    for rows, cache in copies:
        indexable(rows)[: len(pages)] = indexable(cache)[pages, numbers % shape[1]].flatten(2)


def _rotated(x: AnyArray, cos: AnyArray, sin: AnyArray) -> AnyArray:
    """The pairs are neighbours in ``x``, and in the result they are half a row apart."""
    first, second = x[..., 0::2], x[..., 1::2]
    return torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin


def _slots(
    op: str, index: AnyArray, cache_mode: str, sequences: int, tokens: int, page_size: int
) -> AnyArray:
    each = -(-tokens // page_size) if "BLK" in cache_mode else tokens
    require(index.numel() == sequences * each, f"{op}: index needs {each} entries for each sequence")
    index = index.reshape(sequences, each)
    if cache_mode == "Norm":  # a sequence's cache is one page
        require((index < page_size).all(), f"{op}: index reaches past the {page_size} rows of a cache")
        return torch.where(
            index < 0, -1, index + indices(index, range(sequences))[:, None] * page_size
        ).flatten()
    if "BLK" in cache_mode:  # an entry names the page of a whole run of tokens
        numbers = indices(index, range(tokens))
        index = index[:, numbers // page_size]
        index = torch.where(index < 0, -1, index // page_size * page_size + numbers % page_size)
    return index.flatten()


@with_ascend_errors
def npu_kv_rmsnorm_rope_cache(
    kv: AnyArray,
    gamma: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    index: AnyArray,
    k_cache: AnyArray,
    ckv_cache: AnyArray,
    *,
    k_rope_scale: AnyArray = None,
    c_kv_scale: AnyArray = None,
    k_rope_offset: AnyArray = None,
    c_kv_offset: AnyArray = None,
    v: AnyArray = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray]:
    """Normalises ``kv``'s first channels into ``ckv_cache``, and rotates the rest into ``k_cache``.

    With ``v``, all of ``kv`` is normalised and its first channels then rotated, and ``ckv_cache`` gets ``v``.
    Returns the caches, and their new rows before any quantisation, which are empty unless ``is_output_kv``.
    """
    op = "npu_kv_rmsnorm_rope_cache"
    refuse_given(op, k_rope_offset=k_rope_offset, c_kv_offset=c_kv_offset)
    require_tensors(op, kv=kv, gamma=gamma, cos=cos, sin=sin, k_cache=k_cache, ckv_cache=ckv_cache)
    require_optional_tensors(op, k_rope_scale=k_rope_scale, c_kv_scale=c_kv_scale, v=v)
    require_indices(op, "index", index)
    require_mode(op, "cache_mode", cache_mode, "Norm", "PA", "PA_BNSD", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ")
    require_of_chip(kv.dtype in (torch.float16, torch.bfloat16), f"{op}: kv needs to be float16 or bfloat16")
    require_shape(op, "kv", kv, None, 1, None, None)
    sequences, _, tokens, channels = kv.shape
    require_shape(op, "cos", cos, sequences, 1, 1 if cos.shape[2:3] == (1,) else tokens, None)
    rotary = cos.shape[-1]
    require_shape(op, "sin", sin, sequences, 1, 1 if sin.shape[2:3] == (1,) else tokens, rotary)
    require(rotary % 2 == 0 and 0 < rotary < channels, f"{op}: cos needs an even width below that of kv")
    normed = channels - rotary if v is None else channels
    require_shape(op, "gamma", gamma, normed)
    whole = kv.float()
    latent = torch.nn.functional.rms_norm(whole[..., :normed], (normed,), gamma.float(), epsilon)
    if v is None:
        key = _rotated(whole[..., normed:], cos, sin)
    else:
        require_shape(op, "v", v, sequences, 1, tokens, None)
        key, latent = (
            torch.cat([_rotated(latent[..., :rotary], cos, sin), latent[..., rotary:]], -1),
            v.float(),
        )

    write: dict[str, Any] = {}
    sides = (
        ("key", "k_cache", key, k_cache, k_rope_scale),
        ("value", "ckv_cache", latent, ckv_cache, c_kv_scale),
    )
    for side, name, rows, cache, scale in sides:
        width = rows.shape[-1]
        require(
            (scale is None) == (cache.dtype == kv.dtype),
            f"{op}: {name} needs kv's dtype, or 8 bits and a scale",
        )
        if scale is not None:
            require(scale.numel() in (1, width), f"{op}: {name}'s scale needs 1 or {width} elements")
            rows, write[f"{side}_scale"] = rows * scale.flatten(), 1.0
        write[side] = rows.reshape(-1, 1, width)
        write[side] = (
            write[side] if scale is not None or cache.dtype == torch.float32 else write[side].to(cache.dtype)
        )
        require_shape(
            op, name, cache, *((sequences, 1, None) if cache_mode == "Norm" else (None, None, 1)), width
        )
        if cache_mode.endswith("NZ"):  # the shape stays, and the bytes of each page move
            group = _NZ_GROUP_BYTES // cache.itemsize
            require(
                width % group == 0 and cache[:1].is_contiguous(), f"{op}: {name} cannot be laid out as NZ"
            )
            cache = _layouts.from_nz(cache.view(len(cache), width // group, cache.shape[1], group), 1)
        write[f"{side}_cache"] = cache.transpose(1, 2) if cache_mode == "Norm" else cache
    attnkit.write_kv_cache(
        **write, slots=_slots(op, index, cache_mode, sequences, tokens, write["key_cache"].shape[1])
    )
    if not is_output_kv:
        return k_cache, ckv_cache, kv.new_empty(0), kv.new_empty(0)
    return k_cache, ckv_cache, key.to(kv.dtype), latent.to(kv.dtype)
