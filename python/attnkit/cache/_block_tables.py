"""A batch's block tables [B, W], in time that follows what has changed since the last step."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray
from attnkit._devices import Device, is_gpu, lasting_empty, lasting_view, library_on
from attnkit.cache._page_table import KvSequence

# Tables with up to this many entries are made anew in each step.
SMALL_TABLES = 1 << 14


def small_tables(entries: Sequence[KvSequence], width: int) -> Any:
    tables = np.full((len(entries), width), -1, np.int32)
    for row, entry in zip(tables, entries, strict=True):
        row[: len(entry.pages)] = entry.pages
    return tables


def pages_from(entries: Sequence[KvSequence], columns: Any) -> Any:
    """Each sequence's pages from its own column on, one sequence after another."""
    lists = (entry.pages[column:] for entry, column in zip(entries, columns.tolist(), strict=True))
    return np.frombuffer(bytearray().join(lists), np.int32)


def ranges(starts: Any, counts: Any) -> Any:
    """Each ``range(start, start + count)``, one after another."""
    return np.arange(counts.sum()) + np.repeat(starts + counts - counts.cumsum(), counts)


class LargeTables:
    """The steps of one batch share them for as long as its sequences only grow.

    On the host, the entries after a row's pages are filled only if someone asks. Attention does not read
    them, and until then they take no memory, so one long sequence costs the short ones nothing.
    """

    def __init__(self, entries: Sequence[KvSequence], width: int, device: Device) -> None:
        self._revisions = {entry: entry.revision for entry in entries}
        self._widths = np.zeros(len(entries), np.int64)  # how many of each row's pages are listed
        self._is_padded = is_gpu(device)
        shape = len(entries), width + width // 4 + 1
        if self._is_padded:
            self.array = lasting_empty(shape, library_on(device).int32, device).fill_(-1)
        else:
            self.array = lasting_view(_untouched(shape), device)

    def __contains__(self, entry: KvSequence) -> bool:
        return entry in self._revisions

    def serves(self, entries: Sequence[KvSequence], width: int) -> bool:
        revisions = [(entry, entry.revision) for entry in entries]
        return width <= self.array.shape[1] and [*self._revisions.items()] == revisions

    def news(self, entries: Sequence[KvSequence]) -> list[Any]:
        """The places in the flat array that have changed, and their pages, for ``update``."""
        columns = np.maximum(self._widths - 1, 0)  # a last page may have given way to its copy
        self._widths = np.array([len(entry.pages) for entry in entries], np.int64)
        places = ranges(np.arange(len(entries)) * self.array.shape[1] + columns, self._widths - columns)
        return [places, pages_from(entries, columns)]

    def update(self, places: AnyArray, pages: AnyArray) -> None:
        self.array.reshape(-1)[places] = pages

    def pad(self) -> None:
        if not self._is_padded:
            for row, width in zip(self.array, self._widths.tolist(), strict=True):
                row[width:] = -1
            self._is_padded = True


def _untouched(shape: tuple[int, int]) -> Any:
    """int32 in the system's small pages, which NumPy's own large arrays are not."""
    try:
        memory = mmap.mmap(-1, 4 * shape[0] * shape[1], access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"PagedKVCache: block tables of {list(shape)} do not fit: {error}") from None
    with contextlib.suppress(AttributeError, OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int32).reshape(shape)
