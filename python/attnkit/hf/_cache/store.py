"""The arrays that hold one layer's pages."""

import copy
import functools
from typing import Any, NamedTuple, TypeAlias

import torch

from attnkit import _core
from attnkit._core import MAX_HEAD_SIZE
from attnkit._devices import is_gpu, upload
from attnkit._kv_formats import KV_FORMATS, for_keys_and_values, format_name, one_of
from attnkit._page_layout import PageLayout, PicklableArrays, bytes_of_a_page
from attnkit.hf._cache.tables import Numbers, Pool, Step, StepTables, Table, page_size_for
from attnkit.hf._lazy import placeholder

KvDtype: TypeAlias = torch.dtype | str | tuple[torch.dtype | str, torch.dtype | str] | None

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The values of ``kv_dtype`` that do not depend on the model, by their formats' names.
QUANTIZED = {
    name: name if kv_format.is_sub_byte else getattr(torch, name)
    for name, kv_format in KV_FORMATS.items()
    if kv_format.quantized
}
_QUANTIZED_DTYPES = tuple(QUANTIZED.values())


def kv_dtype_named(names: Any) -> Any:
    """The ``kv_dtype`` for None, a format's name, or a list of the keys' and the values'."""
    if isinstance(names, list):
        return tuple(map(kv_dtype_named, names))
    return names and (QUANTIZED[names] if names in QUANTIZED else getattr(torch, names))


def is_lossy(kv_dtype: KvDtype, model_dtype: torch.dtype) -> bool:
    """Whether the keys or the values are stored in another format than the model computes them in."""
    for_keys, for_values = for_keys_and_values(kv_dtype)
    return for_keys not in (None, model_dtype) or for_values not in (None, model_dtype)


def check_kv_dtype(kv_dtype: KvDtype, model_dtype: torch.dtype) -> None:
    if model_dtype not in KERNEL_DTYPES:
        raise ValueError(f"hf: model has dtype {model_dtype}, but needs float32, float16 or bfloat16")
    narrower = (*_QUANTIZED_DTYPES, *(x for x in KERNEL_DTYPES if x.itemsize < model_dtype.itemsize))
    if any(x not in (None, model_dtype, *narrower) for x in for_keys_and_values(kv_dtype)):
        choices = one_of([*map(repr, narrower), f"the model's {model_dtype}"])
        raise ValueError(f"hf: kv_dtype is {kv_dtype!r}, but needs {choices}, or a tuple of two of those")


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

    def __init__(self, shape: RowShape, kv_dtype: KvDtype, is_latent: bool, device: torch.device) -> None:
        self.shape, self.is_latent, self.device = shape, is_latent, device
        keys, values = (KV_FORMATS[format_name(x or shape.dtype)] for x in for_keys_and_values(kv_dtype))
        heads, key_size, value_size, _ = shape
        sizes = (key_size + value_size, key_size) if is_latent else (key_size, value_size)
        self.layout = PageLayout(
            keys, None if is_latent else values, page_size_for(keys), heads, *sizes, device
        )
        self.layout.check("PagedCache")
        self.is_lossy = is_lossy(kv_dtype, shape.dtype)
        self.holds_floats = not (keys.quantized and values.quantized)  # which suit only the model's dtype
        self.is_read_by_model = False  # whether the model's code has made a lazy tensor copy it
        # By the operators' names. Only the writes take the residuals.
        self.arrays: dict[str, Any] = {"value_cache": None} | self.layout.empty_pages(0)
        self.residuals = self._empty_residuals(0, 0)
        self.direct: object = None  # on the CPU: the arrays as the binding holds them, unless they are latent
        self._pages = self._residual_rows = 0
        self._residual_pages: bytes | None = None  # of the step that the residuals were last arranged for
        self._is_copy = False  # if so, the arrays may be inference tensors, and move before they are written

    def bytes_of(self, table: Table) -> int:
        in_pages = len(table.used_pages()) * bytes_of_a_page(self._tensors().values())
        if not self.residuals:
            return in_pages
        counts = {"key_residuals": len(table.used_residuals()), "residual_pages": len(table.used_pages())}
        return in_pages + sum(counts[name] * bytes_of_a_page([x]) for name, x in self.residuals.items())

    def make_room(self, step: Step) -> StepTables:
        """Readies the step's pages for its tokens."""
        pool = step.pool
        if self._pages < pool.pages.reach or self._residual_rows < pool.residuals.reach or self._is_copy:
            self._grow(pool)
        tables = step.on(self.device)
        if tables.changes is not None:
            tables.changes.apply(self._tensors(), self.residuals)
        if tables.residual_pages is not None and step.residual_pages != self._residual_pages:
            self._residual_pages, (pages, rows) = None, tables.residual_pages
            self.residuals["residual_pages"].fill_(-1)[pages] = rows
            self._residual_pages = step.residual_pages
        return tables

    def read(self, table: Table, first: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Copies of the keys and the values [B, Hkv, L, D] from position ``first`` on."""
        pages, tokens = (
            table.block_tables(self.device),
            slice(first - table.start, table.length - table.start),
        )

        def part(name: str) -> torch.Tensor:
            rows: torch.Tensor = getattr(self.layout, name).read(self.arrays, name, pages).flatten(1, 2)
            return rows[:, tokens].to(self.shape.dtype).transpose(1, 2)

        if not self.is_latent:
            return part("key"), part("value")
        keys, values = part("key").split([self.shape.key_size, self.shape.value_size], -1)
        return keys, values

    def read_step(self, pages: Any, by_model: bool) -> tuple[torch.Tensor, torch.Tensor]:
        self.is_read_by_model |= by_model and not self.is_lossy
        return self.read(pages.table, pages.table.length - pages.length)

    def rows_of(self, table: Table, first: int) -> dict[str, torch.Tensor]:
        """Copies as the cache file has them, from position ``first`` on, or from the start of its page."""
        skipped, offset = divmod(first - table.start, self.layout.page_size)
        pages = table.block_tables(self.device)[:, skipped:]
        stored = table.length - first + offset
        tokens = slice(0 if self.layout.key.scales_key_pages else offset, stored)
        rows = {
            name: x[pages, 0] if self._is_per_page(name) else x[pages].flatten(1, 2)[:, tokens]
            for name, x in self._tensors().items()
        }
        if table.residuals is not None and table.unfinished:
            (numbers,) = upload([table.residuals], self.device)
            rows["key_residuals"] = self.residuals["key_residuals"][numbers, : table.unfinished]
        return rows

    def write_rows(self, step: Step, rows: dict[str, torch.Tensor]) -> None:
        """Takes what ``rows_of`` gave, for a step that has all the tokens."""
        tables, size = self.make_room(step), self.layout.page_size
        slots, rows = tables.slots.view(step.queries), dict(rows)
        for name, x in self._tensors().items():
            index = (
                (step.block_tables(self.device), 0)
                if self._is_per_page(name)
                else (slots // size, slots % size)
            )
            x[index] = _checked(name, rows.pop(name), (*index[0].shape, *x.shape[2:]), x.dtype)
        if step.residuals is not None:
            x, (numbers,) = self.residuals["key_residuals"], upload([step.residuals], self.device)
            shape = step.rows, step.unfinished, *x.shape[2:]
            given = rows.pop("key_residuals") if "key_residuals" in rows else x.new_zeros(shape)
            x[numbers, : step.unfinished] = _checked("key_residuals", given, shape, x.dtype)
        if rows:
            raise ValueError(f"the format has no {one_of(rows)}")

    def compacted(self, table: Table) -> "Store":
        """A copy with just this table's pages and residuals, numbered as in a copy of the table."""
        other = copy.copy(self)
        pages, rows = upload([table.used_pages(), table.used_residuals()], self.device)
        other.arrays = PicklableArrays(self.arrays | {name: x[pages] for name, x in self._tensors().items()})
        other.residuals = self._empty_residuals(len(pages), 0)
        if self.residuals:
            other.residuals["key_residuals"] = self.residuals["key_residuals"][rows]
        other._pages, other._residual_rows, other.direct, other._is_copy = len(pages), len(rows), None, True
        return other

    def _grow(self, pool: Pool) -> None:
        pages, rows = (
            self._room_for(pool.pages, self._pages),
            self._room_for(pool.residuals, self._residual_rows),
        )
        arrays, residuals = self.arrays, self._empty_residuals(pages, rows)
        if pages > self._pages or self._is_copy:
            arrays = arrays | self.layout.empty_pages(pages)
            for name, x in self._tensors().items():
                arrays[name][: self._pages] = x[: self._pages]
        if residuals:
            kept = slice(self._residual_rows)
            residuals["key_residuals"][kept] = self.residuals["key_residuals"][kept]
        is_direct = not (self.is_latent or is_gpu(self.device))
        direct = _core.hold_pages(*map((arrays | residuals).get, _core.HELD_ARRAYS)) if is_direct else None
        self.arrays, self.residuals, self.direct, self._residual_pages = arrays, residuals, direct, None
        self._pages, self._residual_rows, self._is_copy = pages, rows, False

    def _room_for(self, numbers: Numbers, present: int) -> int:
        if numbers.reach <= present:
            return present
        # On a GPU a spare page takes memory before it is written.
        return (
            min(numbers.count, numbers.reach + numbers.reach // 4) if is_gpu(self.device) else numbers.count
        )

    def _empty_residuals(self, pages: int, rows: int) -> dict[str, torch.Tensor]:
        layout = self.layout
        return (
            layout.empty_residuals(rows) | layout.no_residual_pages(pages) if layout.key.is_sub_byte else {}
        )

    def _is_per_page(self, name: str) -> bool:
        return name == "key_scale" and self.layout.key.scales_key_pages

    def _tensors(self) -> dict[str, torch.Tensor]:
        return {name: x for name, x in self.arrays.items() if x is not None}


def _checked(name: str, given: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """An assignment would broadcast it."""
    if (given.shape, given.dtype) != (shape, dtype):
        raise ValueError(
            f"{name} is {given.dtype} {list(given.shape)}, but needs to be {dtype} {list(shape)}"
        )
    return given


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
