"""Which pages hold the tokens of a batch's rows.

A Table never changes: appending, cropping and choosing rows each give a new one, and pages that no table
lists any more are found when others run out. So an interrupted step leaves nothing half done, and a fork is
just one more reference.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from attnkit import _core
from attnkit._devices import StepPlans, is_gpu, upload

PAGE_SIZE = 16


class Pool:
    """The numbers of the pages. Each layer has its own arrays for them."""

    def __init__(self, pages: int = 0) -> None:
        # How many of each page's slots some table has taken. Only a table that ends there may take more.
        self.taken = bytearray([PAGE_SIZE]) * pages
        self.tables: weakref.WeakSet[Table] = weakref.WeakSet()
        self.reach = pages  # no page from this one on has ever been taken
        self._free: list[int] = []  # a stack: the last page is used first

    def take(self, count: int) -> list[int]:
        if len(self._free) < count:
            self._collect(count)
        pages = self._free[len(self._free) - count :]
        del self._free[len(self._free) - count :]
        self.reach = max(self.reach, max(pages) + 1)
        return pages[::-1]

    def _collect(self, count: int) -> None:
        is_free = np.ones(len(self.taken), bool)
        for table in self.tables:
            is_free[table.pages] = False
        free = is_free.nonzero()[0].tolist()
        used = len(is_free) - len(free)
        # Doubling keeps the copying in proportion, and pages take no memory until they are written.
        if len(free) < count + used // 4:
            free += range(len(is_free), 2 * (used + count))
            self.taken += bytes(2 * (used + count) - len(is_free))
        self._free = free[::-1]


class Table:
    """The pages [B, W] of the tokens from position ``start`` up to ``length``, in each row of a batch.

    All rows have one length, as padding is stored like any token. Layers that make the same change to a
    table get the same new one, so a step's bookkeeping is done once.
    """

    def __init__(self, pool: Pool, pages: Any = None, start: int = 0, length: int = 0) -> None:
        self.pool, self.start, self.length = pool, start, length
        self.pages: Any = np.empty((0, 0), np.int32) if pages is None else pages
        self._latest: tuple[Any, weakref.ref[Any]] | None = None
        pool.tables.add(self)

    def __reduce__(self) -> Any:
        """A copy has a pool of its own, with just ``used_pages``."""
        pages = np.searchsorted(self.used_pages(), self.pages).astype(np.int32)
        return _in_new_pool, (pages, self.start, self.length)

    @property
    def rows(self) -> int:
        return len(self.pages)

    def block_tables(self, device: torch.device) -> torch.Tensor:
        tables: torch.Tensor = upload([self.pages], device)[0]
        return tables

    def used_pages(self) -> Any:
        return np.unique(self.pages)

    def select(self, rows: Sequence[int]) -> "Table":
        """Rows that are chosen several times share their pages."""
        return self._changed(
            ("select", rows), lambda: Table(self.pool, self.pages[rows], self.start, self.length)
        )

    def between(self, first: int, length: int) -> "Table":
        """Keeps the pages of the tokens from position ``first`` up to ``length``."""

        def make() -> Table:
            skipped = max(first - self.start, 0) // PAGE_SIZE
            pages = self.pages[:, skipped : _pages_for(length - self.start)].copy()
            return Table(self.pool, pages, self.start + skipped * PAGE_SIZE, length)

        return self._changed(("between", first, length), make)

    def append(self, writer: object, batch: int, tokens: int, first: int, position: int) -> "Step":
        """Makes room for tokens from ``position`` on, and lets go of those before position ``first``.

        An empty table may start anywhere. Any other goes on from its length.
        """
        change = ("append", batch, tokens, first, position)
        step: Step | None = self._known(change)
        # A writer that comes again is a fork's layer, whose tokens need other slots.
        if step is None or id(writer) in step.writers:
            step = Step(self, batch, tokens, first, position)
            self._latest = change, weakref.ref(step)
        step.writers.add(id(writer))
        return step

    def _known(self, change: Any) -> Any:
        latest = self._latest
        return latest[1]() if latest is not None and latest[0] == change else None

    def _changed(self, change: Any, make: Callable[[], "Table"]) -> "Table":
        if (table := self._known(change)) is None:
            table = make()
            self._latest = change, weakref.ref(table)
        return table  # type: ignore[no-any-return]


class StepTables(NamedTuple):
    """A step's tables on one device, for all the layers that are there."""

    slots: torch.Tensor
    arguments: dict[str, Any]  # for attention, by the operator's names
    copies: list[torch.Tensor]  # the source and the target pages, if any page has to be copied first
    plans: StepPlans | None


class Step(Table):
    """A table that has just grown, with what a layer needs to write its new tokens and attend."""

    def __init__(self, before: Table, batch: int, tokens: int, first: int, position: int) -> None:
        pool, length = before.pool, position + tokens
        if before.length:
            skipped = max(first - before.start, 0) // PAGE_SIZE
            start, kept = before.start + skipped * PAGE_SIZE, before.pages[:, skipped:]
        else:
            start, kept = max(first, position), np.empty((batch, 0), np.int32)
        stored, width = length - start, kept.shape[1]
        pages = np.empty((batch, _pages_for(stored)), np.int32)
        pages[:, :width] = kept
        # A last page that is partly full is copied, unless this row is the first to go on in it.
        moving = []
        if offset := max(position - start, 0) % PAGE_SIZE:
            for row, page in enumerate(kept[:, -1].tolist()):
                if pool.taken[page] == offset:
                    pool.taken[page] = min(offset + tokens, PAGE_SIZE)
                else:
                    moving.append(row)
        copies = []
        if count := len(moving) + batch * (pages.shape[1] - width):
            fresh = pool.take(count)
            pages[:, width:] = np.reshape(fresh[len(moving) :], (batch, -1))
            if moving:
                pages[moving, width - 1] = fresh[: len(moving)]
                copies = [kept[moving, -1].astype(np.int64), np.array(fresh[: len(moving)])]
            for page in fresh:
                pool.taken[page] = PAGE_SIZE
            for page in pages[:, -1].tolist():
                pool.taken[page] = (stored - 1) % PAGE_SIZE + 1
        super().__init__(pool, pages, start, length)

        places = np.arange(position - start, stored)
        slots = pages[:, np.maximum(places, 0) // PAGE_SIZE] * np.int64(PAGE_SIZE) + places % PAGE_SIZE
        if position < start:
            slots[:, : start - position] = -1
        self.queries = batch, tokens
        self.writers: set[int] = set()
        self.held: object = None  # the CPU's tables, as the binding has read them
        self._tables = [slots.ravel(), pages, np.full(batch, stored), np.full(batch, tokens), *copies]
        self._on_devices: dict[torch.device, StepTables] = {}

    def on(self, device: torch.device) -> StepTables:
        if (known := self._on_devices.get(device)) is not None:
            return known
        slots, pages, context_lens, query_lens, *copies = upload(self._tables, device)
        arguments = {"block_tables": pages, "context_lens": context_lens, "query_lens": query_lens}
        if is_gpu(device):
            arguments["max_context_len"] = self.length - self.start
        else:
            self.held = _core.hold_tables(slots, pages, context_lens)
        tables = StepTables(slots, arguments, copies, StepPlans() if is_gpu(device) else None)
        return self._on_devices.setdefault(device, tables)

    def block_tables(self, device: torch.device) -> torch.Tensor:
        tables: torch.Tensor = self.on(device).arguments["block_tables"]
        return tables


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def _in_new_pool(pages: Any, start: int, length: int) -> Table:
    return Table(Pool(int(pages.max(initial=-1)) + 1), pages, start, length)
