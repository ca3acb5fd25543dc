"""The formats of a KV cache, as src/ops/kv_cache/kv_format.h lists them, and how the caches scale each.

An integer's steps are even, so one large channel would take the precision of all the others in its row. Keys
have such channels, and so integer keys have a scale and a zero point for each channel of each page. All
else that is quantised has a scale for each token and head.
"""

from collections.abc import Iterable
from typing import NamedTuple

from attnkit import _core
from attnkit._arrays import AnyArray, DType, cast, dtype_in, library_of, name_of_dtype
from attnkit._devices import Device, lasting_empty, library_on


class KvFormat(NamedTuple):
    name: str
    storage: str  # the dtype of the array of pages
    bits: int  # of one value
    quantized: bool
    is_integer: bool

    @property
    def scales_key_pages(self) -> bool:
        """If so, a write may encode again the keys that are already in its page."""
        return self.is_integer

    @property
    def is_sub_byte(self) -> bool:
        """Whether a byte holds two codes. Those are too coarse to be rounded again without residuals."""
        return self.bits < 8

    def empty_arrays(
        self, part: str, rows: tuple[int, int, int], channels: int, device: Device
    ) -> dict[str, AnyArray]:
        """The arrays for the "key" or "value" part of ``rows`` [P, S, Hkv], by the operators' names."""
        library, (pages, slots, heads) = library_on(device), rows
        width = channels // 2 if self.is_sub_byte else channels
        arrays = {"cache": lasting_empty((*rows, width), dtype_in(library, self.storage), device)}
        if part == "key" and self.scales_key_pages:
            arrays["scale"] = lasting_empty((pages, 1, heads, 2, channels), library.float32, device)
            arrays["scale"][...] = 0  # which marks a page as empty
        elif self.name == "int8":  # contiguous, as it was released
            arrays["scale"] = lasting_empty((*rows, 1), library.float32, device)
        elif self.quantized:
            # The kernels load a head's scales as vectors.
            for name in ["scale", "zero"] if self.is_sub_byte else ["scale"]:
                arrays[name] = lasting_empty((pages, heads, slots, 1), library.float32, device).swapaxes(1, 2)
        return {f"{part}_{name}": x for name, x in arrays.items()}

    def codes_as_floats(self, stored: AnyArray) -> AnyArray:
        """One fp32 for each value, before any scale or zero point."""
        library = library_of(stored)
        if not self.is_sub_byte:
            return cast(stored, library.float32)
        if self.name != "int4":
            raise NotImplementedError(f"the codes of {self.name} cannot be unpacked")
        halves = library.stack([stored & 15, stored >> 4], -1)
        return cast(halves.reshape(*stored.shape[:-1], 2 * stored.shape[-1]), library.float32) - 8

    def read(self, arrays: dict[str, AnyArray], part: str, pages: AnyArray) -> AnyArray:
        """A copy of what these pages of ``empty_arrays`` stand for."""
        codes = arrays[f"{part}_cache"][pages]
        if not self.quantized:
            return codes
        codes, scale = self.codes_as_floats(codes), arrays[f"{part}_scale"][pages]
        if part == "key" and self.scales_key_pages:
            codes -= scale[..., 1, :]
            scale = scale[..., 0, :]
        elif f"{part}_zero" in arrays:
            codes -= arrays[f"{part}_zero"][pages]
        codes *= scale
        return codes


KV_FORMATS = {fields["name"]: KvFormat(**fields) for fields in _core.kv_formats()}


def format_of(cache: AnyArray) -> KvFormat:
    storage = name_of_dtype(cache.dtype)
    return next(kv_format for kv_format in KV_FORMATS.values() if kv_format.storage == storage)


def format_name(dtype: DType) -> str:
    """The name of a dtype, or "int4", which NumPy and older PyTorch have no dtype for."""
    return "int4" if is_int4_by_name(dtype) else name_of_dtype(dtype)


def is_int4_by_name(dtype: DType) -> bool:
    return isinstance(dtype, str) and dtype == "int4"


def for_keys_and_values(dtype: DType) -> tuple[DType, DType]:
    """A cache takes one dtype, or a pair."""
    return (dtype[0], dtype[1]) if isinstance(dtype, tuple) and len(dtype) == 2 else (dtype, dtype)


def one_of(names: Iterable[str]) -> str:
    """For a message: "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
