"""PagedKVCache behind transformers' cache interface."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin, get_layer_types_and_kwargs

from attnkit._kv_formats import KV_FORMATS, one_of
from attnkit.hf._pages import LongPrompt, Pages, rows_as_pages
from attnkit.hf._pool import RowPool

# The values of ``kv_dtype`` that do not depend on the model.
_QUANTIZED = [getattr(torch, name, name) for name, kv_format in KV_FORMATS.items() if kv_format.quantized]


def check_kv_dtype(kv_dtype: torch.dtype | None, model_dtype: torch.dtype) -> None:
    if model_dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"hf: model has dtype {model_dtype}, but needs float32, float16 or bfloat16")
    if kv_dtype not in (None, model_dtype, *_QUANTIZED):
        choices = one_of([*map(repr, _QUANTIZED), f"the model's {model_dtype}"])
        raise ValueError(f"hf: kv_dtype is {kv_dtype!r}, but needs {choices}")


class _Group:
    """The layers with the same sliding window, or with none. They share a pool, and a step's tables.

    All rows have one length, as padding is stored like any token.
    """

    def __init__(self, window: int | None, kv_dtype: torch.dtype | None, latent: bool) -> None:
        self.window, self.kv_dtype, self.latent = window, kv_dtype, latent
        self.lengths: list[int] = []  # the tokens that each layer has seen
        self.pool: RowPool | None = None
        self.discarded = 0  # the position of the first token that is stored
        self.recording = False  # whether draft tokens may be cropped; if so, only a crop discards pages
        self._pages_of: Callable[..., Pages] = Pages  # makes a layer's Pages for this step from its arrays

    def first_needed(self, length: int) -> int:
        """The first position that the token after ``length`` others sees."""
        return max(length - self.window + 1, 0) if self.window else 0

    def advance(self, layer: int, keys_shape: Sequence[int], value_size: int, dtype: torch.dtype) -> Pages:
        """Makes room in a layer for keys [B, Hkv, L, D]."""
        if layer == 0:
            self._begin_step(keys_shape, value_size, dtype)
        assert self.pool is not None
        self.lengths[layer] += keys_shape[2]
        return self._pages_of(self.pool.layers[layer])

    def _begin_step(self, keys_shape: Sequence[int], value_size: int, dtype: torch.dtype) -> None:
        batch, kv_heads, tokens, key_size = keys_shape
        if self.pool is None:
            check_kv_dtype(self.kv_dtype, dtype)
            # In MLA, transformers' keys are the latent and its values are the key's rotated part.
            self.pool = RowPool(
                batch,
                dtype=self.kv_dtype or dtype,
                layers=len(self.lengths),
                kv_heads=kv_heads,
                head_size=key_size + value_size if self.latent else key_size,
                value_size=key_size if self.latent else value_size,
                values_in_keys=self.latent,
            )
        past = self.lengths[0]
        first, skipped = self.first_needed(past), 0
        if not self.recording:
            self._discard_unneeded()
            skipped = 0 if past else self.first_needed(tokens)
        step = self.pool.append([tokens - skipped] * batch)
        sizes: dict[str, Any] = {"dtype": dtype, "length": past - first + tokens, "window": self.window}
        if skipped:
            self.discarded = skipped
            slots = torch.nn.functional.pad(step.slots.view(batch, -1), (skipped, 0), value=-1).flatten()
            self._pages_of = functools.partial(
                LongPrompt, tables=rows_as_pages(batch, tokens), slots=slots, **sizes
            )
        else:
            tables = {name: getattr(step, name) for name in ("block_tables", "context_lens", "query_lens")}
            sizes["stale"] = first - self.discarded
            self._pages_of = functools.partial(Pages, tables=tables, slots=step.slots, **sizes)

    def _discard_unneeded(self) -> None:
        if self.pool and (unneeded := self.first_needed(self.lengths[0]) - self.discarded):
            counts = [self.pool.cache.discard(sequence, unneeded) for sequence in self.pool.sequences]
            self.discarded += max(counts, default=0)

    def can_crop_to(self, length: int) -> bool:
        return length == 0 or self.first_needed(length) >= self.discarded

    def crop_to(self, length: int) -> None:
        self.lengths = [min(seen, length) for seen in self.lengths]
        self.discarded = min(self.discarded, self.lengths[0])
        if self.pool:
            self.pool.truncate([self.lengths[0] - self.discarded] * len(self.pool.sequences))
            self._discard_unneeded()


class _Layer(CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, group: _Group, first: "_Layer | None") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._first = first  # the model's first layer, unless this is it
        self._past = 0  # the tokens before the current step; only the first layer sets it
        self._group, self._index = group, len(group.lengths)
        self.is_sliding = group.window is not None
        group.lengths.append(0)

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """The group's pool is made by its first step."""

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        pages = self.advance(key_states.shape, value_states.shape[3], value_states.dtype)
        pages.write(key_states, value_states)
        return pages, pages

    def advance(self, keys_shape: Sequence[int], value_size: int, dtype: torch.dtype) -> Pages:
        if self._first is None:
            self._past = self.get_seq_length()
        elif self._first._past != self.get_seq_length():
            raise ValueError(
                f"PagedCache: a forward pass was cut short, so only {self.get_seq_length()} tokens are "
                "whole: crop the cache to those, or reset it"
            )
        return self._group.advance(self._index, keys_shape, value_size, dtype)

    def get_seq_length(self) -> int:
        return self._group.lengths[self._index]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._group.first_needed(self.get_seq_length())
        return self.get_seq_length() - first + query_length, first

    def get_max_length(self) -> int:
        return self._group.window or -1


class PagedCache(Cache):
    """A cache for an enabled model.

    It grows as needed, beams share their common pages, and a layer with a window gives back the pages behind
    it. ``kv_dtype`` is ``torch.int8`` for a quantised cache, and otherwise the model's.
    """

    def __init__(self, config: Any, kv_dtype: torch.dtype | None = None) -> None:
        super().__init__(layers=[])
        config = config.get_text_config(decoder=True)
        layers = config.num_hidden_layers
        self._windows = [
            sizes.get("sliding_window") for sizes in get_layer_types_and_kwargs(config)[1][:layers]
        ]
        kinds = getattr(config, "indexer_types", ["full"] * layers)
        self._indexed_layers = [layer for layer in range(layers) if kinds[layer] == "full"]
        self._latent = hasattr(config, "kv_lora_rank")
        self._kv_dtype = kv_dtype
        self.reset()

    def reset(self) -> None:
        groups = {window: _Group(window, self._kv_dtype, self._latent) for window in self._windows}
        first = _Layer(groups[self._windows[0]], None)
        self.layers = [first, *(_Layer(groups[window], first) for window in self._windows[1:])]
        self._groups = list(groups.values())
        self._index_pool: RowPool | None = None

    @property
    def nbytes(self) -> int:
        """The bytes of the pages in use."""
        return sum(pool.nbytes for pool in self._pools)

    @property
    def batch_size(self) -> int:
        return len(self._pools[0].sequences) if self._pools else -1

    @property
    def is_initialized(self) -> bool:
        return bool(self._pools)

    @property
    def _pools(self) -> list[RowPool]:
        return [pool for pool in (*(group.pool for group in self._groups), self._index_pool) if pool]

    def activate_past_recording(self, **kwargs: Any) -> None:
        for group in self._groups:
            group.recording = True

    def is_recording_past(self, layer_idx: int) -> bool:
        return self._groups[0].recording

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"PagedCache: crop got {tokens_to_remove}, but needs minus the tokens to remove")
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        if not all(group.can_crop_to(length) for group in self._groups):
            raise ValueError(
                f"PagedCache: cropping to {length} tokens needs some that have left the window: "
                "call activate_past_recording() before adding what may be cropped"
            )
        for group in self._groups:
            group.crop_to(length)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._pools:
            self._select(torch.arange(self.batch_size)[indices].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(self.batch_size) for _ in range(repeats)])

    def _select(self, rows: Sequence[int]) -> None:
        for pool in self._pools:
            pool.select(rows)

    def _store_index_keys(
        self, layer: int, keys: torch.Tensor, past_lens: torch.Tensor, new_lens: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Adds an indexer's keys [T, 1, D], which leave padding out. Returns their cache and block tables."""
        if self._index_pool is None:
            sizes = {"kv_heads": 1, "head_size": keys.shape[2], "layers": len(self._indexed_layers)}
            self._index_pool = RowPool(len(new_lens), dtype=keys.dtype, values_in_keys=True, **sizes)
        pool, index = self._index_pool, self._indexed_layers.index(layer)
        if index == 0:
            stored = [pool.cache.length(sequence) for sequence in pool.sequences]
            if any(wanted > length for wanted, length in zip(past_lens.tolist(), stored, strict=True)):
                raise ValueError("PagedCache: earlier steps had padding, so attention_mask needs to show it")
            pool.truncate(past_lens.tolist())  # `crop` cannot do this, as it cannot tell what was padding
            self._index_step = pool.append(new_lens.tolist())
        pool.cache.write(index, self._index_step, keys)
        return pool.layers[index]["key_cache"], self._index_step.block_tables
