"""Huawei's Ascend contracts on our kernels: ``import attnkit.ascend as torch_npu``, or :func:`emulate_npu`.

A call is refused where the chip's software would refuse it. docs/ascend.md is the full reference.
"""

from attnkit.ascend._atb_functions import (
    _npu_paged_attention,
    _npu_paged_attention_get_workspace,
    _npu_paged_attention_mla,
    _npu_paged_attention_quant,
    _npu_paged_attention_splitfuse,
    _npu_paged_attention_splitfuse_v2,
    _npu_paged_attention_v2,
    _npu_reshape_and_cache,
    _npu_reshape_and_cache_siso,
)
from attnkit.ascend._cache_functions import (
    npu_gather_pa_kv_cache,
    npu_kv_rmsnorm_rope_cache,
    npu_scatter_pa_cache,
    npu_scatter_pa_kv_cache,
)
from attnkit.ascend._contracts import AscendError, get_profile, set_profile, set_strict
from attnkit.ascend._floyd import npu_fused_floyd_attention, npu_fused_floyd_attention_backward
from attnkit.ascend._fusion_attention import (
    npu_fusion_attention,
    npu_fusion_attention_grad,
    npu_fusion_attention_grad_v3,
    npu_fusion_attention_v3,
)
from attnkit.ascend._indexer import (
    npu_lightning_indexer,
    npu_lightning_indexer_grad,
    npu_quant_lightning_indexer,
)
from attnkit.ascend._inference.functions import (
    _npu_fused_infer_attention_score_get_max_workspace,
    _npu_fused_infer_attention_score_infer_output,
    _npu_fused_infer_attention_score_v2_get_max_workspace,
    _npu_fused_infer_attention_score_v2_infer_output,
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
    npu_incre_flash_attention,
    npu_prompt_flash_attention,
)
from attnkit.ascend._paged_attention import PagedAttentionOperation
from attnkit.ascend._prefill import (
    _npu_flash_attention,
    _npu_flash_attention_prefix_v2,
    _npu_flash_attention_qlens,
    _npu_flash_attention_unpad,
    _npu_flash_attention_unpad_v2,
    _npu_flash_attention_v2,
    _npu_flash_attention_v3,
)
from attnkit.ascend._reshape_and_cache import ReshapeAndCacheOperation
from attnkit.ascend._ring import npu_attention_update, npu_ring_attention_update
from attnkit.ascend._rope import npu_rope_quant_kvcache, rope_quant_kvcache
from attnkit.ascend._shim import emulate_npu
from attnkit.ascend._sparse_attention import npu_kv_quant_sparse_flash_attention, npu_sparse_flash_attention
from attnkit.ascend._tiling import PLATFORMS, infer_shape, tiling

__all__ = [
    "PLATFORMS",
    "AscendError",
    "PagedAttentionOperation",
    "ReshapeAndCacheOperation",
    "_npu_flash_attention",
    "_npu_flash_attention_prefix_v2",
    "_npu_flash_attention_qlens",
    "_npu_flash_attention_unpad",
    "_npu_flash_attention_unpad_v2",
    "_npu_flash_attention_v2",
    "_npu_flash_attention_v3",
    "_npu_fused_infer_attention_score_get_max_workspace",
    "_npu_fused_infer_attention_score_infer_output",
    "_npu_fused_infer_attention_score_v2_get_max_workspace",
    "_npu_fused_infer_attention_score_v2_infer_output",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_quant",
    "_npu_paged_attention_splitfuse",
    "_npu_paged_attention_splitfuse_v2",
    "_npu_paged_attention_v2",
    "_npu_reshape_and_cache",
    "_npu_reshape_and_cache_siso",
    "emulate_npu",
    "get_profile",
    "infer_shape",
    "npu_attention_update",
    "npu_fused_floyd_attention",
    "npu_fused_floyd_attention_backward",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fusion_attention",
    "npu_fusion_attention_grad",
    "npu_fusion_attention_grad_v3",
    "npu_fusion_attention_v3",
    "npu_gather_pa_kv_cache",
    "npu_incre_flash_attention",
    "npu_kv_quant_sparse_flash_attention",
    "npu_kv_rmsnorm_rope_cache",
    "npu_lightning_indexer",
    "npu_lightning_indexer_grad",
    "npu_prompt_flash_attention",
    "npu_quant_lightning_indexer",
    "npu_ring_attention_update",
    "npu_rope_quant_kvcache",
    "npu_scatter_pa_cache",
    "npu_scatter_pa_kv_cache",
    "npu_sparse_flash_attention",
    "rope_quant_kvcache",
    "set_profile",
    "set_strict",
    "tiling",
]
