"""Which pages hold the tokens of a batch's rows.

A Table never changes: appending, cropping and choosing rows each give a new one, and pages that no table
lists any more are found when others run out. So an interrupted step leaves nothing half done, and a fork is
just one more reference.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from attnkit import _core
from attnkit._devices import is_gpu, upload
from attnkit._kv_formats import KvFormat
from attnkit._ops.step_plans import StepPlans
from attnkit._page_layout import PageChanges


def page_size_for(key_format: KvFormat) -> int:
    """Scales for each page cost a key 64 bits over this size. 4-bit codes need the narrower ranges of 32."""
    return 32 if key_format.is_sub_byte else 64 if key_format.scales_key_pages else 16


class Numbers:
    """Hands out numbers, of pages or of rows of residuals, and takes back those that nothing lists."""

    def __init__(self, count: int = 0) -> None:
        self.count = count
        self.reach = count  # no number from this one on has ever been taken
        self._free: list[int] = []  # a stack: the last number is used first

    def take(self, count: int, listed: Iterable[Any]) -> list[int]:
        if len(self._free) < count:
            self._collect(count, listed)
        numbers = self._free[len(self._free) - count :]
        del self._free[len(self._free) - count :]
        self.reach = max(self.reach, max(numbers) + 1)
        return numbers[::-1]

    def _collect(self, count: int, listed: Iterable[Any]) -> None:
        is_free = np.ones(self.count, bool)
        for numbers in listed:
            is_free[numbers] = False
        free = is_free.nonzero()[0].tolist()
        used = self.count - len(free)
        # Doubling keeps the copying in proportion, and a host's pages take no memory until written.
        if len(free) < count + used // 4:
            free += range(self.count, 2 * (used + count))
            self.count = 2 * (used + count)
        self._free = free[::-1]


class Pool:
    """The numbers of the pages, and of their residuals. Each layer has its own arrays for them."""

    def __init__(self, key_format: KvFormat, pages: int = 0, residuals: int = 0) -> None:
        self.key_format, self.page_size = key_format, page_size_for(key_format)
        self.pages, self.residuals = Numbers(pages), Numbers(residuals)
        # How many of each page's slots some table has taken. Only a table that ends there may take more.
        self.taken = bytearray([self.page_size]) * pages
        self.tables: weakref.WeakSet[Table] = weakref.WeakSet()

    def take_pages(self, count: int) -> list[int]:
        pages = self.pages.take(count, (table.pages for table in self.tables))
        self.taken += bytes(self.pages.count - len(self.taken))
        return pages

    def take_residuals(self, count: int) -> list[int]:
        return self.residuals.take(count, (table.used_residuals() for table in self.tables))

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)


class Table:
    """The pages [B, W] of the tokens from position ``start`` up to ``length``, in each row of a batch.

    All rows have one length, as padding is stored like any token. Layers that make the same change to a
    table get the same new one, so a step's bookkeeping is done once. ``residuals`` [B] are those of the rows'
    last pages, if these are unfinished and have some.
    """

    def __init__(
        self, pool: Pool, pages: Any = None, start: int = 0, length: int = 0, residuals: Any = None
    ) -> None:
        self.pool, self.start, self.length, self.residuals = pool, start, length, residuals
        self.pages: Any = np.empty((0, 0), np.int32) if pages is None else pages
        self._latest: tuple[Any, weakref.ref[Any]] | None = None
        pool.tables.add(self)

    def __reduce__(self) -> Any:
        """A copy has a pool of its own, with just ``used_pages`` and ``used_residuals``."""
        pages = np.searchsorted(self.used_pages(), self.pages).astype(np.int32)
        residuals = None if self.residuals is None else np.searchsorted(self.used_residuals(), self.residuals)
        return _in_new_pool, (self.pool.key_format, pages, self.start, self.length, residuals)

    @property
    def rows(self) -> int:
        return len(self.pages)

    @property
    def unfinished(self) -> int:
        """The tokens in a last page that is not full."""
        return (self.length - self.start) % self.pool.page_size

    def block_tables(self, device: torch.device) -> torch.Tensor:
        tables: torch.Tensor = upload([self.pages], device)[0]
        return tables

    def used_pages(self) -> Any:
        return np.unique(self.pages)

    def used_residuals(self) -> Any:
        return np.empty(0, np.int64) if self.residuals is None else np.unique(self.residuals)

    def share(self) -> None:
        """Call it before two caches go on from this table."""
        self._close(self.pages[:, -1:].ravel())

    def select(self, rows: Sequence[int]) -> "Table":
        """Rows that are chosen several times share their pages."""

        def make() -> Table:
            pages, residuals = self.pages[rows], None if self.residuals is None else self.residuals[rows]
            last_pages, owners = np.unique(pages[:, -1:], return_counts=True)
            self._close(last_pages[owners > 1])
            return Table(self.pool, pages, self.start, self.length, residuals)

        return self._changed(("select", rows), make)

    def between(self, first: int, length: int) -> "Table":
        """Keeps the pages of the tokens from position ``first`` up to ``length``."""

        def make() -> Table:
            size = self.pool.page_size
            skipped, end = max(first - self.start, 0) // size, self.pool.pages_for(length - self.start)
            residuals = self.residuals if end == self.pages.shape[1] else None
            return Table(
                self.pool, self.pages[:, skipped:end].copy(), self.start + skipped * size, length, residuals
            )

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

    def _close(self, shared_pages: Any) -> None:
        """Where a write would change a page's earlier keys, all who share the page have to copy it."""
        if self.pool.key_format.scales_key_pages:
            for page in shared_pages.tolist():
                self.pool.taken[page] = self.pool.page_size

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
    changes: PageChanges | None
    residual_pages: torch.Tensor | None  # [2, N]: the pages that it writes with residuals, and their rows
    plans: StepPlans | None


class Step(Table):
    """A table that has just grown, with what a layer needs to write its new tokens and attend."""

    def __init__(self, before: Table, batch: int, tokens: int, first: int, position: int) -> None:
        pool, size, length = before.pool, before.pool.page_size, position + tokens
        if before.length:
            skipped = max(first - before.start, 0) // size
            start, kept = before.start + skipped * size, before.pages[:, skipped:]
        else:
            start, kept = max(first, position), np.empty((batch, 0), np.int32)
        stored, width = length - start, kept.shape[1]
        pages = np.empty((batch, pool.pages_for(stored)), np.int32)
        pages[:, :width] = kept
        # A last page that is partly full is copied, unless this row is the first to go on in it.
        moving = []
        if offset := max(position - start, 0) % size:
            for row, page in enumerate(kept[:, -1].tolist()):
                if pool.taken[page] == offset:
                    pool.taken[page] = min(offset + tokens, size)
                else:
                    moving.append(row)
        changes = PageChanges()
        if count := len(moving) + batch * (pages.shape[1] - width):
            fresh = pool.take_pages(count)
            copies, added = fresh[: len(moving)], fresh[len(moving) :]
            pages[:, width:] = np.reshape(added, (batch, -1))
            if moving:
                pages[moving, width - 1] = copies
                changes = PageChanges(kept[moving, -1], copies)
            if pool.key_format.scales_key_pages:
                changes = changes._replace(emptied=added)
            for page in fresh:
                pool.taken[page] = size
            for page in pages[:, -1].tolist():
                pool.taken[page] = (stored - 1) % size + 1
        super().__init__(pool, pages, start, length)

        places = np.arange(position - start, stored)
        slots = pages[:, np.maximum(places, 0) // size] * np.int64(size) + places % size
        if position < start:
            slots[:, : start - position] = -1
        self._tables = [slots.ravel(), pages, np.full(batch, stored), np.full(batch, tokens)]
        # This is equal in steps that write the same pages with the same residuals.
        self.residual_pages: bytes | None = None
        if pool.key_format.is_sub_byte:
            changes = self._give_residuals(before, width - 1 if offset else None, moving, changes)
        self._changes = changes.as_tables()
        self.queries = batch, tokens
        self.writers: set[int] = set()
        self.held: object = None  # the CPU's tables, as the binding has read them
        self._on_devices: dict[torch.device, StepTables] = {}

    def _give_residuals(
        self, before: Table, begun: int | None, moving: list[int], changes: PageChanges
    ) -> PageChanges:
        """The pages in the column ``begun`` have earlier tokens. Those and unfinished ones need residuals."""
        batch, last = self.rows, self.pages.shape[1] - 1
        # The rows of the batch whose begun page cannot keep the residuals that it has.
        lacking = [] if begun is None else list(range(batch)) if before.residuals is None else moving
        count = len(lacking) + (batch if self.unfinished and begun != last else 0)
        fresh = np.array(self.pool.take_residuals(count) if count else [], np.int64)
        given, added = fresh[: len(lacking)], fresh[len(lacking) :]
        columns = {last: added} if len(added) else {}
        if begun is not None and before.residuals is None:
            columns[begun], changes = given, changes._replace(cleared_residuals=given)
        elif begun is not None:
            columns[begun] = before.residuals.copy()
            columns[begun][moving] = given
            changes = changes._replace(residual_sources=before.residuals[moving], residual_targets=given)
        self.residuals = columns[last] if self.unfinished else None
        pairs = np.array([self.pages[:, list(columns)].T.ravel(), np.ravel([*columns.values()])], np.int32)
        self.residual_pages = pairs.tobytes()
        self._tables.append(pairs)
        return changes

    def on(self, device: torch.device) -> StepTables:
        if (known := self._on_devices.get(device)) is not None:
            return known
        there, count = upload(self._tables + self._changes, device), len(self._tables)
        slots, pages, context_lens, query_lens, *pairs = there[:count]
        arguments = {"block_tables": pages, "context_lens": context_lens, "query_lens": query_lens}
        if is_gpu(device):
            arguments["max_context_len"] = self.length - self.start
        else:
            self.held = _core.hold_tables(slots, pages, context_lens)
        changes = PageChanges(*there[count:]) if self._changes else None
        plans = StepPlans() if is_gpu(device) else None
        tables = StepTables(slots, arguments, changes, pairs[0] if pairs else None, plans)
        return self._on_devices.setdefault(device, tables)

    def block_tables(self, device: torch.device) -> torch.Tensor:
        tables: torch.Tensor = self.on(device).arguments["block_tables"]
        return tables


def _in_new_pool(key_format: KvFormat, pages: Any, start: int, length: int, residuals: Any) -> Table:
    counts = [0 if x is None else int(x.max(initial=-1)) + 1 for x in (pages, residuals)]
    return Table(Pool(key_format, *counts), pages, start, length, residuals)
