"""The formats of a KV cache, as src/ops/kv_cache/kv_format.h lists them, and the arrays that hold each."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from attnkit import _core
from attnkit._arrays import AnyArray, DType, dtype_in, name_of_dtype
from attnkit._devices import Device, lasting_empty


class KvFormat(NamedTuple):
    name: str
    storage: str  # the dtype of the array of pages
    bits: int  # of one value
    quantized: bool

    def empty_arrays(
        self, library: Any, part: str, rows: tuple[int, ...], channels: int, device: Device = None
    ) -> dict[str, AnyArray]:
        """The arrays for the "key" or "value" part of ``rows`` [P, S, Hkv], named as the operators take them.

        A quantised format has a scale for each row, which needs no calibration.
        """
        storage = dtype_in(library, self.storage)
        width = -(-channels * self.bits // (8 * storage.itemsize))
        arrays = {f"{part}_cache": lasting_empty((*rows, width), storage, device)}
        if self.quantized:
            arrays[f"{part}_scale"] = lasting_empty((*rows, 1), library.float32, device)
        return arrays

    def read(self, arrays: dict[str, AnyArray], part: str, pages: AnyArray) -> AnyArray:
        """A copy of what these pages of ``empty_arrays`` stand for."""
        stored = arrays[f"{part}_cache"][pages]
        return stored * arrays[f"{part}_scale"][pages] if self.quantized else stored


KV_FORMATS = {fields["name"]: KvFormat(**fields) for fields in _core.kv_formats()}


def format_stored_as(dtype: DType) -> KvFormat:
    """The format of an array of pages that has this dtype."""
    storage = name_of_dtype(dtype)
    return next(kv_format for kv_format in KV_FORMATS.values() if kv_format.storage == storage)


def one_of(names: Iterable[str]) -> str:
    """For a message: "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
