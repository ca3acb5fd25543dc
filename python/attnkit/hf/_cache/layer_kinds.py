"""The paged counterparts of transformers' cache layers that hold more than keys and values."""

from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCompressedLayer, LinearAttentionLayer

from attnkit.hf._cache.layer import PagedLayer


class PagedIndexedLayer(DynamicCompressedLayer, PagedLayer):
    """With the keys of an indexer or a compressor, which stay in transformers' tensors [B, L, D].

    Those are views of larger ones here, so that a step need not copy them.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)  # type: ignore[no-untyped-call]
        self._room: dict[str, torch.Tensor] = {}

    def update_compressed_states(
        self,
        states: torch.Tensor,
        attention_mask: torch.Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        old = self.compressed_states.get(name)
        needed = (attention_mask.shape[-1] + group_size - 2) // group_size
        is_plain = attention_mask.ndim == 2 and not (torch.compiler.is_compiling() or states.requires_grad)
        if old is not None and is_plain and not old.requires_grad and needed > old.shape[1]:
            room = self._room.get(name)
            if (
                room is None
                or room.data_ptr() != old.data_ptr()
                or len(room) != len(old)
                or needed > room.shape[1]
            ):
                with torch.inference_mode(False):
                    room = torch.empty(
                        len(old), 2 * needed, *old.shape[2:], dtype=old.dtype, device=old.device
                    )
                room[:, : old.shape[1]] = old
                self._room[name] = room
            room[:, old.shape[1] : needed] = 0
            self.compressed_states[name] = room[:, :needed]
        return super().update_compressed_states(
            states, attention_mask, query_length, group_size, name, *args, **kwargs
        )

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        PagedLayer.batch_select_indices(self, indices)  # which reorders everything

    def batch_repeat_interleave(self, repeats: int) -> None:
        PagedLayer.batch_repeat_interleave(self, repeats)

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._room = {}

    def without_spare_room(self, state: dict[str, Any]) -> dict[str, Any]:
        states = {
            name: x.clone(memory_format=torch.contiguous_format) for name, x in self.compressed_states.items()
        }
        return state | {"compressed_states": states, "_room": {}}


class PagedHybridLayer(LinearAttentionLayer, PagedLayer):  # type: ignore[misc]
    """With the states of linear attention or a state-space model, which runs beside the attention."""

    is_compileable = False

    def __init__(self, number_of_states: int, **kwargs: Any) -> None:
        LinearAttentionLayer.__init__(self, number_of_states)
        PagedLayer.__init__(self, **kwargs)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        if args:
            self.is_initialized = True
        else:
            LinearAttentionLayer.lazy_initialization(self, **kwargs)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        PagedLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PagedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Any) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PagedLayer.reorder_cache(self, beam_idx)

    get_seq_length = PagedLayer.get_seq_length
    get_max_length = PagedLayer.get_max_length


PAGED_KINDS: dict[type, type[PagedLayer]] = {
    cache_utils.DynamicLayer: PagedLayer,
    cache_utils.DynamicSlidingWindowLayer: PagedLayer,
    cache_utils.DynamicCompressedLayer: PagedIndexedLayer,
    cache_utils.DynamicSlidingWindowCompressedLayer: PagedIndexedLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer: PagedHybridLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer: PagedHybridLayer,
}
