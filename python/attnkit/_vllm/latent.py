"""vLLM's ``MLAAttention`` layers, dense and sparse.

vLLM absorbs the queries of a step's first requests and calls ``forward_mqa``. It gives the others to
``forward_mha``, which expands the cache. We choose where the first end.
"""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.v1.attention.backend import MLAAttentionImpl
from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

import attnkit
from attnkit._latent_costs import LatentSizes
from attnkit._vllm.caches import CacheViews
from attnkit._vllm.expansion import Expansion, expansions_of
from attnkit._vllm.indexer import KeySelector
from attnkit._vllm.steps import Run, Step, StepBuilder, call_kernel, rows

_ROUTE_TO_FORWARD_MHA = SimpleNamespace(route=SparseMLAPrefillRoute.MASKED_MHA, chunked_context=None)


class LatentStep(Step):
    def __init__(
        self, common: Any, caches_prefixes: bool, layer: "LatentAttention", may_expand: bool
    ) -> None:
        super().__init__(common, caches_prefixes)
        count = absorbed = len(self.causal)
        self.longest = int(self.seq_lens.max())  # vLLM's max_seq_len is only a bound
        if may_expand and self.max_query_len > 1 and all(self.causal):
            queries, lengths = (x.numpy().astype(np.float64) for x in (self.query_lens, self.seq_lens))
            saved = layer.sizes.saved_by_expanding(queries, lengths, layer.top_k)
            absorbed = count - int(np.cumsum([0, *saved[::-1]]).argmax())
        self.absorbed: list[Run] = self.runs_of(absorbed)
        self.expanded: list[Expansion] = expansions_of(self, absorbed, layer.top_k)
        self.num_decodes, self.num_prefills = absorbed, count - absorbed
        self.num_decode_tokens = self.starts[absorbed]
        self.decode, self.prefill = self.absorbed, _ROUTE_TO_FORWARD_MHA


class LatentStepBuilder(StepBuilder):
    reorder_batch_threshold = 1  # asks for decodes before prefills

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            layer.impl.layer = layer
        self._layer: LatentAttention = layers[0].impl
        # Only vLLM's absorbed form adds LoRA's weights, and the pages behind a window are no longer kept.
        has_window = any(layer.sliding_window is not None for layer in layers)
        self._may_expand = vllm_config.lora_config is None and not has_window

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> LatentStep:
        return LatentStep(common_attn_metadata, self._caches_prefixes, self._layer, self._may_expand)


class LatentAttention(MLAAttentionImpl):
    supports_pcp = False
    top_k: int | None = None
    layer: Any  # it has the projections, and forward_mha is not given it

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        indexer: Any = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale = float(scale)
        self.sliding_window = sliding_window
        self.kv_cache_dtype = kv_cache_dtype
        self.sizes = LatentSizes(kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim)
        self._cache = CacheViews(kv_cache_dtype, kv_lora_rank)
        self._kind = num_heads, self.sizes, kv_cache_dtype, sliding_window

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return False

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() == 0:
            return
        cache = self._cache.of(kv_cache)
        tokens = slice(0, min(kv_c_normed.shape[0], slot_mapping.shape[0]))
        row = torch.cat([kv_c_normed.unsqueeze(1), k_pe], -1)
        scale = None if cache.fp8 is None else k_scale
        call_kernel(
            attnkit.write_kv_cache,
            rows(row, tokens),
            None,
            cache.rows,
            None,
            rows(slot_mapping, tokens),
            key_scale=scale,
        )

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentStep,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        query, cache = torch.cat(q, -1), self._cache.of(kv_c_and_k_pe_cache)
        out = query.new_empty(*query.shape[:2], self.sizes.rank)
        indices = self._chosen_keys(attn_metadata)
        for run in attn_metadata.absorbed:
            arrays = rows(query, run.tokens), cache.rows, cache.first
            options: dict[str, Any] = {"scale": self.scale, "out": rows(out, run.tokens)}
            options |= cache.scales(layer._k_scale, layer._k_scale)
            if indices is None:
                options |= run.visibility(self.sliding_window) | {"share_prefixes": run.may_share_prefixes}
                run.call(attnkit.paged_attention, self._kind, *arrays, **options)
            else:
                run.call(attnkit.sparse_attention, self._kind, *arrays, indices[run.tokens, None], **options)
        return out, None

    def forward_mha(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentStep,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
    ) -> None:
        if output_scale is not None:
            raise NotImplementedError("attnkit: attention's output cannot be quantised in the same pass")
        cache, indices = self._cache.of(kv_c_and_k_pe_cache), self._chosen_keys(attn_metadata)
        out, absorbed = output.unflatten(1, (self.num_heads, -1)), attn_metadata.num_decode_tokens
        for expansion in attn_metadata.expanded:
            tokens = slice(expansion.tokens.start - absorbed, expansion.tokens.stop - absorbed)
            expansion.attend(
                q[tokens],
                expansion.latents(cache, k_scale).to(q.dtype),
                to_keys=self.layer.W_UK_T,
                to_values=self.layer.W_UV.mT,
                scale=self.scale,
                indices=indices,
                out=out[tokens],
            )

    def _chosen_keys(self, step: LatentStep) -> torch.Tensor | None:
        """The positions [T, top_k] that each token attends to, or None for all."""
        return None


class SparseAttention(LatentAttention):
    is_sparse = True
    top_k: int

    def __init__(
        self, *, topk_indices_buffer: torch.Tensor, index_group_builder: Any = None, **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        indexer = arguments.get("indexer")  # a layer without one takes the choice of the layer before
        if indexer is not None and not isinstance(getattr(indexer, "indexer_op", None), KeySelector):
            raise NotImplementedError(
                f"attnkit: the model's indexer is {type(indexer).__module__}.{type(indexer).__name__}, but "
                "needs to be DeepSeek-V3.2's"
            )
        self.topk_indices_buffer = topk_indices_buffer
        self.top_k = topk_indices_buffer.shape[1]

    def record_logical_topk_ready(self) -> None:
        """vLLM calls this after the indexer, for GPU streams that wait for it. A CPU has none."""

    def _chosen_keys(self, step: LatentStep) -> torch.Tensor | None:
        return self.topk_indices_buffer if step.longest > self.top_k else None
