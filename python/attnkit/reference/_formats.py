"""What a cache of each format stands for, and what a write stores in it, as docs/formats.md defines them."""

import collections
import dataclasses
import math
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, indexable, name_of_dtype, picked, values_per_element
from attnkit.reference._conversions import as_f64, like

# The least and the greatest code, by the cache's dtype.
_CODE_RANGES = {
    "int8": (-128, 127),
    "uint8": (-8, 7),
    "float8_e4m3fn": (-448, 448),
    "float8_e5m2": (-57344, 57344),
}
# The bits of the mantissa, and the exponent of the least normal number.
_FP8_SHAPES = {"float8_e4m3fn": (3, -6), "float8_e5m2": (2, -14)}


def channels_of(cache: AnyArray) -> int:
    return math.prod(cache.shape[3:]) * values_per_element(cache)


def _load_codes(cache: AnyArray, place: tuple[Any, ...]) -> Any:
    """[rows, D]."""
    stored = as_f64(picked(cache, place))
    if values_per_element(cache) == 2:
        stored = np.stack([stored % 16, stored // 16], -1) - 8
    return stored.reshape(-1, channels_of(cache))


def _nearest_codes(cache: AnyArray, x: Any) -> Any:
    name = name_of_dtype(cache.dtype)
    if name not in _CODE_RANGES:
        return x
    x = np.clip(x, *_CODE_RANGES[name])
    if name not in _FP8_SHAPES:
        return np.rint(np.nan_to_num(x))
    mantissa, least_exponent = _FP8_SHAPES[name]
    step = np.exp2(np.maximum(np.frexp(x)[1] - 1.0, least_exponent) - mantissa)
    return np.rint(x / step) * step


def _store_codes(cache: AnyArray, place: tuple[Any, ...], x: Any) -> None:
    codes = _nearest_codes(cache, x)
    if values_per_element(cache) == 2:
        codes = codes[..., ::2] + 8 + 16 * (codes[..., 1::2] + 8)
    target = indexable(cache)
    target[place] = indexable(like(cache, codes.reshape(target[place].shape), cache.dtype))


def read_rows(cache: AnyArray, scale: Any, zero: Any, slots: Any, head: int, heads: int) -> Any:
    """The rows [len(slots), D] that one head holds at these slots."""
    pages, _, own_head = place = (*divmod(slots, cache.shape[1]), head if cache.shape[2] > 1 else 0)

    def parameter(x: Any, default: float) -> Any:
        if x is None:
            return default
        if np.ndim(x) > 2:
            return as_f64(x[place])
        return np.broadcast_to(as_f64(x), (heads, channels_of(cache)))[head]

    codes = _load_codes(cache, place)
    if np.ndim(scale) == 5:
        both = as_f64(scale[:, 0, own_head][pages])
        return (codes - both[:, 1]) * both[:, 0]
    return (codes - parameter(zero, 0)) * parameter(scale, 1)


def _scale_for(low: Any, high: Any, steps: float) -> Any:
    """It is NaN for a range that is not finite."""
    least = np.maximum(np.maximum(abs(low), abs(high)) * 2.0**-16, 2.0**-100)
    return np.where(np.isfinite(high - low), np.maximum((high - low) / steps, least), np.nan)


@dataclasses.dataclass
class CacheTarget:
    """A cache and its scales, as a write takes them. The rows have ``heads`` heads."""

    cache: AnyArray
    scale: Any
    zero: Any
    heads: int
    residuals: AnyArray = None
    residual_pages: AnyArray = None

    @np.errstate(divide="ignore", invalid="ignore", over="ignore")
    def write(self, rows: dict[tuple[int, int], Any]) -> None:
        """Takes each row [D] by its slot and its head."""
        pages: dict[tuple[int, int], dict[int, Any]] = collections.defaultdict(dict)
        for (slot, head), row in rows.items():
            page, offset = divmod(slot, self.cache.shape[1])
            place = page, offset, head if self.cache.shape[2] > 1 else 0
            if np.ndim(self.scale) == 5:
                pages[page, place[2]][offset] = as_f64(row)
            elif name_of_dtype(row.dtype) == name_of_dtype(self.cache.dtype):
                self.cache[place] = (like(self.cache, row) if isinstance(row, np.ndarray) else row).reshape(
                    self.cache.shape[3:]
                )
            else:
                _store_codes(self.cache, place, self._unrounded_codes(as_f64(row), place, head))
        for (page, head), new in pages.items():
            self._write_page(page, head, new)

    @property
    def _code_range(self) -> tuple[int, int]:
        return _CODE_RANGES[name_of_dtype(self.cache.dtype)]

    def _unrounded_codes(self, row: Any, place: tuple[int, ...], head: int) -> Any:
        """It stores the scale and the zero point that it chooses, and uses them as they read back."""

        def stored(array: AnyArray, x: Any) -> Any:
            array[place] = like(array, np.reshape(x, 1), array.dtype)
            return as_f64(array[place])

        if self.scale is None:
            return row
        if np.ndim(self.scale) <= 2:
            scale, zero = (
                np.broadcast_to(as_f64(x), (self.heads, len(row)))[head]
                for x in (self.scale, 0 if self.zero is None else self.zero)
            )
            return row / scale + zero
        least, most = self._code_range
        if self.zero is None:
            scale = stored(self.scale, abs(row).max() / most)
            return np.where(scale == 0, 0, row / scale)
        scale = stored(self.scale, _scale_for(row.min(), row.max(), most - least))
        return row / scale + stored(self.zero, least - row.min() / scale)

    def _write_page(self, page: int, head: int, new: dict[int, Any]) -> None:
        place = page, slice(None), head
        own = -1 if self.residuals is None else int(self.residual_pages[page])
        codes = _load_codes(self.cache, place)
        residuals = as_f64(self.residuals[own, :, head]) if own >= 0 else 0
        scale, zero = as_f64(self.scale[page, 0, head])
        x = (codes + residuals / 256 - zero) * scale
        x[list(new)] = list(new.values())
        is_new = np.isin(np.arange(len(x)), list(new))[:, None]

        if is_new.all() or (is_new[-1] and own >= 0 and scale.all()):
            (scale, zero), moves = self._fitted(x), True
        else:
            scale, zero, moves = self._widened(x[list(new)], scale, zero, 0 if own >= 0 else 1 / 8)
        both = np.stack([scale, zero]).astype(np.float32)
        self.scale[page, 0, head] = like(self.scale, both)
        unrounded = x / both[0] + both[1]
        _store_codes(self.cache, place, np.where(is_new | moves, unrounded, codes))
        if own >= 0:
            rest = np.where(
                is_new | moves, (unrounded - _nearest_codes(self.cache, unrounded)) * 256, residuals
            )
            _store_codes(self.residuals, (own, slice(None), head), rest)

    def _fitted(self, x: Any) -> Any:
        """The best of a few grids that have the first row on a code."""
        least, most = self._code_range
        low, high = x.min(0), x.max(0)
        shares = np.array([1, 0.96, 0.92, 0.88] if most == 7 else [1])[:, None, None]
        scales = _scale_for(low, high, (most - least) / shares)
        first_codes = _nearest_codes(self.cache, (x[0] - (low + high) / 2) / scales + (least + most) / 2)
        zeros = first_codes - x[0] / scales
        errors = ((_nearest_codes(self.cache, x / scales + zeros) - zeros) * scales - x) ** 2
        best = errors.sum(1).argmin(0)
        return [each[best, 0, np.arange(len(best))] for each in (scales, zeros)]

    def _widened(self, new: Any, scale: Any, zero: Any, headroom: float) -> Any:
        """The grids once they reach the new rows, and whether each moves the other rows' codes."""
        least, most = self._code_range
        lowest, highest, is_empty = new.min(0), new.max(0), scale == 0
        low = np.where(is_empty, lowest, (least - zero) * scale)
        high = np.where(is_empty, highest, (most - zero) * scale)
        below, above = lowest < low - scale / 2, highest > high + scale / 2
        room = (np.maximum(high, highest) - np.minimum(low, lowest)) * headroom
        low, high = np.where(below, lowest - room, low), np.where(above, highest + room, high)
        wider = _scale_for(low, high, most - least) + 0 * (highest - lowest)
        changes = is_empty | below | above | np.isnan(wider)
        centred = (least + most) / 2 - (low + high) / 2 / wider
        return np.where(changes, wider, scale), np.where(changes, centred, zero), changes & ~is_empty
