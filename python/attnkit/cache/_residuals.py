"""Which unfinished pages have residuals: the rounding errors of their 4-bit keys.

A page's keys are encoded again as its tokens arrive, and with residuals that loses nothing. Each layer has a
few *rows* of them, and a page has one row until it is full and has been written.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from attnkit._arrays import AnyArray
from attnkit._devices import upload
from attnkit._page_layout import PageChanges, PageLayout
from attnkit.cache._growing_arrays import GrowingArrays, grow_together
from attnkit.cache._page_table import KvSequence, PageTable


class Residuals:
    def __init__(self, table: PageTable, layout: PageLayout, layers: int) -> None:
        self.layers = [GrowingArrays(layout.empty_residuals) for _ in range(layers)]
        self.of_pages = GrowingArrays(layout.no_residual_pages)  # the layers share it
        self._table, self._device, self._count = table, layout.device, 0
        self._free: list[int] = []
        self._rows: dict[int, int] = {}  # of each page that has one
        self._held: dict[KvSequence, set[int]] = {}  # the pages whose rows each sequence needs
        self._holders: Counter[int] = Counter()
        self._news: dict[int, int] = {}  # the rows, or -1, that ``of_pages`` does not have yet

    def arguments(self, layer: int) -> dict[str, AnyArray]:
        return self.layers[layer].arrays | self.of_pages.arrays

    def reserve(self, entries: Sequence[KvSequence], counts: Sequence[int]) -> None:
        """Call it before these sequences grow, as it may run out of memory."""
        size, needed = self._table.page_size, 0
        for entry, count in zip(entries, counts, strict=True):
            offset = entry.length % size
            if count and offset:
                needed += entry.pages[-1] not in self._rows or self._table.owners[entry.pages[-1]] > 1
            if count and (offset + count) % size:
                needed += offset == 0 or offset + count > size
        if needed > len(self._free):
            count = self._count + needed - len(self._free)
            grow_together(self.layers, count)
            self._free += range(self._count, count)
            self._count = count

    def fork(self, parent: KvSequence, child: KvSequence) -> None:
        self._hold(child, self._held.get(parent, set()))

    def trim(self, entry: KvSequence) -> None:
        """Call it once the sequence has no step left to write."""
        self._hold(entry, self._held.get(entry, set()) & self._unfinished(entry))

    def extend(
        self, entries: Sequence[KvSequence], counts: Sequence[int], changes: PageChanges
    ) -> PageChanges:
        """Call it once the sequences have grown. It adds to the changes that this brought."""
        originals = dict(zip(changes.targets, changes.sources, strict=True))
        sources, targets, cleared, wanted = [], [], [], {}
        for entry, count in zip(entries, counts, strict=True):
            if not count:
                continue
            column, offset = divmod(entry.length - count, self._table.page_size)
            begun = {entry.pages[column]} if offset else set()
            wanted[entry] = begun | self._unfinished(entry)
            for page in wanted[entry] - self._rows.keys():
                row = self._rows[page] = self._news[page] = self._free.pop()
                if originals.get(page) in self._rows:
                    sources.append(self._rows[originals[page]])
                    targets.append(row)
                elif page in begun:
                    cleared.append(row)
        # Rows are given back last, as they may still have to be copied.
        for entry, pages in wanted.items():
            self._hold(entry, pages)
        if self._news:
            news = [np.array([*self._news], np.int64), np.array([*self._news.values()], np.int32)]
            changed, rows = upload(news, self._device)
            self.of_pages.arrays["residual_pages"][changed] = rows
            self._news = {}
        return changes._replace(residual_sources=sources, residual_targets=targets, cleared_residuals=cleared)

    def _unfinished(self, entry: KvSequence) -> set[int]:
        return {entry.pages[-1]} if entry.length % self._table.page_size else set()

    def _hold(self, entry: KvSequence, pages: set[int]) -> None:
        before = self._held.pop(entry, set())
        if pages:
            self._held[entry] = pages
        for page in pages - before:
            self._holders[page] += 1
        for page in before - pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                self._free.append(self._rows.pop(page))
                self._news[page] = -1
