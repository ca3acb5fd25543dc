"""Huawei's Ascend contracts on our kernels: ``import attnkit.ascend as torch_npu``.

A call is refused where the chip's software would refuse it. docs/ascend.md is the full reference.
"""

from attnkit.ascend._atb_functions import (
    _npu_paged_attention,
    _npu_paged_attention_get_workspace,
    _npu_paged_attention_mla,
    _npu_paged_attention_quant,
    _npu_paged_attention_splitfuse,
    _npu_paged_attention_v2,
    _npu_reshape_and_cache,
    _npu_reshape_and_cache_siso,
)
from attnkit.ascend._contracts import AscendError, get_profile, set_profile
from attnkit.ascend._floyd import npu_fused_floyd_attention, npu_fused_floyd_attention_backward
from attnkit.ascend._indexer import npu_lightning_indexer
from attnkit.ascend._paged_attention import PagedAttentionOperation
from attnkit.ascend._reshape_and_cache import ReshapeAndCacheOperation
from attnkit.ascend._ring import npu_ring_attention_update
from attnkit.ascend._rope import npu_rope_quant_kvcache, rope_quant_kvcache
from attnkit.ascend._tiling import PLATFORMS, infer_shape, tiling

__all__ = [
    "PLATFORMS",
    "AscendError",
    "PagedAttentionOperation",
    "ReshapeAndCacheOperation",
    "_npu_paged_attention",
    "_npu_paged_attention_get_workspace",
    "_npu_paged_attention_mla",
    "_npu_paged_attention_quant",
    "_npu_paged_attention_splitfuse",
    "_npu_paged_attention_v2",
    "_npu_reshape_and_cache",
    "_npu_reshape_and_cache_siso",
    "get_profile",
    "infer_shape",
    "npu_fused_floyd_attention",
    "npu_fused_floyd_attention_backward",
    "npu_lightning_indexer",
    "npu_ring_attention_update",
    "npu_rope_quant_kvcache",
    "rope_quant_kvcache",
    "set_profile",
    "tiling",
]
