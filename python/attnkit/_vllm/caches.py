"""Views of vLLM's KV caches in the shapes that our operators take. Nothing is copied."""

from typing import Any

import torch

FP8_DTYPES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class CacheViews:
    """One layer's cache, with each row cut in two after ``split`` channels.

    vLLM passes the cache with every call. Making the views each time would cost as much as a short decode.

    Args:
        may_rearrange: whether only we look inside a page. A head's keys then all come before its values, as
            in vLLM's own CPU back end, because decode reads that up to a third faster than alternating rows.
    """

    rows: torch.Tensor  # [P, S, Hkv, channels], unless they are rearranged
    first: torch.Tensor
    second: torch.Tensor

    def __init__(self, kv_cache_dtype: str, split: int, may_rearrange: bool = False) -> None:
        self.fp8 = FP8_DTYPES.get(kv_cache_dtype)
        self._split, self._may_rearrange = split, may_rearrange
        self._address = -1

    def of(self, cache: torch.Tensor) -> "CacheViews":
        """``cache`` is [P, Hkv, S, channels], or [P, S, channels] with one head."""
        # The views keep the old memory alive, so another cache cannot have the same address.
        if cache.data_ptr() != self._address:
            self._address = cache.data_ptr()
            heads = cache if cache.ndim == 4 else cache.unsqueeze(1)
            heads = heads if self.fp8 is None else heads.view(self.fp8)
            (slots, channels), self.rows = heads.shape[2:], heads.transpose(1, 2)
            sizes = self._split, channels - self._split
            if self._may_rearrange and heads[:1, :1].is_contiguous():
                halves = heads.flatten(2).split([slots * size for size in sizes], 2)
                self.first, self.second = (half.unflatten(2, (slots, -1)).transpose(1, 2) for half in halves)
            else:
                self.first, self.second = self.rows.split(sizes, 3)
        return self

    def scales(self, key_scale: torch.Tensor, value_scale: torch.Tensor) -> dict[str, Any]:
        """The operators' arguments for vLLM's scales, which are for the layer or for each KV head."""
        if self.fp8 is None:
            return {}
        return {"key_scale": key_scale.reshape(-1, 1), "value_scale": value_scale.reshape(-1, 1)}
