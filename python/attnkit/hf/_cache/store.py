"""The arrays that hold one layer's pages."""

import copy
import functools
from typing import Any, NamedTuple

import torch

from attnkit import _core
from attnkit._arrays import name_of_dtype
from attnkit._devices import is_gpu, lasting_empty, upload
from attnkit._kv_formats import KV_FORMATS, one_of
from attnkit.hf._cache.tables import PAGE_SIZE, Pool, Step, StepTables, Table
from attnkit.hf._lazy import placeholder

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 1024
# The values of ``kv_dtype`` that do not depend on the model.
QUANTIZED = [getattr(torch, name, name) for name, kv_format in KV_FORMATS.items() if kv_format.quantized]


def check_kv_dtype(kv_dtype: torch.dtype | None, model_dtype: torch.dtype) -> None:
    if model_dtype not in KERNEL_DTYPES:
        raise ValueError(f"hf: model has dtype {model_dtype}, but needs float32, float16 or bfloat16")
    if kv_dtype not in (None, model_dtype, *QUANTIZED):
        choices = one_of([*map(repr, QUANTIZED), f"the model's {model_dtype}"])
        raise ValueError(f"hf: kv_dtype is {kv_dtype!r}, but needs {choices}")


class RowShape(NamedTuple):
    """What a layer stores for a token."""

    heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype


def fits_pages(keys: torch.Tensor, values: torch.Tensor, may_be_latent: bool) -> bool:
    if not keys.ndim == values.ndim == 4 or keys.shape[:3] != values.shape[:3]:
        return False
    sizes = keys.shape[3], values.shape[3]
    widest = sum(sizes) if may_be_latent and keys.shape[1] == 1 else max(sizes)
    return (
        min(len(keys), *sizes) > 0
        and widest <= MAX_HEAD_SIZE
        and values.dtype in KERNEL_DTYPES
        and (values.is_cpu or values.is_cuda)
    )


class Store:
    """A cache and its forks share it.

    In MLA, transformers' keys are the latent and its values are the key's rotated part. A *latent* store has
    the two side by side, as one key.
    """

    def __init__(self, shape: RowShape, kv_dtype: Any, is_latent: bool, device: torch.device) -> None:
        self.shape, self.is_latent, self.device = shape, is_latent, device
        self.format = KV_FORMATS[name_of_dtype(kv_dtype or shape.dtype)]
        self.is_read_by_model = False  # whether the model's code has made a lazy tensor copy it
        sizes = {"key": shape.key_size, "value": shape.value_size}
        # By the operators' names.
        self.arrays: dict[str, Any] = {"value_cache": None}
        for part, size in ({"key": sum(sizes.values())} if is_latent else sizes).items():
            self.arrays |= self.format.empty_arrays(torch, part, (0, PAGE_SIZE, shape.heads), size, device)
        self._pages = 0
        self._is_copy = False  # if so, the arrays may be inference tensors, and move before they are written
        self.direct: object = None  # the arrays as the binding holds them, if they are plain

    @property
    def page_bytes(self) -> int:
        return sum(x.itemsize * x.shape[1:].numel() for x in self._tensors().values())

    def make_room(self, step: Step) -> StepTables:
        """Readies the step's pages for its tokens."""
        if self._pages < step.pool.reach or self._is_copy:
            self._grow(step.pool)
        tables = step.on(self.device)
        if tables.copies:
            sources, targets = tables.copies
            for x in self._tensors().values():
                x.index_copy_(0, targets, x.index_select(0, sources))
        return tables

    def _grow(self, pool: Pool) -> None:
        pages = len(pool.taken)
        if is_gpu(self.device):  # where a spare page takes memory before it is written
            pages = min(pages, pool.reach + pool.reach // 4)
        larger = {
            name: lasting_empty((pages, *x.shape[1:]), x.dtype, self.device)
            for name, x in self._tensors().items()
        }
        for name, x in larger.items():
            x[: self._pages] = self.arrays[name][: self._pages]
        is_plain = larger.keys() == {"key_cache", "value_cache"} and not is_gpu(self.device)
        direct = _core.hold_pages(larger["key_cache"], larger["value_cache"]) if is_plain else None
        self.arrays, self.direct = self.arrays | larger, direct
        self._pages, self._is_copy = pages, False

    def read(self, table: Table, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the keys and the values [B, Hkv, L, D] from position ``first`` on."""
        pages = table.block_tables(self.device)

        def part(name: str) -> torch.Tensor:
            rows: torch.Tensor = self.format.read(self.arrays, name, pages).flatten(1, 2)
            return (
                rows[:, first - table.start : table.length - table.start].to(self.shape.dtype).transpose(1, 2)
            )

        if not self.is_latent:
            return part("key"), part("value")
        keys, values = part("key").split([self.shape.key_size, self.shape.value_size], -1)
        return keys, values

    def read_step(self, pages: Any, by_model: bool) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_read_by_model |= by_model and not self.format.quantized
        return self.read(pages.table, pages.table.length - pages.length)

    def rows_of(self, table: Table, first: int) -> dict[str, torch.Tensor]:
        """Copies of the arrays as they are stored, [B, L, Hkv, D], from position ``first`` on."""
        tokens = slice(first - table.start, table.length - table.start)
        pages = table.block_tables(self.device)
        return {name: x[pages].flatten(1, 2)[:, tokens] for name, x in self._tensors().items()}

    def write_rows(self, step: Step, rows: dict[str, torch.Tensor]) -> None:
        for name, x in self._tensors().items():
            x.flatten(0, 1)[step.on(self.device).slots] = rows[name].flatten(0, 1)

    def compacted(self, table: Table) -> "Store":
        """A copy with just this table's pages, numbered as in a copy of the table."""
        other, used = copy.copy(self), upload([table.used_pages()], self.device)[0]
        other.arrays = self.arrays | {name: x[used] for name, x in self._tensors().items()}
        other._pages, other.direct, other._is_copy = len(used), None, True
        return other

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.arrays.items() if x is not None}


@functools.lru_cache(maxsize=8)
def placeholders(
    shape: RowShape, batch: int, length: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """For lazy keys and values. The layers of a step mostly ask for the same."""
    keys, values = (
        placeholder((batch, shape.heads, length, size), shape.dtype, device)
        for size in (shape.key_size, shape.value_size)
    )
    return keys, values
