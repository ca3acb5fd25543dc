"""What each back end tells vLLM that it can do."""

from typing import Any, ClassVar

from vllm.v1.attention.backend import AttentionType, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.kv_cache_interface import KVCacheLayout

from attnkit._vllm.caches import FP8_DTYPES
from attnkit._vllm.latent import LatentAttention, LatentStepBuilder, SparseAttention
from attnkit._vllm.standard import StandardAttention
from attnkit._vllm.steps import StepBuilder


class _Backend(CPUAttentionBackend):
    """Some of vLLM's models accept only subclasses of the back ends that they know."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_DTYPES]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # it has to be a member of vLLM's AttentionBackendEnum

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(1)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return []  # any

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.LBNHC

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        return kv_cache_dtype is None or kv_cache_dtype in cls.supported_kv_cache_dtypes


class StandardBackend(_Backend):
    @staticmethod
    def get_impl_cls() -> type:
        return StandardAttention

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class LatentBackend(_Backend):
    @staticmethod
    def get_impl_cls() -> type:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type:
        return LatentStepBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return bool(attn_type == AttentionType.DECODER)


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return SparseAttention

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return False

    @classmethod
    def supports_non_causal(cls) -> bool:
        return False


class IndexerBackend(_Backend):
    """For the indexer's cache, which needs a step's tables and has no attention layer."""
