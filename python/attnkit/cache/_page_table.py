"""Which pages each sequence owns. It knows nothing of their keys and values."""

import array
import operator
import sys
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from attnkit._page_layout import PageChanges
from attnkit.cache._prefixes import KnownPages, page_digests


class OutOfPagesError(RuntimeError):
    """The cache has too few free pages. It is as it was before the call."""

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)
        self.needed = needed
        self.free = free

    def __str__(self) -> str:
        return f"PagedKVCache: out of pages: this needs {self.needed} more, and {self.free} are free"


def whole_number(name: str, value: int, least: int, most: int = 2**31 - 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        kind = type(value).__name__
        raise TypeError(f"PagedKVCache: {name} has type {kind}, but needs to be an integer") from None
    if not least <= number <= most:
        raise ValueError(f"PagedKVCache: {name} is {number}, but needs to be from {least} to {most}")
    return number


@dataclass(eq=False)
class KvSequence:
    """An entry of the page table: one sequence's pages, in order."""

    pages: "array.array[int]"
    length: int
    revision: int = 0  # goes up with each change that makes an earlier Step's slots invalid
    has_lost_its_start: bool = False


class PageTable:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.owners: list[int] = []  # how many sequences share each page
        self._free: deque[int] = deque()  # a stack: the last page is used first
        self._known = KnownPages()
        self._sequences: dict[int, KvSequence] = {}
        self._next_id = 0

    def __getitem__(self, sequence: int) -> KvSequence:
        sequence = whole_number("sequence", sequence, 0, sys.maxsize)
        if sequence not in self._sequences:
            raise ValueError(
                f"PagedKVCache: sequence is {sequence!r}, but needs to be allocated and not freed"
            )
        return self._sequences[sequence]

    @property
    def free_pages(self) -> int:
        return len(self._free) + len(self._known.idle)

    def add_pages(self, count: int) -> None:
        added = range(len(self.owners), len(self.owners) + count)
        self.owners += [0] * count
        self._free.extendleft(added)

    def add_sequence(self, tokens: Any = ()) -> int:
        """It starts with the known pages of these tokens."""
        pages = array.array("i")
        for digest in page_digests(tokens, self.page_size):
            if (page := self._known.find(digest)) is None:
                break
            pages.append(page)
            self._known.idle.pop(page, None)
        return self._add(KvSequence(pages, len(pages) * self.page_size))

    def fork(self, sequence: int) -> int:
        parent = self[sequence]
        parent.revision += 1
        return self._add(KvSequence(parent.pages[:], parent.length, 0, parent.has_lost_its_start))

    def remember(self, sequence: int, tokens: Any) -> None:
        entry = self[sequence]
        if entry.has_lost_its_start:
            raise ValueError(
                f"PagedKVCache: sequence {sequence} has discarded its first tokens, but a prefix needs them"
            )
        entry.revision += 1
        for digest, page in zip(
            page_digests(tokens[: entry.length], self.page_size), entry.pages, strict=False
        ):
            self._known.add(digest, page)

    def forget_prefixes(self) -> None:
        self._free.extendleft(self._known.idle)
        self._known = KnownPages()

    def remove_sequence(self, sequence: int) -> None:
        """It has to be empty."""
        del self._sequences[operator.index(sequence)]

    def truncate(self, sequence: int, length: int) -> None:
        entry = self[sequence]
        entry.length = whole_number("length", length, 0, entry.length)
        entry.revision += 1
        # Last pages first, so that the end of a known prefix is evicted before its start.
        while len(entry.pages) > self._pages_for(entry.length):
            self._release_page(entry.pages.pop())

    def discard(self, sequence: int, count: int) -> int:
        entry = self[sequence]
        pages = whole_number("count", count, 0, entry.length) // self.page_size
        if pages:
            for page in reversed(entry.pages[:pages]):
                self._release_page(page)
            del entry.pages[:pages]
            entry.length -= pages * self.page_size
            entry.revision += 1
            entry.has_lost_its_start = True
        return pages * self.page_size

    def extend(self, entries: Sequence[KvSequence], counts: Sequence[int]) -> PageChanges:
        """Lengthens all these sequences or none. The changes empty every new page that is not a copy."""
        # A shared page that is only partly full is copied before it is written. Its last owner keeps it.
        leaving: Counter[int] = Counter()
        copying = []
        needed = 0
        for entry, count in zip(entries, counts, strict=True):
            needed += self._pages_for(entry.length + count) - len(entry.pages)
            if count and entry.length % self.page_size:
                last = entry.pages[-1]
                if self.owners[last] - leaving[last] > 1:
                    leaving[last] += 1
                    copying.append(entry)
        if needed + len(copying) > self.free_pages:
            raise OutOfPagesError(needed + len(copying), self.free_pages)

        changes = PageChanges([], [], [])
        for entry in copying:
            source, entry.pages[-1] = entry.pages[-1], self._take_page()
            self.owners[source] -= 1
            changes.sources.append(source)
            changes.targets.append(entry.pages[-1])
        for entry, count in zip(entries, counts, strict=True):
            if count and entry.length % self.page_size:
                self._known.forget(entry.pages[-1])  # it may have been whole, and now gets other tokens
            entry.length += count
            while len(entry.pages) < self._pages_for(entry.length):
                entry.pages.append(self._take_page())
                changes.emptied.append(entry.pages[-1])
        return changes

    def _add(self, entry: KvSequence) -> int:
        for page in entry.pages:
            self.owners[page] += 1
        self._sequences[self._next_id] = entry
        self._next_id += 1
        return self._next_id - 1

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _release_page(self, page: int) -> None:
        self.owners[page] -= 1
        if self.owners[page] == 0 and page in self._known:
            self._known.idle[page] = None
        elif self.owners[page] == 0:
            self._free.append(page)

    def _take_page(self) -> int:
        page = self._free.pop() if self._free else self._known.evict()
        self.owners[page] = 1
        return page
