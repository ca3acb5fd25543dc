"""One attention layer of a PagedCache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from attnkit._core import MAX_HEAD_SIZE
from attnkit._ops.torch_library import without_gradient
from attnkit.hf._cache.lockstep import Lockstep
from attnkit.hf._cache.store import (
    KERNEL_DTYPES,
    KvDtype,
    RowShape,
    Store,
    check_kv_dtype,
    fits_pages,
    is_lossy,
    placeholders,
)
from attnkit.hf._cache.tables import Pool, Table
from attnkit.hf._cache.tensors import NOTHING, Tensors
from attnkit.hf._lazy import dispatcher_is_idle
from attnkit.hf._pages import NO_GRADIENT, LongPrompt, Pages, rows_as_pages

# Below this size, copying a layer's keys and values in each step takes the CPU less time than keeping pages.
SMALL_KEY_BYTES = 384 << 10
# With this key in its memo, a deep copy shares the tokens.
SHARE_PAGES = -1
_NEEDS_GRADIENT = (torch.zeros((), requires_grad=True),)


@dataclass
class Shared:
    """What the layers of one cache have in common."""

    kv_dtype: KvDtype
    may_be_latent: bool
    lockstep: Lockstep = field(default_factory=Lockstep)


class PagedLayer(DynamicLayer):
    """Keeps its tokens in pages where that pays, and otherwise in tensors.

    Tensors serve a short context, compiled code, a model whose own code reads the keys, and anyone who edits
    ``keys`` or ``values``. Each change is one assignment to ``_tokens``, so none is ever half done.
    """

    supports_early_init = False

    def __init__(
        self, *, index: int, shared: Shared, empty: dict[str, Table], sliding_window: int | None = None
    ) -> None:
        """Layers with the same window share ``empty``, which has a first table for each format of keys."""
        self.index, self._shared, self._empty, self._window = index, shared, empty, sliding_window
        self.is_sliding = sliding_window is not None
        if sliding_window is not None:
            self.sliding_window, self._sliding_window_tensor = sliding_window, torch.tensor(sliding_window)
        self.record_past = False  # whether draft tokens may be cropped; if so, only a crop discards pages
        PagedLayer.reset(self)

    # What transformers' layers have.

    @property
    def keys(self) -> Any:
        return self._show().keys

    @keys.setter
    def keys(self, keys: Any) -> None:
        tensors = self._as_tensors()._replace(keys=keys)
        count = 0 if keys is None or keys.numel() == 0 else keys.shape[-2]
        self._edit(
            tensors._replace(length=max(tensors.length, count) if self.is_sliding and count else count)
        )

    @property
    def values(self) -> Any:
        return self._show().values

    @values.setter
    def values(self, values: Any) -> None:
        self._edit(self._as_tensors()._replace(values=values))

    @property
    def cumulative_length(self) -> int:
        return self._tokens.length

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self._edit(self._as_tensors()._replace(length=length))

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device, self.is_initialized = value_states.dtype, value_states.device, True

    def get_seq_length(self) -> int:
        return self._tokens.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.mask_sizes_after(self._tokens.length, query_length)

    def get_max_length(self) -> int:
        return self._window or -1

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if is_lossy(self._shared.kv_dtype, value_states.dtype):
                return self._update_outside_graph(key_states, value_states)
        elif self._stays_small(key_states):
            self._shared.lockstep.check(self.index, self._tokens.length, key_states.shape[-2])
        elif (pages := self.begin_step(key_states, value_states)) is not None:
            pages.write(key_states, value_states)
            self.end_step(pages)
            store = self._store
            return pages.as_tensors(
                placeholders(store.shape, key_states.shape[0], pages.length, store.device)
            )
        return self._concatenate(key_states, value_states)

    def reset(self) -> None:
        self._tokens: Table | Tensors = NOTHING
        self._store: Any = None  # a Store, at least while the tokens are a Table
        self._is_read_by_model = False
        self._shown: Tensors | None = None  # a copy of the pages that someone has asked for
        self._earlier: tuple[torch.Tensor, ...] = ()
        self.is_initialized = False

    def crop(self, tokens_to_remove: int) -> None:
        check_crop(tokens_to_remove, [self], [tokens_to_remove])
        tokens = self._before_change()
        length = tokens.length + int(tokens_to_remove)
        self._tokens = tokens.between(self._first_needed(length), length) if length > 0 else NOTHING

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if (tokens := self._before_change()).length:
            self._tokens = tokens.select(beam_idx.tolist())

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._tokens.length:
            self.reorder_cache(chosen_rows(self.rows, indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._tokens.length:
            self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))

    # What the cache asks.

    @property
    def rows(self) -> int:
        return self._tokens.rows if self._tokens.length else -1

    @property
    def keeps_step(self) -> bool:
        """Whether it gets the first layer's tokens, once in every step."""
        return self.index not in self._shared.lockstep.exempt

    def leave_lockstep(self) -> None:
        self._shared.lockstep.exempt.add(self.index)

    @property
    def kv_bytes(self) -> int:
        tokens = self._tokens
        if isinstance(tokens, Table):
            return int(self._store.bytes_of(tokens))
        return sum(int(x.nbytes) for x in (tokens.keys, tokens.values) if x is not None)

    def can_crop(self, tokens_to_remove: int) -> bool:
        length = self._tokens.length + tokens_to_remove
        return length <= 0 or self._first_needed(length) >= self._tokens.start

    def mask_sizes_after(self, length: int, query_length: int) -> tuple[int, int]:
        first = self._first_needed(length)
        return length - first + query_length, first

    def contents(self) -> tuple[dict[str, torch.Tensor], RowShape | None]:
        """For a file: "keys" and "values", or else a quantised layer's arrays and what they stand for."""
        tokens = self._current()
        if isinstance(tokens, Table) and self._store.is_lossy:
            return self._store.rows_of(tokens, self._first_kept(tokens)), self._store.shape
        keys, values, length = self._as_tensors()
        return {"keys": keys, "values": values} if length else {}, None

    def restore(self, tensors: dict[str, torch.Tensor], shape: RowShape | None, length: int) -> None:
        """Takes what ``contents`` gave, into an empty layer."""
        if shape is not None and self._shared.kv_dtype == torch.int8 and tensors["key_scale"].ndim == 4:
            tensors, shape = _floats_of_token_scales(tensors, shape), None
        counts = {tensors["key_cache"].shape[1]} if shape else {x.shape[-2] for x in tensors.values()}
        if len(counts) != 1 or max(counts) > length or (max(counts) < length and not self.is_sliding):
            raise ValueError(
                f"layer {self.index} has a length of {length}, and tensors of {sorted(counts)} tokens"
            )
        if shape is None:
            keys, values, _ = self._tokens = Tensors(tensors["keys"], tensors["values"], length)
            self._move_to_pages(keys, values)
            return
        (batch, count), device = tensors["key_cache"].shape[:2], tensors["key_cache"].device
        self._store = Store(shape, self._shared.kv_dtype, "value_cache" not in tensors, device)
        step = self._tokens = self._empty_table().append(self._store, batch, count, 0, length - count)
        self._store.write_rows(step, tensors)
        self.lazy_initialization(*[torch.empty(0, dtype=shape.dtype, device=device)] * 2)

    # A step in pages, which a shortcut may also take.

    def takes_pages(self, head_size: int, states: torch.Tensor) -> bool:
        """Whether ``begin_step`` is sure to give pages for the keys and values of these states [B, L, C]."""
        tokens = self._before_change()
        if states.numel() == 0 or self._is_read_by_model or self._shared.may_be_latent:
            return False
        if isinstance(tokens, Table):
            return not self._store.is_read_by_model
        return (
            not tokens.length
            and head_size <= MAX_HEAD_SIZE
            and states.dtype in KERNEL_DTYPES
            and (states.is_cpu or states.is_cuda)
        )

    def begin_step(self, keys: torch.Tensor, values: torch.Tensor) -> Pages | None:
        """Makes room for these keys and values, or gives None if they have to go into tensors.

        The caller writes to the pages, and then calls ``end_step``.
        """
        table = self._tokens if self._shown is None else self._before_change()
        self._shared.lockstep.check(self.index, table.length, keys.shape[-2])
        if isinstance(table, Tensors):
            if not self._move_to_pages(keys, values):
                return None
            table = self._tokens if isinstance(self._tokens, Table) else self._empty_table()
        store, (batch, heads, count, size), dtype, past = self._store, keys.shape, values.dtype, table.length
        if (heads, size, values.shape[3], dtype) != store.shape or (past and batch != table.rows):
            self._check_fits(RowShape(heads, size, values.shape[3], dtype), batch)
        if values.device != store.device:
            raise ValueError(
                f"PagedCache: layer {self.index} gets keys on {values.device}, but needs them on its "
                f"{store.device}. PagedCache.load takes a device"
            )
        if count == 0 or store.is_read_by_model:
            return None
        first = kept = 0
        if self._window is not None:
            first = kept = self._first_needed(past)
            if self.record_past:
                kept = 0
            elif not past and not store.is_latent:
                kept = min(self._first_needed(count), count - 1)
        step = table.append(store, batch, count, kept, past)
        slots, arguments, _, _, plans = store.make_room(step)
        if step.start > first:
            tables = rows_as_pages(batch, count, store.device)
            return LongPrompt(
                store.arrays, tables, slots, dtype, count, table=step, residuals=store.residuals
            )
        direct = store.direct if count == 1 and dispatcher_is_idle() else None
        sizes = step.length - first, first - step.start
        return Pages(
            store.arrays,
            arguments,
            slots,
            dtype,
            *sizes,
            step,
            store.read_step,
            self._earlier,
            direct,
            plans,
            store.residuals,
        )

    def end_step(self, pages: Pages) -> None:
        if pages.direct is None and any(x.requires_grad for x in pages.written):
            self._earlier = _NEEDS_GRADIENT
        self._tokens = pages.table

    def _check_fits(self, shape: RowShape, batch: int) -> None:
        if self._tokens.length and batch != self.rows:
            raise ValueError(f"PagedCache: the batch has {batch} rows, but needs the cache's {self.rows}")
        stored = self._store.shape
        if shape[:3] != stored[:3] or self._store.holds_floats:
            raise ValueError(f"PagedCache: layer {self.index} gets a {shape}, but needs its {stored}")
        self._store.shape = shape  # codes serve any dtype

    def _empty_table(self) -> Table:
        key_format = self._store.layout.key
        return self._empty.setdefault(key_format.name, Table(Pool(key_format)))

    def _first_needed(self, length: int) -> int:
        """The first position that the token after ``length`` others sees."""
        return max(length - self._window + 1, 0) if self._window else 0

    def _first_kept(self, table: Table) -> int:
        return table.start if self.record_past else self._first_needed(table.length)

    # Between pages and tensors.

    def _stays_small(self, keys: torch.Tensor) -> bool:
        tokens, shared = self._tokens, self._shared
        if isinstance(tokens, Table) or shared.kv_dtype is not None or shared.may_be_latent:
            return False
        size = keys.nbytes + (tokens.keys.nbytes if tokens.length else 0)
        return size < SMALL_KEY_BYTES and keys.is_cpu and not keys.requires_grad

    def _move_to_pages(self, keys: torch.Tensor, values: torch.Tensor) -> bool:
        """Returns whether pages suit such keys and values. If so, the layer's tensors are now in them."""
        old, kv_dtype = self._as_tensors(), self._shared.kv_dtype
        if kv_dtype is not None:
            check_kv_dtype(kv_dtype, values.dtype)
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        if self._is_read_by_model or not fits_pages(keys, values, self._shared.may_be_latent):
            if is_lossy(kv_dtype, values.dtype):
                raise ValueError(
                    f"PagedCache: kv_dtype is {kv_dtype}, but that needs [B, H, L, D] on the CPU or an "
                    f"NVIDIA GPU, with D up to {MAX_HEAD_SIZE}. Layer {self.index} gets {list(keys.shape)} "
                    f"on {keys.device}"
                )
            return False
        if old.length:
            is_pruned = old.start > self._first_needed(old.length) or old.start == old.length
            if is_pruned or old.keys.requires_grad or old.values.requires_grad:
                return False
            keys, values = old.keys, old.values
        batch, heads, count, size = keys.shape
        store = Store(
            RowShape(heads, size, values.shape[3], values.dtype),
            kv_dtype,
            self._shared.may_be_latent and heads == 1,
            values.device,
        )
        self._store = store
        if old.length:
            step = self._empty_table().append(store, batch, count, 0, old.start)
            tables = store.make_room(step)
            pages = Pages(
                store.arrays, tables.arguments, tables.slots, values.dtype, residuals=store.residuals
            )
            pages.write(keys, values)
            self._tokens = step
        return True

    def _as_tensors(self) -> Tensors:
        """The tokens that later ones can see, or while it records its past, all that it has."""
        tokens = self._tokens
        if isinstance(tokens, Tensors):
            return tokens
        if self._shown is not None:
            return self._shown
        copies = self._store.read(tokens, self._first_kept(tokens))
        keys, values = without_gradient(NO_GRADIENT, copies, self._earlier) if self._earlier else copies
        return Tensors(keys, values, tokens.length)

    def _concatenate(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        tokens, count = self._as_tensors().extended(keys, values), keys.shape[-2]
        keys, values, length = tokens
        if self._window is not None:
            kept = 0 if self.record_past else max(keys.shape[-2] - self._window + 1, 0)
            tokens = Tensors(keys[..., kept:, :], values[..., kept:, :], length)
            keys, values = (x[..., -(self._window - 1 + count) :, :] for x in (keys, values))
        self._tokens = tokens
        if self._store is not None:
            self._is_read_by_model, self._store, self._shown = self._store.is_read_by_model, None, None
        return keys, values

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_outside_graph(self, keys: torch.Tensor, values: torch.Tensor) -> Any:
        """Compiled code takes plain tensors, and a quantised cache has to stay in its pages."""
        if (pages := self.begin_step(keys, values)) is None:
            return self._concatenate(keys, values)
        pages.write(keys, values)
        self.end_step(pages)
        return pages.copies()

    def _show(self) -> Tensors:
        tensors = self._as_tensors()
        if isinstance(self._tokens, Table) and not torch.compiler.is_compiling():
            self._shown = tensors
        return tensors

    def _current(self) -> Table | Tensors:
        """The tokens, with any change that was made in place to ``keys`` or ``values``."""
        shown, tokens = self._shown, self._tokens
        if shown is not None and isinstance(tokens, Table):
            stored = self._store.read(tokens, shown.start)
            if not (torch.equal(shown.keys, stored[0]) and torch.equal(shown.values, stored[1])):
                self._tokens, self._shown = shown, None
        return self._tokens

    def _before_change(self) -> Table | Tensors:
        """After this, as in a DynamicCache, tensors that were asked for earlier are no longer the cache's."""
        tokens, self._shown = self._current(), None
        return tokens

    def _edit(self, tensors: Tensors) -> None:
        if tensors.length != self._tokens.length:
            self.leave_lockstep()
        self._tokens, self._shown = tensors, None
        self.is_initialized = self.is_initialized or tensors.length > 0

    # Copies.

    def without_spare_room(self, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes for a copy. A kind of layer with tensors of its own trims them here."""
        return state

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds only the pages that are in use."""
        tokens = self._current()
        store = self._store.compacted(tokens) if isinstance(tokens, Table) else None
        return self.without_spare_room(vars(self)) | {"_store": store, "_shown": None}

    def __copy__(self) -> "PagedLayer":
        other = object.__new__(type(self))
        if isinstance(tokens := self._current(), Table):
            tokens.share()
        vars(other).update(vars(self), _shown=None)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        other = memo[id(self)] = object.__new__(type(self))
        if SHARE_PAGES in memo and isinstance(tokens := self._current(), Table):
            tokens.share()
            state, kept = (
                self.without_spare_room(vars(self) | {"_shown": None}),
                ["_store", "_earlier", "_tokens", "_empty"],
            )
        else:
            state, kept = self.__getstate__(), ["_store", "_earlier"]
        vars(other).update({name: x if name in kept else copy.deepcopy(x, memo) for name, x in state.items()})
        return other


def _floats_of_token_scales(stored: dict[str, torch.Tensor], shape: RowShape) -> dict[str, torch.Tensor]:
    """A file may have int8 keys with a scale for each token. They are quantised anew."""
    parts = [
        (stored[f"{part}_cache"] * stored[f"{part}_scale"]).to(shape.dtype).transpose(1, 2)
        for part in ("key", "value")
        if f"{part}_cache" in stored
    ]
    keys, values = parts if len(parts) == 2 else parts[0].split([shape.key_size, shape.value_size], -1)
    return {"keys": keys, "values": values}


def chosen_rows(rows: int, indices: Any) -> torch.Tensor:
    """The numbers of the rows that any index of PyTorch's selects."""
    return torch.arange(rows, device=getattr(indices, "device", "cpu"))[indices]


def check_crop(tokens_to_remove: int, layers: Sequence[PagedLayer], each: Sequence[int]) -> None:
    if tokens_to_remove > 0:
        raise ValueError(f"PagedCache: crop got {tokens_to_remove}, but needs minus the tokens to remove")
    for layer, count in zip(layers, each, strict=True):
        if not layer.can_crop(count):
            raise ValueError(
                f"PagedCache: cropping to {layer.get_seq_length() + count} tokens needs some that have left "
                "the window: call activate_past_recording() before adding what may be cropped"
            )
