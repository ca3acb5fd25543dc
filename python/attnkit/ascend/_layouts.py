"""Ascend's layouts as views, and its lists of lengths. Splitting or moving an axis never copies.

A layout's letters are its axes: B sequences, S positions, T packed tokens, N heads, D channels, H for N * D.
"""

import itertools
from typing import Any

from attnkit._arrays import AnyArray, is_list, library_of
from attnkit.ascend._contracts import AscendError, integer, require


def from_nz(cache: AnyArray, heads: int) -> AnyArray:
    """Views an NZ cache [P, heads * D / c, S, c] as [P, S, heads, D / c, c]."""
    pages, groups, slots, channels = cache.shape
    by_head = cache.reshape(pages, heads, groups // max(heads, 1), slots, channels)
    return library_of(cache).moveaxis(by_head, 3, 1)


def is_nz_for(cache_shape: Any, heads: int, channels: int) -> bool:
    """A CPU tensor has no format tag, so a cache is taken for NZ where only that fits its shape."""
    return bool(
        len(cache_shape) == 4
        and tuple(cache_shape[2:]) != (heads, channels)
        and cache_shape[1] * cache_shape[3] == heads * channels
    )


def is_same_view(a: AnyArray, b: AnyArray) -> bool:
    return bool(a.data_ptr() == b.data_ptr() and (a.shape, a.stride()) == (b.shape, b.stride()))


def _our_order(layout: str) -> str:
    return "TND" if "T" in layout else "BSND"


def from_layout(op: str, name: str, x: AnyArray, layout: str, heads: int | None) -> AnyArray:
    """Views a tensor as [B, S, N, D], or as [T, N, D] if it is packed. ``heads`` is None for any."""
    if x.ndim != len(layout):
        raise AscendError(f"{op}: {name} has shape {list(x.shape)}, but needs the axes {layout}")
    if layout.endswith("H"):
        assert heads is not None
        require(x.shape[-1] % heads == 0, f"{op}: {name} has {x.shape[-1]} channels, for {heads} heads")
        x, layout = x.unflatten(-1, (heads, x.shape[-1] // heads)), layout[:-1] + "ND"
    if layout != _our_order(layout):
        x = x.permute([layout.index(axis) for axis in _our_order(layout)])
    require(heads in (None, x.shape[-2]), f"{op}: {name} has {x.shape[-2]} heads, but needs {heads}")
    return x


def to_layout(x: AnyArray, layout: str) -> AnyArray:
    """The reverse of :func:`from_layout`. The result is contiguous, as an NPU's is."""
    axes = layout.replace("H", "ND")
    if axes != _our_order(layout):
        x = x.permute([_our_order(layout).index(axis) for axis in axes])
    return x.contiguous().flatten(-2) if layout.endswith("H") else x.contiguous()


def from_pages(op: str, name: str, cache: AnyArray, heads: int) -> AnyArray:
    """Views a cache [P, S, H], [P, N, S, D] or, in NZ, [P, N, D / c, S, c] in the order of our operators."""
    if cache.ndim != 5:
        return from_layout(op, name, cache, "BSH" if cache.ndim == 3 else "BNSD", heads)
    require(cache.shape[1] == heads, f"{op}: {name} has {cache.shape[1]} heads, but needs {heads}")
    return cache.movedim(3, 1)


def integers(op: str, name: str, values: Any) -> list[int]:
    if not is_list(values):
        raise TypeError(f"{op}: {name} is {values!r}, but needs to be a list of integers")
    listed = values.tolist() if hasattr(values, "tolist") else values
    return [
        x if type(x) is int and abs(x) < 1 << 31 else integer(f"{op}: an entry of {name}", x, 32)
        for x in listed
    ]


def query_lengths(op: str, name: str, values: Any, query: AnyArray) -> list[int]:
    """Each sequence's length in a query that is packed, [T, N, D], or padded, [B, S, N, D]."""
    if query.ndim == 3:
        return packed_lengths(op, name, values, len(query))
    return padded_lengths(op, name, values, *query.shape[:2])


def padded_lengths(op: str, name: str, values: Any, sequences: int, room: int) -> list[int]:
    """Each sequence's length. None means all the room, and one length stands for all."""
    if values is None:
        return [room] * sequences
    lengths = integers(op, name, values)
    lengths = lengths * sequences if len(lengths) == 1 else lengths[:sequences]
    if len(lengths) != sequences or not all(0 <= length <= room for length in lengths):
        raise AscendError(f"{op}: {name} is {lengths}, but needs {sequences} lengths from 0 to {room}")
    return lengths


def packed_lengths(op: str, name: str, ends: Any, tokens: int) -> list[int]:
    """Each sequence's length, from where each ends. Zeros at the end of the list are unused sequences."""
    listed = integers(op, name, ends)
    used = len(listed)
    while used and listed[used - 1] == 0:
        used -= 1
    lengths = [end - start for start, end in itertools.pairwise([0, *listed[:used]])]
    if min(lengths, default=0) < 0 or sum(lengths) > tokens:
        raise AscendError(f"{op}: {name} is {listed}, but needs running totals that rise to at most {tokens}")
    return lengths + [0] * (len(listed) - used)
