"""What a workload is."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

UNPAGED = ("queries", "page_size")  # what a shape lacks if every token is a query, and there is no cache


@dataclass(frozen=True)
class Shape:
    batch: int = 1
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    length: int = 4096
    queries: int = 1  # the query tokens of each sequence
    page_size: int = 16
    dtype: str = "bfloat16"
    lacks: tuple[str, ...] = ()  # the sizes that mean nothing to the workload

    def __str__(self) -> str:
        parts = {
            "batch": f"B {self.batch}",
            "heads": f"{self.heads}{'' if 'kv_heads' in self.lacks else f'/{self.kv_heads}'} heads",
            "head_size": f"D {self.head_size}",
            "length": f"L {self.length}",
            "queries": f"Q {self.queries}",
            "page_size": f"pages of {self.page_size}",
            "dtype": self.dtype,
        }
        return ", ".join(text for size, text in parts.items() if size not in self.lacks)

    def changed(self, changes: Mapping[str, Any]) -> "Shape":
        """Takes those of the changes that mean something to the workload."""
        return replace(self, **{size: value for size, value in changes.items() if size not in self.lacks})

    @property
    def has_whole_groups(self) -> bool:
        return "kv_heads" in self.lacks or self.heads % self.kv_heads == 0

    @property
    def visible_pairs(self) -> int:
        """How many (query, key) pairs of one sequence a causal mask leaves visible."""
        return self.queries * self.length - self.queries * (self.queries - 1) // 2

    @property
    def latent_size(self) -> int:
        """MLA's value channels: 512 of 576."""
        return max(self.head_size * 8 // 9, 1)

    def random(self, *sizes: int) -> torch.Tensor:
        return torch.randn(sizes).to(getattr(torch, self.dtype))


# Another library's ways to do a workload's job, by name. Each makes its data and returns the call to time.
LibraryBaseline = Callable[[], Mapping[str, Callable[[], Callable[[], object]]]]


@dataclass(frozen=True)
class Trial:
    """A workload with its data made."""

    ours: Callable[[], object]
    baseline: Callable[[], object] | None
    error: Callable[[], float]  # of our result, relative to the largest exact value
    tolerance: float
    operand: torch.Tensor | None = None  # has the GEMMs' dtype; None if no hardware limit is probed
    bytes_read: int = 0
    operations: int = 0
    held_bytes: int = 0  # the inputs' bytes; set only if peak memory is to be reported
    libraries: Mapping[str, LibraryBaseline] = field(default_factory=dict)


@dataclass(frozen=True)
class Workload:
    name: str
    shape: Shape
    prepare: Callable[[Shape], Trial]
    baseline: str
    target_ratio: float | None = None
    target_seconds: float | None = None
    target_floor_share: float | None = None
    slow: bool = False  # left out by --quick
    only_by_name: bool = False  # it takes minutes, so it runs only if a filter names it
    crosses: bool = False  # its queries may be of another sequence, and so outnumber the keys
    neighbours: tuple[Mapping[str, Any], ...] = ()  # changes to the shape, for --sweep
    change: str = ""  # the change that made this workload, if it is a neighbour

    @property
    def baseline_is_ours(self) -> bool:
        return is_ours(self.baseline)

    @property
    def runs(self) -> str:
        return "only by name" if self.only_by_name else "without --quick" if self.slow else "always"

    def has_room_for_queries(self, shape: Shape) -> bool:
        return self.crosses or shape.queries <= shape.length


def is_ours(baseline: str) -> bool:
    """Whether a baseline of this name is another call of attnkit's."""
    return baseline.startswith("our ")


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """A NaN counts as infinite, since Python's `max` of several errors could pass over it."""
    error = float((result.double() - exact).abs().max() / exact.abs().max().clamp(min=1e-30))
    return math.inf if math.isnan(error) else error


def rounding_tolerance(dtype: torch.dtype) -> float:
    return max(2 * torch.finfo(dtype).eps, 2e-5)
