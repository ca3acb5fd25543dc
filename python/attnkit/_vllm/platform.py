"""Makes vLLM's CPU platform choose our back ends, and lifts the limits that it sets for its own."""

import copy
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

import attnkit
from attnkit._vllm.indexer import LatentAttentionWithIndexer
from attnkit._vllm.media import attend_within_media

_BACKENDS = "attnkit._vllm.backends."
_logger = init_logger("vllm.attnkit")  # under vLLM's name, to reach its log


def install() -> None:
    # vLLM takes only one platform plug-in, so we extend whichever is in use, such as AMD's for Zen.
    base = type(current_platform)
    current_platform.__class__ = type(base.__name__, (_Platform, base), {})
    register_backend(AttentionBackendEnum.CUSTOM, _BACKENDS + "StandardBackend")
    # Registering a replacement would miss the subclasses, such as Whisper's.
    MMEncoderAttention._forward_sdpa = attend_within_media
    MultiHeadLatentAttentionWrapper.register_oot(LatentAttentionWithIndexer)


class _Platform:
    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if selected_backend not in (None, AttentionBackendEnum.CUSTOM):
            raise ValueError(
                f"attnkit: the attention back end is set to {selected_backend.name}, but ATTNKIT_VLLM asks "
                "for attnkit's. Drop one of the two"
            )
        layer = attn_selector_config
        path = _BACKENDS + (
            "SparseBackend" if layer.use_sparse else "LatentBackend" if layer.use_mla else "StandardBackend"
        )
        backend = resolve_obj_by_qualname(path)
        if reasons := backend.validate_configuration(**layer._asdict(), device_capability=None):
            raise ValueError(
                f"attnkit cannot run this model's attention: {'; '.join(reasons)}. Unset ATTNKIT_VLLM to run "
                f"vLLM's own kernels. The layer is {layer}"
            )
        _logger.info_once(
            "Attention runs on attnkit %s: %s, %s", attnkit.__version__, backend.__name__, attnkit.isa()
        )
        return path

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        model = vllm_config.model_config
        # For its own MLA kernel, vLLM would set pages of 16 and turn off chunked prefill and prefix caching.
        # DeepSeek-V4 brings its own attention, and keeps vLLM's rules.
        if model is not None and model.use_mla and model.hf_config.model_type != "deepseek_v4":
            vllm_config = copy.copy(vllm_config)  # its parts stay shared, and take the other updates
            vllm_config.model_config = _WithoutMla(model)
        super().check_and_update_config(vllm_config)  # type: ignore[misc]


class _WithoutMla:
    use_mla = False

    def __init__(self, model_config: Any) -> None:
        self._model_config = model_config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model_config, name)
