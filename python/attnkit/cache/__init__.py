"""A pool of KV pages, shared by the layers of a model and by any number of sequences."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from attnkit._arrays import HAVE_TORCH, AnyArray, DType, is_list, library_of_dtype, with_values_in_keys
from attnkit._devices import Device, checked_device, is_gpu, upload
from attnkit._kv_formats import (
    KV_FORMATS,
    KvFormat,
    for_keys_and_values,
    format_name,
    is_int4_by_name,
    one_of,
)
from attnkit._ops.planning import plan
from attnkit._ops.plans import Plan
from attnkit._ops.serving import paged_attention, write_kv_cache
from attnkit._ops.step_plans import StepPlans
from attnkit._page_layout import PageChanges, PageLayout, bytes_of_a_page
from attnkit.cache import _block_tables
from attnkit.cache._block_tables import LargeTables, pages_from, ranges, small_tables
from attnkit.cache._growing_arrays import GrowingArrays, grow_together
from attnkit.cache._page_table import KvSequence, OutOfPagesError, PageTable, whole_number
from attnkit.cache._prefixes import token_ids
from attnkit.cache._residuals import Residuals

if TYPE_CHECKING or HAVE_TORCH:
    import torch

__all__ = ["OutOfPagesError", "PagedKVCache", "Step"]


@dataclass(frozen=True)
class Step:
    """Where a batch's new tokens go and what they attend to, as the operators take it."""

    slots: AnyArray
    context_lens: AnyArray
    query_lens: AnyArray
    _block_tables: AnyArray = field(repr=False)
    _large_tables: LargeTables | None = field(repr=False)  # if it is a view of those
    _table: PageTable = field(repr=False)
    _revisions: list[tuple[KvSequence, int]] = field(repr=False)
    _longest: int = field(repr=False)
    _plans: StepPlans = field(repr=False, default_factory=StepPlans)

    @property
    def block_tables(self) -> AnyArray:
        """[B, W], with -1 after a sequence's pages. Later steps may share it, so change only a copy."""
        if self._large_tables is not None:
            self._large_tables.pad()
        return self._block_tables


class PagedKVCache:
    """Keys and values in ``pages`` pages of ``page_size`` tokens, for each of ``layers`` layers.

    ``dtype`` is PyTorch's or NumPy's, and decides which kind of array the cache holds, or ``"int4"``, which
    gives tensors if PyTorch is installed. A pair is one for the keys and one for the values. A quantised
    cache chooses its own scales. With ``values_in_keys`` the values are the keys' first ``value_size``
    channels, as in MLA, and only keys are written. Tensors lie on ``device``, by default PyTorch's default
    one. One thread at a time may change a cache.
    """

    def __init__(
        self,
        pages: int,
        *,
        kv_heads: int,
        head_size: int,
        dtype: DType,
        layers: int = 1,
        page_size: int = 16,
        value_size: int | None = None,
        values_in_keys: bool = False,
        device: Any = None,
    ) -> None:
        key_format, value_format = map(_format_of, for_keys_and_values(dtype))
        if values_in_keys and key_format != value_format:
            raise ValueError(f"PagedKVCache: dtype is {dtype}, but values_in_keys needs one for both")
        self._device = _device_of(dtype, device)
        self._table = PageTable(whole_number("page_size", page_size, 1))
        heads = whole_number("kv_heads", kv_heads, 1, 65536)
        key_size = whole_number("head_size", head_size, 1, 1024)
        widest = key_size if values_in_keys else 1024
        value_size = whole_number("value_size", key_size if value_size is None else value_size, 1, widest)
        formats = key_format, None if values_in_keys else value_format
        self._layout = PageLayout(*formats, self._table.page_size, heads, key_size, value_size, self._device)
        self._layout.check("PagedKVCache")
        layers = whole_number("layers", layers, 1, 65536)
        self._layers = [GrowingArrays(self._layout.empty_pages) for _ in range(layers)]
        self._residuals = Residuals(self._table, self._layout, layers) if key_format.is_sub_byte else None
        self._large_tables: LargeTables | None = None
        self.grow(pages)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_large_tables": None}

    @property
    def pages(self) -> int:
        return len(self._table.owners)

    @property
    def free_pages(self) -> int:
        """The pages that no sequence owns. Some may hold a remembered prefix until they are needed."""
        return self._table.free_pages

    @property
    def page_bytes(self) -> int:
        """The bytes that one page takes in all the layers together, with its scales."""
        return len(self._layers) * bytes_of_a_page(self._layers[0].arrays.values())

    @property
    def nbytes(self) -> int:
        """The bytes of all its pages, and of the residuals that 4-bit keys have in unfinished ones."""
        others = [] if self._residuals is None else [*self._residuals.layers, self._residuals.of_pages]
        return sum(int(x.nbytes) for group in self._layers + others for x in group.arrays.values())

    def length(self, sequence: int) -> int:
        return self._table[sequence].length

    def allocate(self, tokens: Any = ()) -> int:
        """Starts a sequence and returns its number. Numbers are never used twice.

        It shares the pages of the longest prefix of ``tokens`` that :meth:`remember` was told and that has
        not been evicted. :meth:`length` says how many tokens those hold.
        """
        return self._table.add_sequence(token_ids(tokens))

    def remember(self, sequence: int, tokens: Any) -> None:
        """Lets :meth:`allocate` find the sequence's whole pages, which were written for these token ids.

        The pages outlive their sequences until others are needed. Those that were given back first go first.
        """
        self._table.remember(sequence, token_ids(tokens))
        self._end_steps(self._table[sequence])

    def forget_prefixes(self) -> None:
        """Undoes every :meth:`remember`, as is needed when the model's weights change."""
        self._table.forget_prefixes()

    def fork(self, sequence: int) -> int:
        """Starts a sequence that shares all of this one's pages. A page is copied only if it is written."""
        child = self._table.fork(sequence)
        self._end_steps(self._table[sequence])
        if self._residuals is not None:
            self._residuals.fork(self._table[sequence], self._table[child])
        return child

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first ``length`` tokens, as after a rejected draft."""
        self._table.truncate(sequence, length)
        self._end_steps(self._table[sequence])

    def discard(self, sequence: int, count: int) -> int:
        """Gives back the whole pages among the first ``count`` tokens, as behind a sliding window.

        Returns how many tokens went. Those that stay move forward by that many positions.
        """
        if gone := self._table.discard(sequence, count):
            self._end_steps(self._table[sequence])
        return gone

    def free(self, sequence: int) -> None:
        self.truncate(sequence, 0)
        self._table.remove_sequence(sequence)

    def grow(self, pages: int) -> None:
        """Adds pages. The layers may move to new arrays, one after another, which have room for more."""
        old = self.pages
        total = old + whole_number("pages", pages, 0, (2**31 - 1) // self._table.page_size - old)
        grow_together(self._layers + ([] if self._residuals is None else [self._residuals.of_pages]), total)
        self._table.add_pages(total - old)

    def append(self, sequences: Iterable[int], counts: Iterable[int] | int = 1) -> Step:
        """Makes room for ``counts`` new tokens in each sequence, in every layer; :meth:`write` fills it.

        Raises :class:`OutOfPagesError` if they do not all fit, and then changes nothing.
        """
        if not is_list(sequences):
            raise TypeError(f"PagedKVCache: sequences is {sequences!r}, but needs to be a list of them")
        ids = [whole_number("a sequence", sequence, 0, sys.maxsize) for sequence in sequences]
        entries = [self._table[sequence] for sequence in ids]
        each: Any = counts if is_list(counts) else [counts] * len(ids)
        lengths = [whole_number("a count", count, 0) for count in each]
        if len(set(ids)) != len(ids):
            raise ValueError("PagedKVCache: sequences has one twice, but needs each at most once")
        if len(lengths) != len(ids):
            raise ValueError(f"PagedKVCache: counts has {len(lengths)} entries, but needs {len(ids)}")
        if self._residuals is not None:
            self._residuals.reserve(entries, lengths)
        changes = self._table.extend(entries, lengths)
        if self._residuals is not None:
            changes = self._residuals.extend(entries, lengths, changes)
        self._apply(changes if self._layout.key.scales_key_pages else changes._replace(emptied=()))
        return self._step(entries, np.array(lengths, np.int64))

    def layer(self, index: int) -> dict[str, AnyArray]:
        """A layer's arrays, as the operators that write take them. :meth:`grow` replaces them.

        With 4-bit keys :meth:`append` may replace some too. With ``values_in_keys``, ``value_cache`` is None.
        """
        arrays = self._pages_of(index)
        return arrays if self._residuals is None else arrays | self._residuals.arguments(index)

    def write(self, layer: int, step: Step, key: AnyArray, value: AnyArray = None) -> None:
        """Stores the step's keys and values [T, Hkv, D], packed in the order of its sequences."""
        self._check_current(step)
        arrays = self.layer(layer)
        if (value is None) != (arrays["value_cache"] is None):
            raise ValueError("PagedKVCache: value needs to be None with values_in_keys, and given otherwise")
        write_kv_cache(key, value, slots=step.slots, **arrays)

    def attend(self, layer: int, step: Step, query: AnyArray, **options: Any) -> Any:
        """:func:`attnkit.paged_attention` of the step's queries [T, Hq, D], with any of its options.

        One of those is ``plan=``, which :meth:`plan` makes. On a GPU like layers share a plan without it.
        """
        arguments = self._attention_arguments(layer, step, options)
        if is_gpu(self._device) and len(self._layers) > 1:
            return step._plans.run(paged_attention, query, **arguments, **options)
        return paged_attention(query, **arguments, **options)

    def plan(self, step: Step, query: AnyArray, **options: Any) -> Plan:
        """:func:`attnkit.plan` for :meth:`attend`. It serves every layer with a like query and options."""
        return plan(paged_attention, query, **self._attention_arguments(0, step, options), **options)

    def _pages_of(self, layer: int) -> dict[str, AnyArray]:
        arrays = self._layers[whole_number("layer", layer, 0, len(self._layers) - 1)].arrays
        return arrays | {"value_cache": arrays.get("value_cache")}

    def _end_steps(self, entry: KvSequence) -> None:
        """Lets go of what only the sequence's steps needed, which are outdated now."""
        if self._residuals is not None:
            self._residuals.trim(entry)
        if self._large_tables is not None and entry in self._large_tables:
            self._large_tables = None

    def _apply(self, changes: PageChanges) -> None:
        if tables := changes.as_tables():
            changes = PageChanges(*upload(tables, self._device))
            for index, layer in enumerate(self._layers):
                changes.apply(
                    layer.arrays, {} if self._residuals is None else self._residuals.arguments(index)
                )

    def _attention_arguments(self, layer: int, step: Step, options: dict[str, Any]) -> dict[str, AnyArray]:
        self._check_current(step)
        arrays = self._pages_of(layer)
        if arrays["value_cache"] is None:
            arrays = with_values_in_keys(arrays, self._layout.value_size)
        arrays |= {
            "block_tables": step._block_tables,
            "context_lens": step.context_lens,
            "query_lens": step.query_lens,
        }
        if is_gpu(self._device) and "max_context_len" not in options:
            arrays["max_context_len"] = step._longest
        return arrays

    def _step(self, entries: list[KvSequence], counts: Any) -> Step:
        size, lengths = self._table.page_size, np.array([entry.length for entry in entries], np.int64)
        columns, offsets = np.divmod(lengths - counts, size)
        # Places count the slots of the pages that the step writes, one sequence's after another's.
        widths = -(-lengths // size) - columns
        places = ranges((widths.cumsum() - widths) * size + offsets, counts)
        slots = pages_from(entries, columns)[places // size] * np.int64(size) + places % size

        longest, large = int(lengths.max(initial=0)), None
        width = -(-longest // size)
        if len(entries) * width <= _block_tables.SMALL_TABLES:
            *small, tables = upload([slots, lengths, counts, small_tables(entries, width)], self._device)
        else:
            # The cache takes them back only once they are up to date, in case this is interrupted.
            large, self._large_tables = self._large_tables, None
            if large is None or not large.serves(entries, width):
                large = LargeTables(entries, width, self._device)
            *small, changed, pages = upload([slots, lengths, counts, *large.news(entries)], self._device)
            large.update(changed, pages)
            tables, self._large_tables = large.array[:, :width], large
        slots, lengths, counts = small
        return Step(
            slots, lengths, counts, tables, large, self._table, [(e, e.revision) for e in entries], longest
        )

    def _check_current(self, step: Step) -> None:
        if not isinstance(step, Step):
            raise TypeError(f"PagedKVCache: step has type {type(step).__name__}, but needs to be a Step")
        if step._table is not self._table:
            raise ValueError("PagedKVCache: step is another cache's, but needs to be this one's")
        if any(entry.revision != revision for entry, revision in step._revisions):
            raise ValueError(
                "PagedKVCache: step is outdated: one of its sequences was forked, shortened, "
                "remembered or freed"
            )


def _format_of(dtype: DType) -> KvFormat:
    try:
        name = format_name(dtype)
    except TypeError:
        if not isinstance(dtype, str):
            raise TypeError(
                f"PagedKVCache: dtype is {dtype!r}, but needs to be a dtype or a pair of them"
            ) from None
        name = repr(dtype)
    if name not in KV_FORMATS:
        raise ValueError(f"PagedKVCache: dtype is {name}, but needs {one_of(KV_FORMATS)}")
    return KV_FORMATS[name]


def _device_of(dtype: DType, device: Any) -> Device:
    libraries = {library_of_dtype(x) for x in for_keys_and_values(dtype) if not is_int4_by_name(x)}
    if len(libraries) > 1:
        raise ValueError(f"PagedKVCache: dtype is {dtype}, but needs to be all PyTorch's or all NumPy's")
    if HAVE_TORCH and np not in libraries:
        device = torch.get_default_device() if device is None else device
        return checked_device("PagedKVCache: device is", device)
    if device is not None:
        raise ValueError(f"PagedKVCache: device is {device}, but that needs a dtype of PyTorch's")
    return None
