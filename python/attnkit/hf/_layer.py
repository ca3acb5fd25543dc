"""One attention layer of a PagedCache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicLayer

from attnkit._kv_formats import KV_FORMATS, one_of
from attnkit.hf._lazy import dispatcher_is_idle
from attnkit.hf._pages import LongPrompt, Pages, rows_as_pages
from attnkit.hf._store import RowShape, Store, placeholders
from attnkit.hf._tables import Table

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 1024
# The values of ``kv_dtype`` that do not depend on the model.
QUANTIZED = [getattr(torch, name, name) for name, kv_format in KV_FORMATS.items() if kv_format.quantized]
# Below this size, copying a layer's keys and values in each step takes less time than keeping pages.
SMALL_KEY_BYTES = 384 << 10
# With this key in its memo, a deep copy shares the pages.
SHARE_PAGES = -1
_NEEDS_GRADIENT = (torch.zeros((), requires_grad=True),)


def check_kv_dtype(kv_dtype: torch.dtype | None, model_dtype: torch.dtype) -> None:
    if model_dtype not in KERNEL_DTYPES:
        raise ValueError(f"hf: model has dtype {model_dtype}, but needs float32, float16 or bfloat16")
    if kv_dtype not in (None, model_dtype, *QUANTIZED):
        choices = one_of([*map(repr, QUANTIZED), f"the model's {model_dtype}"])
        raise ValueError(f"hf: kv_dtype is {kv_dtype!r}, but needs {choices}")


def cut_short(whole: int) -> ValueError:
    return ValueError(
        f"PagedCache: a forward pass was cut short, so only {whole} tokens are whole: "
        "crop the cache to those, or reset it"
    )


@dataclass
class Shared:
    """What the layers of one cache have in common."""

    kv_dtype: Any
    may_be_latent: bool
    # The *leader* is the first layer of a step. One that then has another length has missed a step.
    leader: int | None = None
    steps: int = 0
    past: int | None = None  # the leader's length before its latest tokens
    tokens: int = 0  # how many those were
    is_reordering: bool = False


class Tensors(NamedTuple):
    """Tokens as a DynamicCache holds them: the last of ``length``, as [B, Hkv, L, D]."""

    keys: Any
    values: Any
    length: int


_NOTHING = Tensors(None, None, 0)


class PagedLayer(DynamicLayer):
    """Keeps its tokens in pages where it can, and otherwise in tensors.

    Tensors serve a short context, compiled code, a model whose own code reads the keys in every step, and anyone who edits
    ``keys`` or ``values``. Each change is one assignment to ``_tokens``, so none is ever half done.
    """

    supports_early_init = False

    def __init__(
        self, *, index: int, shared: Shared, empty: Table, sliding_window: int | None = None
    ) -> None:
        self._index, self._shared, self._empty, self._window = index, shared, empty, sliding_window
        self.is_sliding = sliding_window is not None
        if sliding_window is not None:
            self.sliding_window, self._sliding_window_tensor = sliding_window, torch.tensor(sliding_window)
        self.record_past = False  # whether draft tokens may be cropped; if so, only a crop discards pages
        self._store: Store | None = None
        self._clear()

    def _clear(self) -> None:
        self._tokens: Table | Tensors = _NOTHING
        self._shown: tuple[Tensors, Any] | None = (
            None  # a copy of the pages that was asked for, and its versions
        )
        self._earlier: tuple[torch.Tensor, ...] = ()
        self._step = -1
        self.keeps_step = True  # whether it gets the leader's tokens once in every step
        self.is_initialized = False

    # What transformers' layers have.

    @property
    def keys(self) -> Any:  # type: ignore[override]
        return self._show().keys

    @keys.setter
    def keys(self, keys: Any) -> None:
        tensors = self.as_tensors()._replace(keys=keys)
        if not self.is_sliding:
            tensors = tensors._replace(length=0 if keys is None or keys.numel() == 0 else keys.shape[-2])
        self._edit(tensors)

    @property
    def values(self) -> Any:  # type: ignore[override]
        return self._show().values

    @values.setter
    def values(self, values: Any) -> None:
        self._edit(self.as_tensors()._replace(values=values))

    @property
    def cumulative_length(self) -> int:
        return self._tokens.length

    @cumulative_length.setter
    def cumulative_length(self, length: int) -> None:
        self._edit(self.as_tensors()._replace(length=length))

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
            if self._shared.kv_dtype in QUANTIZED:
                return self._update_outside_graph(key_states, value_states)
        elif self._stays_small(key_states):
            self._check_step(key_states.shape[-2])
        elif (pages := self.begin_step(key_states, value_states)) is not None:
            pages.write(key_states, value_states)
            self.end_step(pages)
            assert self._store is not None
            return pages.as_tensors(placeholders(self._store.shape, key_states.shape[0], pages.length))
        return self._concatenate(key_states, value_states)

    def reset(self) -> None:
        self._clear()
        self._store = None

    def can_crop(self, tokens_to_remove: int) -> bool:
        tokens = self._tokens
        length = max(tokens.length + tokens_to_remove, 0)
        if length == 0 or not self.is_sliding:
            return True
        start = tokens.start if isinstance(tokens, Table) else tokens.length - tokens.keys.shape[-2]
        return bool(self._first_needed(length) >= start)

    def crop(self, tokens_to_remove: int) -> None:
        check_crop(tokens_to_remove, [self], [tokens_to_remove])
        tokens = self._current()
        length = max(tokens.length + int(tokens_to_remove), 0)
        first = self._first_needed(length)
        if length == 0:
            self._tokens = _NOTHING
        elif isinstance(tokens, Table):
            self._tokens = tokens.between(first, length)
        else:
            start = tokens.length - tokens.keys.shape[-2]
            kept = slice(max(first - start, 0), length - start)
            self._tokens = Tensors(tokens.keys[..., kept, :], tokens.values[..., kept, :], length)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        tokens = self._current()
        if isinstance(tokens, Table):
            self._tokens = tokens.select(beam_idx.tolist())
        elif tokens.length:
            rows = beam_idx.to(tokens.keys.device)
            self._tokens = Tensors(tokens.keys[rows], tokens.values[rows], tokens.length)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._tokens.length:
            self.reorder_cache(torch.arange(self.rows)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._tokens.length:
            self.reorder_cache(torch.arange(self.rows).repeat_interleave(repeats))

    # What the cache and the shortcuts use.

    @property
    def rows(self) -> int:
        tokens = self._tokens
        return len(tokens.pages if isinstance(tokens, Table) else tokens.keys) if tokens.length else -1

    @property
    def kv_bytes(self) -> int:
        tokens = self._tokens
        if isinstance(tokens, Table):
            assert self._store is not None
            return len(tokens.used_pages()) * self._store.page_bytes
        return sum(int(x.nbytes) for x in (tokens.keys, tokens.values) if x is not None)

    def mask_sizes_after(self, length: int, query_length: int) -> tuple[int, int]:
        first = self._first_needed(length)
        return length - first + query_length, first

    def contents(self) -> tuple[dict[str, torch.Tensor], RowShape | None]:
        """For a file: "keys" and "values", or else a quantised layer's arrays [B, L, Hkv, D] and what they hold."""
        tokens, store = self._current(), self._store
        if isinstance(tokens, Table) and store is not None and store.format.quantized:
            return store.rows_of(tokens, self._first_kept(tokens)), store.shape
        keys, values, _ = self.as_tensors()
        return ({} if keys is None else {"keys": keys, "values": values}), None

    def restore(self, tensors: dict[str, torch.Tensor], shape: RowShape | None, length: int) -> None:
        """Takes what ``contents`` gave, into an empty layer."""
        if shape is None:
            keys, values, _ = self._tokens = Tensors(tensors["keys"], tensors["values"], length)
            self._move_to_pages(keys, values)
            return
        batch, count = tensors["key_cache"].shape[:2]
        self._store = Store(shape, self._shared.kv_dtype, "value_cache" not in tensors)
        step = self._empty.append(self._store, batch, count, 0, length - count)
        self._store.make_room(step)
        self._store.write_rows(step, tensors)
        self.lazy_initialization(*[torch.empty(0, dtype=shape.dtype)] * 2)
        self._tokens = step

    def as_tensors(self) -> Tensors:
        """The tokens that later ones can see, or while it records its past, all that it has."""
        tokens = self._tokens
        if not isinstance(tokens, Table):
            return tokens
        if self._shown is not None:
            return self._shown[0]
        assert self._store is not None
        return Tensors(*self._store.read(tokens, self._first_kept(tokens)), tokens.length)

    def takes_pages(self, head_size: int, like: torch.Tensor) -> bool:
        """Whether ``begin_step`` is sure to give pages for the keys and values of these states [B, L, C]."""
        tokens, store = self._current(), self._store
        if like.numel() == 0 or (store is not None and store.is_read_by_model) or self._shared.may_be_latent:
            return False
        is_fresh = (
            tokens.length == 0 and head_size <= MAX_HEAD_SIZE and like.dtype in KERNEL_DTYPES and like.is_cpu
        )
        return isinstance(tokens, Table) or is_fresh

    def begin_step(self, keys: torch.Tensor, values: torch.Tensor) -> Pages | None:
        """Makes room for these keys and values, or gives None if they have to go into tensors.

        The caller writes to the pages, and then calls ``end_step``.
        """
        self._check_step(keys.shape[-2])
        table, store = self._tokens if self._shown is None else self._current(), self._store
        if type(table) is Tensors or store is None or store.is_read_by_model:
            if not self._move_to_pages(keys, values):
                return None
            table, store = self._tokens if self._tokens.length else self._empty, self._store
        assert isinstance(table, Table) and store is not None
        (batch, heads, count, size), dtype, past = keys.shape, values.dtype, table.length
        if (heads, size, values.shape[3], dtype) != store.shape or (past and batch != len(table.pages)):
            self._check_fits(RowShape(heads, size, values.shape[3], dtype), batch)
        if count == 0:
            return None
        first = keeps = 0
        if self._window is not None:
            first = self._first_needed(past)
            keeps = 0 if self.record_past else first if past or store.is_latent else self._first_needed(count)
        step = table.append(store, batch, count, keeps, past)
        store.make_room(step)
        if step.start > first:
            return LongPrompt(store.arrays, rows_as_pages(batch, count), step.slots, dtype, count, table=step)
        direct = store.direct if count == 1 and dispatcher_is_idle() else None
        length, stale = step.length - first, first - step.start
        return Pages(
            store.arrays,
            step.arguments,
            step.slots,
            dtype,
            length,
            stale,
            step,
            store.read_step,
            self._earlier,
            direct,
        )

    def end_step(self, pages: Pages) -> None:
        if pages.direct is None and any(x.requires_grad for x in pages.written):
            self._earlier = _NEEDS_GRADIENT
        self._tokens = pages.table

    def _stays_small(self, keys: torch.Tensor) -> bool:
        tokens, shared = self._tokens, self._shared
        if (
            isinstance(tokens, Table)
            or shared.kv_dtype is not None
            or shared.may_be_latent
            or keys.requires_grad
        ):
            return False
        return bool(keys.nbytes + (tokens.keys.nbytes if tokens.length else 0) < SMALL_KEY_BYTES)

    def _first_needed(self, length: int) -> int:
        """The first position that the token after ``length`` others sees."""
        return max(length - self._window + 1, 0) if self._window else 0

    def _first_kept(self, table: Table) -> int:
        return table.start if self.record_past else self._first_needed(table.length)

    def _check_step(self, tokens: int) -> None:
        shared, length = self._shared, self._tokens.length
        if shared.is_reordering:
            raise ValueError("PagedCache: a change of its rows was cut short: reset it")
        if shared.leader is None or shared.leader == self._index:
            shared.leader, shared.steps = self._index, shared.steps + 1
            shared.past, shared.tokens = length if self.keeps_step else None, tokens
        elif self._step == shared.steps or (length == 0 and tokens != shared.tokens):
            self.keeps_step = False  # it runs twice in a step, or holds the keys of another sequence
        elif self.keeps_step and shared.past not in (None, length):
            raise cut_short(min(length, shared.past))
        self._step = shared.steps

    def _check_fits(self, shape: RowShape, batch: int) -> None:
        assert self._store is not None
        if self._tokens.length and batch != self.rows:
            raise ValueError(f"PagedCache: the batch has {batch} rows, but needs the cache's {self.rows}")
        stored = self._store.shape
        if shape[:3] != stored[:3] or not self._store.format.quantized:
            raise ValueError(f"PagedCache: layer {self._index} gets a {shape}, but needs its {stored}")
        self._store.shape = shape  # codes serve any dtype

    def _move_to_pages(self, new_keys: torch.Tensor, like: torch.Tensor) -> bool:
        """Returns whether pages suit such keys and values. If so, any tensors that it has are now in them."""
        keys, values = new_keys.shape, like.shape
        tokens, kv_dtype = self._tokens, self._shared.kv_dtype
        if not self.is_initialized:
            self.lazy_initialization(like, like)
        is_quantized = kv_dtype in QUANTIZED
        if self._store is not None and self._store.is_read_by_model:
            return False
        is_latent = self._shared.may_be_latent and keys[1] == 1
        sizes = (keys[-1] + values[-1],) if is_latent else (keys[-1], values[-1])
        suits = len(keys) == 4 and keys[:3] == values[:3] and min(keys[0], keys[-1], values[-1]) > 0
        suits = (
            suits
            and max(sizes) <= MAX_HEAD_SIZE
            and like.dtype in KERNEL_DTYPES
            and like.device.type == "cpu"
        )
        if kv_dtype is not None:
            check_kv_dtype(kv_dtype, like.dtype)
        if is_quantized and not suits:
            raise ValueError(
                f"PagedCache: kv_dtype is {kv_dtype}, but that needs keys and values [B, H, L, D] on the CPU, with D up to "
                f"{MAX_HEAD_SIZE}. Layer {self._index} has {list(keys)} and {list(values)} on {like.device}"
            )
        assert not isinstance(tokens, Table)
        if not suits or (tokens.length and (tokens.keys.requires_grad or tokens.values.requires_grad)):
            return False
        shape = RowShape(keys[1], keys[3], values[3], like.dtype)
        if tokens.length:
            shape = RowShape(tokens.keys.shape[1], tokens.keys.shape[3], tokens.values.shape[3], like.dtype)
        store = Store(shape, kv_dtype, is_latent)
        if tokens.length and (count := tokens.keys.shape[2]):
            if tokens.length - count > self._first_needed(tokens.length):
                return False  # an edit took tokens out of the window
            step = self._empty.append(store, len(tokens.keys), count, 0, tokens.length - count)
            store.make_room(step)
            Pages(store.arrays, step.arguments, step.slots, like.dtype).write(tokens.keys, tokens.values)
            self._store = store
            self._tokens = step
            return True
        self._store = store
        return tokens.length == 0

    def _concatenate(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        old, count = self.as_tensors(), keys.shape[-2]
        if old.keys is not None and old.keys.numel():
            keys, values = torch.cat([old.keys, keys], -2), torch.cat([old.values, values], -2)
        self._shown = None
        if self._window is None:
            self._tokens = Tensors(keys, values, keys.shape[-2])
            return keys, values
        kept = 0 if self.record_past else max(keys.shape[-2] - self._window + 1, 0)
        self._tokens = Tensors(keys[..., kept:, :], values[..., kept:, :], old.length + count)
        seen = self._window - 1 + count
        return keys[..., -seen:, :], values[..., -seen:, :]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_outside_graph(self, keys: torch.Tensor, values: torch.Tensor) -> Any:
        """Compiled code takes plain tensors, and a quantised cache has to stay in its pages."""
        if (pages := self.begin_step(keys, values)) is None:
            return self._concatenate(keys, values)
        pages.write(keys, values)
        self.end_step(pages)
        return pages.copies()

    def _show(self) -> Tensors:
        if isinstance(self._tokens, Table) and self._shown is None and not torch.compiler.is_compiling():
            with torch.inference_mode(False):  # or the copies would not count their changes
                tensors = self.as_tensors()
                self._shown = tensors, _versions(tensors)
        return self.as_tensors()

    def _current(self) -> Table | Tensors:
        """The tokens, with any change that was made in place to ``keys`` or ``values``."""
        if self._shown is not None:
            tensors, versions = self._shown
            if _versions(tensors) != versions:
                self._tokens = tensors
            self._shown = None
        return self._tokens

    def _edit(self, tensors: Tensors) -> None:
        self.keeps_step = self.keeps_step and tensors.length == self._tokens.length
        self._tokens, self._shown = tensors, None

    def without_spare_room(self, state: dict[str, Any]) -> dict[str, Any]:
        """The attributes for a copy. A kind of layer with tensors of its own trims them here."""
        return state

    def __getstate__(self) -> dict[str, Any]:
        """A copy holds only the pages that are in use."""
        tokens = self._current()
        is_paged = isinstance(tokens, Table) and self._store is not None
        return self.without_spare_room(vars(self)) | {
            "_store": self._store.compacted(tokens) if is_paged else None
        }  # type: ignore[union-attr, arg-type]

    def __copy__(self) -> "PagedLayer":
        other = object.__new__(type(self))
        self._current()
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedLayer":
        other = memo[id(self)] = object.__new__(type(self))
        if SHARE_PAGES in memo and isinstance(self._current(), Table):
            state, as_they_are = (
                self.without_spare_room(vars(self)),
                ["_store", "_tokens", "_empty", "_earlier"],
            )
        else:
            state, as_they_are = self.__getstate__(), ["_store", "_earlier"]
        vars(other).update(
            {name: x if name in as_they_are else copy.deepcopy(x, memo) for name, x in state.items()}
        )
        return other


def check_crop(tokens_to_remove: int, layers: Sequence[PagedLayer], each: Sequence[int]) -> None:
    if tokens_to_remove > 0:
        raise ValueError(f"PagedCache: crop got {tokens_to_remove}, but needs minus the tokens to remove")
    for layer, count in zip(layers, each, strict=True):
        if not layer.can_crop(count):
            raise ValueError(
                f"PagedCache: cropping to {layer.get_seq_length() + count} tokens needs some that have left the window: "
                "call activate_past_recording() before adding what may be cropped"
            )


def _versions(tensors: Tensors) -> tuple[int, int]:
    return tensors.keys._version, tensors.values._version
