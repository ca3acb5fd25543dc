"""Arrays that grow along their first axis, in time that is linear in their final length."""

from collections.abc import Callable, Sequence
from typing import Any

from attnkit._arrays import AnyArray
from attnkit._page_layout import PicklableArrays


class GrowingArrays:
    """``arrays`` are the first rows of what ``allocate(length)`` made."""

    def __init__(self, allocate: Callable[[int], dict[str, AnyArray]]) -> None:
        self._allocate, self._length, self._capacity = allocate, 0, 0
        self.arrays = self._whole = allocate(0)

    def reserve(self, length: int) -> None:
        """Only this can run out of memory, and it changes no array's contents or shape."""
        if length <= self._capacity:
            return
        # The host's spare rows take no memory until they are written, but a GPU's do.
        is_on_gpu = any(getattr(x, "is_cuda", False) for x in self.arrays.values())
        capacity = max(length, self._capacity + self._capacity // (4 if is_on_gpu else 1))
        try:
            larger = self._allocate(capacity)
        except (MemoryError, RuntimeError):  # the second is a GPU's
            if capacity == length:
                raise
            larger, capacity = self._allocate(length), length
        for name, x in self.arrays.items():
            larger[name][: self._length] = x
        self._whole, self._capacity = larger, capacity
        self.resize(self._length)

    def resize(self, length: int) -> None:
        self.arrays, self._length = {name: x[:length] for name, x in self._whole.items()}, length

    def __getstate__(self) -> dict[str, Any]:
        """NumPy would copy the views apart from what they view."""
        arrays = PicklableArrays(self.arrays)
        return vars(self) | {"arrays": arrays, "_whole": arrays, "_capacity": self._length}


def grow_together(groups: Sequence[GrowingArrays], length: int) -> None:
    """If memory runs out, all keep their length. Only one group at a time is in memory twice."""
    for group in groups:
        group.reserve(length)
    for group in groups:
        group.resize(length)
