"""Which pages each sequence owns. It knows nothing of what they hold."""

import array
import operator
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass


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


@dataclass
class KvSequence:
    """An entry of the page table: one sequence's pages, in order."""

    pages: "array.array[int]"
    length: int
    revision: int = 0  # goes up with each change that makes an earlier Step's slots invalid


class PageTable:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.owners: list[int] = []  # how many sequences share each page
        self.free: list[int] = []  # a stack: the last page is used first
        self._sequences: dict[int, KvSequence] = {}
        self._next_id = 0

    def __getitem__(self, sequence: int) -> KvSequence:
        sequence = whole_number("sequence", sequence, 0, sys.maxsize)
        if sequence not in self._sequences:
            raise ValueError(
                f"PagedKVCache: sequence is {sequence!r}, but needs to be allocated and not freed"
            )
        return self._sequences[sequence]

    def add_pages(self, count: int) -> None:
        added = range(len(self.owners), len(self.owners) + count)
        self.free, self.owners = [*reversed(added), *self.free], self.owners + [0] * count

    def add_sequence(self, parent: KvSequence | None = None) -> int:
        entry = KvSequence(array.array("i"), 0)
        if parent is not None:
            parent.revision += 1
            entry = KvSequence(parent.pages[:], parent.length)
        for page in entry.pages:
            self.owners[page] += 1
        self._sequences[self._next_id] = entry
        self._next_id += 1
        return self._next_id - 1

    def remove_sequence(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        del self._sequences[operator.index(sequence)]

    def truncate(self, sequence: int, length: int) -> None:
        entry = self[sequence]
        entry.length = whole_number("length", length, 0, entry.length)
        entry.revision += 1
        while len(entry.pages) > self._pages_for(entry.length):
            self._release_page(entry.pages.pop())

    def discard(self, sequence: int, count: int) -> int:
        entry = self[sequence]
        pages = whole_number("count", count, 0, entry.length) // self.page_size
        if pages:
            for page in entry.pages[:pages]:
                self._release_page(page)
            del entry.pages[:pages]
            entry.length -= pages * self.page_size
            entry.revision += 1
        return pages * self.page_size

    def extend(self, entries: Sequence[KvSequence], counts: Sequence[int]) -> list[tuple[int, int]]:
        """Lengthens all these sequences or none. Returns the (source, target) pages that need copying."""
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
        if needed + len(copying) > len(self.free):
            raise OutOfPagesError(needed + len(copying), len(self.free))

        copies = []
        for entry in copying:
            source, entry.pages[-1] = entry.pages[-1], self._take_page()
            self.owners[source] -= 1
            copies.append((source, entry.pages[-1]))
        for entry, count in zip(entries, counts, strict=True):
            entry.length += count
            while len(entry.pages) < self._pages_for(entry.length):
                entry.pages.append(self._take_page())
        return copies

    def _pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def _release_page(self, page: int) -> None:
        self.owners[page] -= 1
        if self.owners[page] == 0:
            self.free.append(page)

    def _take_page(self) -> int:
        page = self.free.pop()
        self.owners[page] = 1
        return page
