"""A pool of KV pages, shared by the layers of a model and by any number of sequences."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnkit._arrays import (
    AnyArray,
    DType,
    is_list,
    library_of_dtype,
    name_of_dtype,
    with_values_in_keys,
)
from attnkit._devices import StepPlans, checked_device, is_gpu, lasting_empty, upload
from attnkit._kv_formats import KV_FORMATS, one_of
from attnkit._ops.planning import plan
from attnkit._ops.plans import Plan
from attnkit._ops.serving import paged_attention, write_kv_cache
from attnkit._page_table import KvSequence, OutOfPagesError, PageTable, whole_number

__all__ = ["OutOfPagesError", "PagedKVCache", "Step"]


@dataclass(frozen=True)
class Step:
    """Where a batch's new tokens go and what they attend to, as the operators take it."""

    slots: AnyArray
    block_tables: AnyArray
    context_lens: AnyArray
    query_lens: AnyArray
    _table: PageTable = field(repr=False)
    _revisions: list[tuple[KvSequence, int]] = field(repr=False)
    _longest: int = field(repr=False)
    _plans: StepPlans = field(repr=False, default_factory=StepPlans)


class PagedKVCache:
    """Keys and values in ``pages`` pages of ``page_size`` tokens, for each of ``layers`` layers.

    ``dtype`` is PyTorch's or NumPy's, and decides which kind of array the cache holds. An int8 cache keeps a
    scale for each token and head. With ``values_in_keys`` the values are the keys' first ``value_size``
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
        library, name = library_of_dtype(dtype), name_of_dtype(dtype)
        if name not in KV_FORMATS:
            raise ValueError(f"PagedKVCache: dtype is {name}, but needs {one_of(KV_FORMATS)}")
        if library is not np:
            device = library.get_default_device() if device is None else device
            device = checked_device("PagedKVCache: device is", device)
        elif device is not None:
            raise ValueError(f"PagedKVCache: device is {device}, but that needs a dtype of PyTorch's")
        self._device = device
        self._table = PageTable(whole_number("page_size", page_size, 1))
        heads = whole_number("kv_heads", kv_heads, 1, 65536)
        key_size = whole_number("head_size", head_size, 1, 1024)
        widest = key_size if values_in_keys else 1024
        self._value_size = whole_number(
            "value_size", key_size if value_size is None else value_size, 1, widest
        )
        sizes = {"key": key_size} if values_in_keys else {"key": key_size, "value": self._value_size}
        self._layers: list[dict[str, AnyArray]] = [
            {} for _ in range(whole_number("layers", layers, 1, 65536))
        ]
        for layer in self._layers:
            for part, size in sizes.items():
                layer |= KV_FORMATS[name].empty_arrays(library, part, (0, page_size, heads), size, device)
        self.grow(pages)

    @property
    def pages(self) -> int:
        return len(self._table.owners)

    @property
    def free_pages(self) -> int:
        return len(self._table.free)

    @property
    def page_bytes(self) -> int:
        """The bytes that one page takes in all the layers together, with its scales."""
        return sum(x.itemsize * int(np.prod(x.shape[1:])) for layer in self._layers for x in layer.values())

    def length(self, sequence: int) -> int:
        return self._table[sequence].length

    def allocate(self) -> int:
        """Starts an empty sequence and returns its number. Numbers are never used twice."""
        return self._table.add_sequence()

    def fork(self, sequence: int) -> int:
        """Starts a sequence that shares all of this one's pages. A page is copied only if it is written."""
        return self._table.add_sequence(self._table[sequence])

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first ``length`` tokens, as after a rejected draft."""
        self._table.truncate(sequence, length)

    def discard(self, sequence: int, count: int) -> int:
        """Gives back the whole pages among the first ``count`` tokens, as behind a sliding window.

        Returns how many tokens went. Those that stay move forward by that many positions.
        """
        return self._table.discard(sequence, count)

    def free(self, sequence: int) -> None:
        self._table.remove_sequence(sequence)

    def grow(self, pages: int) -> None:
        """Adds pages. The layers move to new arrays, one after another."""
        old = self.pages
        total = old + whole_number("pages", pages, 0, (2**31 - 1) // self._table.page_size - old)
        for layer in self._layers:
            # A layer moves whole, so that its arrays still agree if memory runs out.
            larger = {
                name: lasting_empty((total, *x.shape[1:]), x.dtype, self._device) for name, x in layer.items()
            }
            for name in layer:
                larger[name][:old] = layer[name][:old]
            layer.update(larger)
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
        if copies := self._table.extend(entries, lengths):
            sources, targets = upload(list(np.array(copies).T), self._device)
            for layer in self._layers:
                for x in layer.values():
                    x[targets] = x[sources]
        return self._step(entries, np.array(lengths, np.int64))

    def layer(self, index: int) -> dict[str, AnyArray]:
        """A layer's arrays, as the operators that write take them. :meth:`grow` replaces them.

        With ``values_in_keys``, ``value_cache`` is None.
        """
        arrays = self._layers[whole_number("layer", index, 0, len(self._layers) - 1)]
        return arrays | {"value_cache": arrays.get("value_cache")}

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

    def _attention_arguments(self, layer: int, step: Step, options: dict[str, Any]) -> dict[str, AnyArray]:
        self._check_current(step)
        arrays = self.layer(layer)
        if arrays["value_cache"] is None:
            arrays = with_values_in_keys(arrays, self._value_size)
        arrays |= {
            "block_tables": step.block_tables,
            "context_lens": step.context_lens,
            "query_lens": step.query_lens,
        }
        if is_gpu(self._device) and "max_context_len" not in options:
            arrays["max_context_len"] = step._longest
        return arrays

    def _step(self, entries: list[KvSequence], counts: Any) -> Step:
        tables = np.full((len(entries), max((len(e.pages) for e in entries), default=0)), -1, np.int32)
        for row, entry in zip(tables, entries, strict=True):
            row[: len(entry.pages)] = entry.pages
        lengths = np.array([entry.length for entry in entries], np.int64)
        owners = np.repeat(np.arange(len(entries)), counts)
        positions = np.arange(len(owners)) + (lengths - counts.cumsum())[owners]
        columns, offsets = np.divmod(positions, self._table.page_size)
        slots = tables[owners, columns] * self._table.page_size + offsets
        longest, revisions = int(lengths.max(initial=0)), [(e, e.revision) for e in entries]
        slots, tables, lengths, counts = upload([slots, tables, lengths, counts], self._device)
        return Step(slots, tables, lengths, counts, self._table, revisions, longest)

    def _check_current(self, step: Step) -> None:
        if not isinstance(step, Step):
            raise TypeError(f"PagedKVCache: step has type {type(step).__name__}, but needs to be a Step")
        if step._table is not self._table:
            raise ValueError("PagedKVCache: step is another cache's, but needs to be this one's")
        if any(entry.revision != revision for entry, revision in step._revisions):
            raise ValueError(
                "PagedKVCache: step is outdated: one of its sequences was forked, shortened or freed"
            )
