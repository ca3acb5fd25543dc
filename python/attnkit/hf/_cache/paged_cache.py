"""Pages behind transformers' cache interface."""

import copy
import os
import warnings
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin

from attnkit._devices import checked_device
from attnkit._kv_formats import for_keys_and_values
from attnkit.hf._cache import cache_file
from attnkit.hf._cache.layer import SHARE_PAGES, PagedLayer, Shared, check_crop, chosen_rows
from attnkit.hf._cache.layer_kinds import PAGED_KINDS
from attnkit.hf._cache.lockstep import cut_short, reordering_cut_short
from attnkit.hf._cache.store import KvDtype, is_lossy
from attnkit.hf._cache.tables import Table


class PagedCache(DynamicCache):
    """A ``DynamicCache`` whose keys and values lie in pages, which attnkit's attention reads in place.

    It grows as needed, beams and forks share their common pages, and a layer with a window gives back the
    pages behind it. ``kv_dtype`` is as in :func:`enable`, and by default what the model was enabled with.
    """

    layers: list[Any]

    def __init__(self, config: Any, kv_dtype: KvDtype = None) -> None:
        super().__init__(config=config)
        self._model = cache_file.describe_model(config)
        self._shared = Shared(kv_dtype, "kv_lora_rank" in vars(config.get_text_config(decoder=True)))
        empty_tables: dict[int | None, dict[str, Table]] = {}
        for index, layer in enumerate(self.layers):
            if kind := PAGED_KINDS.get(type(layer)):
                names = ("sliding_window", "number_of_states")
                sizes = {name: getattr(layer, name) for name in names if hasattr(layer, name)}
                empty = empty_tables.setdefault(sizes.get("sliding_window"), {})
                self.layers[index] = kind(index=index, shared=self._shared, empty=empty, **sizes)
        self._check_format(kv_dtype, config.dtype or torch.float32)
        # The layers check for themselves that no step was cut short, unless they hold more than pages.
        self._has_states = any(type(layer) is not PagedLayer for layer in self.layers)
        self._whole: int | None = None  # the tokens before a forward pass that has not ended
        self._has_changed = False  # since that pass began

    @property
    def nbytes(self) -> int:
        """The bytes that it holds for its tokens: the pages in use, their scales, and any other tensors."""
        return sum(cache_file.bytes_of(layer) for layer in self.layers)

    @property
    def batch_size(self) -> int:
        return max([layer.rows for layer in self._paged_layers()], default=-1)

    @property
    def is_initialized(self) -> bool:
        return any(layer.is_initialized for layer in self._paged_layers())

    def fork(self) -> "PagedCache":
        """A cache that goes on from the same tokens by itself, and shares their pages.

        One thread at a time may use a cache and its forks. A deep copy shares nothing.
        """
        return copy.deepcopy(self, {SHARE_PAGES: True})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file. If that fails, a file that was at ``path`` stays as it was."""
        self._check_whole()
        cache_file.save(path, self._model, self._shared.kv_dtype, self.layers)

    @classmethod
    def load(cls, path: str | os.PathLike[str], config: Any, device: Any = "cpu") -> "PagedCache":
        """Reads what :meth:`save` wrote. Raises ValueError for a damaged file, or one of another model."""
        device = checked_device("PagedCache.load: device is", device)
        with torch.inference_mode(False):  # so that its tensors can be changed in any mode
            file = cache_file.CacheFile(path, cache_file.describe_model(config))
            cache = cls(config, file.kv_dtype)
            file.fill(cache.layers, device)
        return cache

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return super().get_seq_length(self._in_place_of(layer_idx))

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if (other := self._in_place_of(layer_idx)) == layer_idx:
            return super().get_mask_sizes(query_length, layer_idx)
        layer: Any = self.layers[layer_idx]
        return layer.mask_sizes_after(int(self.layers[other].get_seq_length()), query_length)  # type: ignore[no-any-return]

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        self._has_changed = True
        if self.layer_class_to_replicate is not None:  # the config did not say how many layers there are
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        return self.layers[layer_idx].update(key_states, value_states, *args, **kwargs)

    def get_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        self._has_changed = True  # a model changes it in place
        return super().get_conv_state(*args, **kwargs)

    def get_recurrent_state(self, *args: Any, **kwargs: Any) -> Any:
        self._has_changed = True
        return super().get_recurrent_state(*args, **kwargs)

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._shared.lockstep.reset()
        self._whole = None
        for layer in self._paged_layers():
            layer.record_past = False

    def crop(self, tokens_to_remove: int) -> None:
        """Removes ``-tokens_to_remove`` tokens. A layer that a step did not reach loses that many fewer."""
        paged = self._paged_layers()
        length = max(int(self.get_seq_length()) + int(tokens_to_remove), 0)
        counts = {
            id(layer): min(length - layer.get_seq_length(), 0) if layer.keeps_step else int(tokens_to_remove)
            for layer in paged
        }
        check_crop(tokens_to_remove, paged, list(counts.values()))
        is_recurrent = any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self.layers)
        if is_recurrent:
            self._check_whole()
        # A recurrent state may refuse, and has to do so before anything else has changed.
        for layer in sorted(
            self.layers, key=lambda layer: not isinstance(layer, LinearAttentionCacheLayerMixin)
        ):
            layer.crop(counts.get(id(layer), tokens_to_remove))
        self._shared.lockstep.past = None
        if self._whole is not None and length <= self._whole:
            self._whole = None

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        rows, beam_idx = (
            self.batch_size,
            beam_idx.cpu(),
        )  # the one wait for a GPU, as the tables are the host's
        if rows >= 0 and not all(-rows <= row < rows for row in beam_idx.tolist()):
            raise IndexError(
                f"PagedCache: beam_idx is {beam_idx.tolist()}, but needs to be among its {rows} rows"
            )
        lockstep = self._shared.lockstep
        was_cut_short, lockstep.is_reordering = lockstep.is_reordering, True
        super().reorder_cache(beam_idx)  # type: ignore[arg-type]
        lockstep.is_reordering = was_cut_short

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.batch_size >= 0:
            self.reorder_cache(chosen_rows(self.batch_size, indices))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.batch_size >= 0:
            self.reorder_cache(torch.arange(self.batch_size).repeat_interleave(repeats))

    def _paged_layers(self) -> list[PagedLayer]:
        return [layer for layer in self.layers if isinstance(layer, PagedLayer)]

    def _in_place_of(self, index: int) -> int:
        """A model may have lost a layer. If it has no tokens and a later one has, that answers for it."""
        if (
            index < len(self.layers)
            and isinstance(layer := self.layers[index], PagedLayer)
            and not layer.is_initialized
        ):
            for later in range(index + 1, len(self.layers)):
                if (
                    isinstance(other := self.layers[later], PagedLayer)
                    and other.is_initialized
                    and other.keeps_step
                ):
                    return later
        return index

    def _check_format(self, kv_dtype: KvDtype, model_dtype: torch.dtype) -> None:
        for_keys, for_values = for_keys_and_values(kv_dtype)
        if self._shared.may_be_latent and for_keys != for_values:
            raise ValueError(
                f"hf: kv_dtype is {kv_dtype}, but MLA's keys and values are one row, and need one"
            )
        for index, layer in enumerate(self.layers):
            if (
                is_lossy(kv_dtype, model_dtype)
                and isinstance(layer, CacheLayerMixin)
                and not isinstance(layer, PagedLayer)
            ):
                raise ValueError(
                    f"hf: kv_dtype is {kv_dtype}, but layer {index} needs its own {type(layer).__name__}"
                )

    def _check_whole(self) -> None:
        if self._shared.lockstep.is_reordering:
            raise reordering_cut_short()
        if self._whole is not None and self._has_changed:
            if any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self.layers):
                raise ValueError("PagedCache: a forward pass was cut short in its recurrent states: reset it")
            raise cut_short(self._whole)
        lengths = {
            layer.get_seq_length()
            for layer in self._paged_layers()
            if layer.keeps_step and layer.is_initialized
        }
        if len(lengths) > 1:
            raise cut_short(min(lengths))

    # An enabled model calls these two around each forward pass.

    def _begin_pass(self, kv_dtype: KvDtype) -> None:
        if self._shared.kv_dtype is None and kv_dtype is not None:
            if self.is_initialized:
                warnings.warn(
                    f"PagedCache: it already holds floats, so kv_dtype={kv_dtype} does not apply",
                    stacklevel=1,
                )
            else:
                self._shared.kv_dtype = kv_dtype
        if self._has_states and not torch.compiler.is_compiling():
            self._check_whole()
            self._has_changed = False
            self._whole = int(self.get_seq_length())

    def _end_pass(self) -> None:
        self._whole = None
