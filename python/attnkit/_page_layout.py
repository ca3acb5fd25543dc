"""The arrays that hold one layer's pages, in PagedKVCache and in attnkit.hf alike."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from attnkit._arrays import AnyArray, DType, indexable, library_of
from attnkit._devices import Device, lasting_empty, library_on
from attnkit._kv_formats import KvFormat


class PageLayout(NamedTuple):
    key: KvFormat
    value: KvFormat | None  # None if the values are the keys' first channels
    page_size: int
    heads: int
    key_size: int
    value_size: int
    device: Device

    def check(self, subject: str) -> None:
        for kv_format, size in (self.key, self.key_size), (self.value or self.key, self.value_size):
            if kv_format.is_sub_byte and size % 2:
                raise ValueError(
                    f"{subject}: a head has {size} channels, but {kv_format.name} needs an even number"
                )

    def empty_pages(self, count: int) -> dict[str, AnyArray]:
        """By the operators' names."""
        rows = count, self.page_size, self.heads
        arrays = self.key.empty_arrays("key", rows, self.key_size, self.device)
        if self.value is not None:
            arrays |= self.value.empty_arrays("value", rows, self.value_size, self.device)
        return arrays

    def empty_residuals(self, count: int) -> dict[str, AnyArray]:
        """Room for the rounding errors of the keys in this many unfinished pages."""
        shape = count, self.page_size, self.heads, self.key_size
        return {"key_residuals": lasting_empty(shape, library_on(self.device).int8, self.device)}

    def no_residual_pages(self, count: int) -> dict[str, AnyArray]:
        """Which of the residuals belongs to each of this many pages: none so far."""
        numbers = lasting_empty((count,), library_on(self.device).int32, self.device)
        numbers[:] = -1
        return {"residual_pages": numbers}


def bytes_of_a_page(arrays: Iterable[AnyArray]) -> int:
    return sum(int(x.itemsize) * math.prod(x.shape[1:]) for x in arrays)


class PicklableArrays(dict[str, AnyArray]):
    """PyTorch pickles an fp8 tensor but cannot unpickle it, so such a tensor goes as its bytes."""

    def __reduce__(self) -> Any:
        dtypes = {name: x.dtype for name, x in self.items() if "torch.float8" in str(getattr(x, "dtype", ""))}
        as_bytes = {name: self[name].view(library_of(self[name]).uint8) for name in dtypes}
        return _viewed_as, (self | as_bytes, dtypes)


def _viewed_as(arrays: dict[str, AnyArray], dtypes: dict[str, DType]) -> dict[str, AnyArray]:
    return arrays | {name: arrays[name].view(dtype) for name, dtype in dtypes.items()}


class PageChanges(NamedTuple):
    """What each layer does to its pages before a step writes to them. Each is a list of numbers."""

    sources: AnyArray = ()  # pages that are copied, as they are shared
    targets: AnyArray = ()
    emptied: AnyArray = ()  # pages that have scales of their own, and start anew
    residual_sources: AnyArray = ()
    residual_targets: AnyArray = ()
    cleared_residuals: AnyArray = ()

    def as_tables(self) -> list[AnyArray]:
        """For ``upload``. There are none if nothing changes, as in most steps."""
        return [np.array(x, np.int64) for x in self] if any(map(len, self)) else []

    def apply(self, pages: dict[str, AnyArray], residuals: dict[str, AnyArray]) -> None:
        if len(self.sources):
            for x in map(indexable, pages.values()):
                x[self.targets] = x[self.sources]
        if len(self.emptied):
            _clear(pages["key_scale"], self.emptied)
        if len(self.residual_sources):
            residuals["key_residuals"][self.residual_targets] = residuals["key_residuals"][
                self.residual_sources
            ]
        if len(self.cleared_residuals):
            _clear(residuals["key_residuals"], self.cleared_residuals)


def _clear(array: AnyArray, rows: AnyArray) -> None:
    if isinstance(array, np.ndarray):
        array[rows] = 0
    else:
        array.index_fill_(0, rows, 0)  # an assignment would wait for a GPU to take the 0
