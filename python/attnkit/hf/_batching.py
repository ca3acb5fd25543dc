"""Continuous batching: attention over transformers' own paged cache, in place."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers.generation.continuous_batching.cache import PagedAttentionCache

import attnkit
from attnkit._ops.step_plans import StepPlans
from attnkit.hf._lazy import placeholder
from attnkit.hf._pages import Pages
from attnkit.hf._paths import IMPLEMENTATION
from attnkit.hf._visibility import Visibility


def init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' manager accepts only attention that it knows, so it is made for a copy that names one."""
    enabled = model.config._attn_implementation == IMPLEMENTATION
    kept = getattr(model, "_cached_continuous_batching_manager", None)
    if kept is not None and getattr(kept, "_made_for_attnkit", False) != enabled:
        model.destroy_cached_continuous_batching_manager()  # it makes masks only for stock attention
    stand_in = model
    if enabled:
        if hasattr(model.config, "index_topk"):
            raise ValueError("hf: continuous batching has no cache for the keys of this model's indexer")
        stand_in = copy.copy(model)
        stand_in.config = copy.deepcopy(model.config)
        stand_in.config._attn_implementation = "paged|eager"
    manager = type(model).init_continuous_batching(stand_in, *args, **kwargs)
    if enabled and any(manager.continuous_batching_config.cuda_graph_booleans):
        raise ValueError("hf: continuous batching on attnkit has no CUDA graphs: set use_cuda_graph=False")
    manager.model, manager._made_for_attnkit = model.eval(), enabled
    return manager


def with_cache_read_in_place(inputs: dict[str, Any]) -> dict[str, Any]:
    """Replaces the cache among a forward pass's arguments, as its ``update`` would copy every sequence."""
    if type(inputs.get("cache")) is not PagedAttentionCache:
        return inputs
    return inputs | {"cache": _Batch(inputs), "attention_mask": None, "is_causal": True}


class _Batch(PagedAttentionCache):
    """Stands for the cache during one forward pass, whose sequences are packed into one row."""

    packs_rows = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __init__(self, inputs: dict[str, Any]) -> None:
        self._inputs = inputs
        self._layers: dict[int, tuple[_Blocks, int]] = {}
        for allocator in inputs["cache"].cache_allocators.values():
            blocks = _Blocks(allocator, inputs)
            self._layers |= {layer: (blocks, index) for index, layer in enumerate(allocator.layer_indices)}

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_inputs"]["cache"], name)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, kwargs: Any
    ) -> Any:
        blocks, index = self._layers[layer_idx]
        pages = blocks.pages(index)
        pages.write(key_states, value_states)
        if torch.compiler.is_compiling():
            return pages, pages
        # If the model's code reads the keys, it gets the copy that transformers makes, with these lengths.
        kwargs["cu_seq_lens_k"] = blocks.key_starts
        pages.read = lambda *_: self._inputs["cache"].update(
            key_states, value_states, layer_idx, dict(self._inputs)
        )
        keys, values = (
            placeholder((1, x.shape[1], blocks.keys, x.shape[3]), pages.dtype, x.device)
            for x in (key_states, value_states)
        )
        return pages.as_tensors((keys, values))


def _ranges(starts: torch.Tensor, lens: torch.Tensor, longest: int, stride: int = 1) -> torch.Tensor:
    """Each ``range(start, start + length, stride)`` as a row of [B, W], padded with its start."""
    steps = torch.arange(0, max(longest, 1), stride, device=starts.device)
    return starts[:, None] + steps * (steps < lens[:, None])


def _at(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """An empty sequence may start past the end. What is found for it is never used."""
    return values[places.clamp(max=len(values) - 1)]


class _Blocks:
    """One allocator's blocks, and where this step's sequences lie in them.

    A block has a page of keys and a page of values for each layer, or in MLA one page of latent rows. The
    scheduler names each token by its row in the first layer's keys. Layers with a window keep it as a ring.
    A decode step reads no value from a GPU.
    """

    def __init__(self, allocator: Any, inputs: dict[str, Any]) -> None:
        page, stride = allocator.tokens_per_page, allocator.block_physical_stride
        self._latent = allocator.rows_per_token == 1
        row = (1, allocator.row_numel) if self._latent else allocator.cache_tensor.shape[2:]
        self._arrays = allocator.cache_tensor.view(-1, stride // page, page, *row).unbind(1)
        self._window = getattr(allocator, "sliding_window", None)

        writes = inputs["write_index"][allocator.index]
        self._slots = (writes // stride * page + writes % stride).masked_fill(
            writes == allocator.write_trash_index, -1
        )
        self.key_starts = inputs["cu_seq_lens_k"][allocator.layer_type].long()
        query_starts, key_starts = inputs["cu_seq_lens_q"].long(), self.key_starts
        positions = inputs["position_ids"][0].long()
        tokens, longest = len(positions), inputs["max_length_k"][allocator.layer_type]
        # One more sequence, which has no keys, takes any tokens that pad a compiled batch.
        query_lens = query_starts.diff(append=query_starts.new_full((1,), tokens))
        key_lens = key_starts.diff(append=key_starts[-1:])
        past_lens, old_lens = _at(positions, query_starts), (key_lens - query_lens).clamp(min=0)

        # The cache row of each visible token. transformers lists no reads if no sequence has earlier tokens.
        reads = inputs["read_index"][allocator.index]
        rows = reads if len(reads) else writes
        self.keys = len(rows)
        self._plans = None if rows.is_cpu else StepPlans()
        self._new_tables: dict[str, torch.Tensor] | None = None
        self._tables = {"context_lens": key_lens, "query_lens": query_lens}
        if not rows.is_cpu:
            self._tables["max_context_len"] = longest
        if self._window is None:
            self._tables["block_tables"] = _at(rows, _ranges(key_starts, key_lens, longest, page)) // stride
            return
        rows = rows.masked_scatter(rows == allocator.sentinel_index, writes)
        if (
            inputs["max_length_q"] == 1
            or ((query_lens == 1) | (key_lens == 0) | (past_lens + query_lens <= self._window)).all()
        ):
            # This step overwrites no key that it needs. A ring that has wrapped round has just one query,
            # which sees all of it, so the order of its keys does not matter.
            in_ring = _ranges(torch.zeros_like(key_lens), key_lens, longest, page)
            places = key_starts[:, None] + (in_ring - (past_lens - old_lens)[:, None]) % self._window
            self._tables["block_tables"] = _at(rows, places) // stride
            return
        # Cached tokens are read in order, as pages of one token. New ones come from the model's tensors.
        shifts = (old_lens - query_starts).repeat_interleave(query_lens, output_size=tokens)
        self._tables |= {
            "block_tables": _at(rows, _ranges(key_starts, old_lens, min(longest, self._window))),
            "context_lens": old_lens,
            "query_positions": torch.arange(tokens, device=rows.device) + shifts,
        }
        self._new_tables = {
            "block_tables": _ranges(query_starts, query_lens, inputs["max_length_q"]),
            "context_lens": key_lens - old_lens,
            "query_lens": query_lens,
        }

    def pages(self, layer: int) -> Pages:
        if self._latent:
            arrays: dict[str, Any] = {"key_cache": self._arrays[layer], "value_cache": None}
        else:
            arrays = {"key_cache": self._arrays[2 * layer], "value_cache": self._arrays[2 * layer + 1]}
        common: dict[str, Any] = {
            "dtype": self._arrays[0].dtype,
            "window": self._window,
            "plans": self._plans,
        }
        if self._new_tables is None:
            return _PackedPages(arrays, self._tables, self._slots, **common)
        nowhere = torch.full_like(self._slots, -1)
        return _WrappingRing(
            arrays, self._tables, nowhere, new_tables=self._new_tables, late_slots=self._slots, **common
        )


@dataclass(kw_only=True)
class _PackedPages(Pages):
    window: int | None

    def attend(self, query: torch.Tensor, visibility: Visibility, *options: Any, **more: Any) -> torch.Tensor:
        return super().attend(query, visibility._replace(window=self.window), *options, **more)


@dataclass(kw_only=True)
class _WrappingRing(_PackedPages):
    """A step whose tokens would overwrite some that it sees, and so are written after it has attended."""

    new_tables: dict[str, Any]
    late_slots: torch.Tensor

    def _run(self, query: torch.Tensor, **options: Any) -> torch.Tensor:
        keys, values = self.written
        options["return_lse"] = True
        new = attnkit.paged_attention(query, keys[:, None], values[:, None], **self.new_tables, **options)
        options["sinks"] = None  # the call above has counted them
        rings: dict[str, Any] = {name: _single_rows(pages) for name, pages in self.arrays.items()}
        old = attnkit.paged_attention(query, **rings, **self.tables, **options)
        attnkit.write_kv_cache(keys, values, slots=self.late_slots, **self.arrays)
        merged: torch.Tensor = attnkit.merge_attention(*old, *new)[0]
        return merged


def _single_rows(pages: torch.Tensor) -> torch.Tensor:
    """The same memory as pages of one token, numbered as the scheduler numbers its rows."""
    blocks, page, *row = pages.shape
    rows = (blocks - 1) * pages.stride(0) // pages.stride(1) + page
    return pages.as_strided((rows, 1, *row), (pages.stride(1), *pages.stride()[1:]))
