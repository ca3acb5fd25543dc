"""PagedKVCache behind transformers' cache interface."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache

from attnkit.cache import OutOfPagesError, PagedKVCache, Step


def check_kv_dtype(kv_dtype: torch.dtype | None, model_dtype: torch.dtype) -> None:
    if model_dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"hf.enable: model has dtype {model_dtype}, but needs float32, float16 or bfloat16")
    if kv_dtype not in (None, torch.int8, model_dtype):
        raise ValueError(
            f"hf.enable: kv_dtype is {kv_dtype!r}, but needs torch.int8 or the model's {model_dtype}"
        )


def token_rows(states: torch.Tensor) -> torch.Tensor:
    """From transformers' [B, H, L, D] to [B * L, H, D]."""
    return states.transpose(1, 2).flatten(0, 1)


@dataclass
class LayerPages:
    """What the attention function gets in place of a layer's keys and values, which are never gathered."""

    pool: PagedKVCache
    layer: int
    step: Step
    dtype: torch.dtype  # of the values before they were stored

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a PagedCache gives no tensor with a {name!r}: call attnkit.hf.enable(model) first"
        )


class PagedCache(Cache):
    """A cache for an enabled model. It grows as needed, and beams share their common pages."""

    def __init__(self, config: Any, kv_dtype: torch.dtype | None = None) -> None:
        super().__init__(layers=[])
        self._layer_count: int = config.num_hidden_layers
        self._kv_dtype = kv_dtype
        self.reset()

    def reset(self) -> None:
        self._pool: PagedKVCache | None = None
        self._sequences: list[int] = []

    @property
    def nbytes(self) -> int:
        """What the pages in use take."""
        return (self._pool.pages - self._pool.free_pages) * self._pool.page_bytes if self._pool else 0

    def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if layer_idx == 0:
            self._step = self._append(key_states, value_states)
        assert self._pool is not None
        dtype = value_states.dtype
        keys = key_states if key_states.dtype == dtype else key_states.to(dtype)
        self._pool.write(layer_idx, self._step, token_rows(keys), token_rows(value_states))
        pages = LayerPages(self._pool, layer_idx, self._step, dtype)
        return pages, pages

    def _append(self, keys: torch.Tensor, values: torch.Tensor) -> Step:
        batch, kv_heads, tokens, head_size = keys.shape
        if self._pool is None:
            check_kv_dtype(self._kv_dtype, values.dtype)
            sizes: dict[str, Any] = {
                "kv_heads": kv_heads,
                "head_size": head_size,
                "value_size": values.shape[3],
            }
            self._pool = PagedKVCache(
                0, dtype=self._kv_dtype or values.dtype, layers=self._layer_count, **sizes
            )
            self._sequences = [self._pool.allocate() for _ in range(batch)]
        if batch != len(self._sequences):
            raise ValueError(
                f"PagedCache: the batch has {batch} rows, but needs the cache's {len(self._sequences)}"
            )
        try:
            return self._pool.append(self._sequences, tokens)
        except OutOfPagesError as error:
            # Doubling keeps the copying in proportion, and pages take no memory until they are written.
            self._pool.grow(self._pool.pages + 2 * error.needed)
            return self._pool.append(self._sequences, tokens)

    def _select(self, rows: Iterable[int]) -> None:
        if self._pool is None:
            return
        parents = [self._sequences[row] for row in rows]
        forks = [self._pool.fork(parent) for parent in parents]
        for sequence in self._sequences:
            self._pool.free(sequence)
        self._sequences = forks

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self._select(beam_idx.tolist())

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self._sequences:
            self._select(torch.arange(len(self._sequences))[indices].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select(row for row in range(len(self._sequences)) for _ in range(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"PagedCache: crop got {tokens_to_remove}, but needs minus the tokens to remove")
        length = max(self.get_seq_length() + int(tokens_to_remove), 0)
        for sequence in self._sequences:
            assert self._pool is not None
            self._pool.truncate(sequence, length)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._pool.length(self._sequences[0]) if self._pool and self._sequences else 0

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    def __len__(self) -> int:
        return self._layer_count

    @property
    def batch_size(self) -> int:
        return len(self._sequences) or -1

    @property
    def is_initialized(self) -> bool:
        return self._pool is not None
