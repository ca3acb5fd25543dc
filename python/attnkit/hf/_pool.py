"""The pages of a batch's rows, for layers that all keep the same tokens."""

from collections.abc import Sequence
from typing import Any

from attnkit.cache import OutOfPagesError, PagedKVCache, Step


class RowPool:
    """A PagedKVCache with one sequence a row, which grows as needed."""

    def __init__(self, rows: int, **sizes: Any) -> None:
        self.cache = PagedKVCache(0, **sizes)
        self.sequences = [self.cache.allocate() for _ in range(rows)]
        self.layers = [self.cache.layer(index) for index in range(sizes["layers"])]

    @property
    def nbytes(self) -> int:
        return (self.cache.pages - self.cache.free_pages) * self.cache.page_bytes

    def append(self, counts: Sequence[int]) -> Step:
        if len(counts) != len(self.sequences):
            raise ValueError(
                f"PagedCache: the batch has {len(counts)} rows, but needs the cache's {len(self.sequences)}"
            )
        try:
            return self.cache.append(self.sequences, counts)
        except OutOfPagesError as error:
            # Doubling keeps the copying in proportion, and pages take no memory until they are written.
            count, self.layers = len(self.layers), []  # so that each old array goes as soon as it is copied
            try:
                self.cache.grow(self.cache.pages + 2 * error.needed)
            finally:
                self.layers = [self.cache.layer(index) for index in range(count)]
            return self.cache.append(self.sequences, counts)

    def select(self, rows: Sequence[int]) -> None:
        """Rows that are chosen several times share their pages."""
        parents = [self.sequences[row] for row in rows]
        forks = [self.cache.fork(parent) for parent in parents]
        for sequence in self.sequences:
            self.cache.free(sequence)
        self.sequences = forks

    def truncate(self, lengths: Sequence[int]) -> None:
        for sequence, length in zip(self.sequences, lengths, strict=True):
            self.cache.truncate(sequence, length)
