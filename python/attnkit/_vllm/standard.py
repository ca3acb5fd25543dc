"""vLLM's ``Attention`` layers: decoders, encoders, and the cross-attention between them."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import attnkit
from attnkit._vllm.caches import CacheViews
from attnkit._vllm.steps import Step, call_kernel, rows, visibility


class StandardAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.logits_soft_cap = logits_soft_cap or None  # to vLLM, 0 is no cap too
        self.attn_type = attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sinks = sinks
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        # A connector sends pages to other engines, which expect vLLM's own order.
        is_private = get_current_vllm_config().kv_transfer_config is None
        self._cache = CacheViews(kv_cache_dtype, head_size, may_rearrange=is_private)
        options = self.logits_soft_cap, alibi_slopes is None, sinks is None
        self._kind = num_heads, num_kv_heads, head_size, kv_cache_dtype, sliding_window, *options

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self._has_cache or kv_cache.numel() == 0:
            return
        cache = self._cache.of(kv_cache)
        tokens = slice(0, min(key.shape[0], slot_mapping.shape[0]))  # either may be padded
        call_kernel(
            attnkit.write_kv_cache,
            rows(key, tokens),
            rows(value, tokens),
            cache.first,
            cache.second,
            rows(slot_mapping, tokens),
            **cache.scales(layer._k_scale, layer._v_scale),
        )

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: Step | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("attnkit: attention's output cannot be quantised in the same pass")
        if attn_metadata is None:  # vLLM is warming up, and has no cache yet
            return output.zero_()
        scores: dict[str, Any] = {
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }
        if not self._has_cache:
            tokens, starts = slice(0, attn_metadata.num_actual_tokens), attn_metadata.query_start_loc
            output[tokens] = attnkit.attention(
                query[tokens],
                key[tokens],
                value[tokens],
                cu_seqlens_q=starts,
                cu_seqlens_k=starts,
                **visibility(False, self.sliding_window),
                **scores,
            )
            return output
        cache = self._cache.of(kv_cache)
        for run in attn_metadata.runs:
            run.call(
                attnkit.paged_attention,
                self._kind,
                rows(query, run.tokens),
                cache.first,
                cache.second,
                out=rows(output, run.tokens),
                share_prefixes=run.may_share_prefixes,
                **run.visibility(self.sliding_window, layer.mm_prefix_clamp_sliding_window),
                **cache.scales(layer._k_scale, layer._v_scale),
                **scores,
            )
        return output
