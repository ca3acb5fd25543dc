"""A layer's tokens while they are not in pages. Like a Table, they never change."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch


class Tensors(NamedTuple):
    """As a DynamicCache holds them: the last of ``length`` tokens, as [B, Hkv, L, D]."""

    keys: Any
    values: Any
    length: int

    @property
    def start(self) -> int:
        return self.length - int(self.keys.shape[-2]) if self.length else 0

    @property
    def rows(self) -> int:
        return len(self.keys)

    def select(self, rows: Sequence[int]) -> "Tensors":
        return Tensors(self.keys[rows], self.values[rows], self.length)

    def between(self, first: int, length: int) -> "Tensors":
        kept = slice(max(first - self.start, 0), length - self.start)
        return Tensors(self.keys[..., kept, :], self.values[..., kept, :], length)

    def extended(self, keys: torch.Tensor, values: torch.Tensor) -> "Tensors":
        length = self.length + keys.shape[-2]
        if not self.length:
            # They may be views of a larger tensor, or be changed by the caller.
            return Tensors(keys.clone(), values.clone(), length)
        return Tensors(torch.cat([self.keys, keys], -2), torch.cat([self.values, values], -2), length)


NOTHING = Tensors(None, None, 0)
