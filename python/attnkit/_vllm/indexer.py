"""DeepSeek-V3.2's indexer, which chooses the keys that each token attends to."""

import sys
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.utils.torch_utils import direct_register_custom_op

import attnkit
from attnkit._vllm.caches import FP8_DTYPES
from attnkit._vllm.steps import Step, call_kernel, rows

_MODEL_MODULE = "vllm.model_executor.models.deepseek_v2"
_SCALE_BYTES = 4


class LatentAttentionWithIndexer(MultiHeadLatentAttentionWrapper):
    """vLLM's module around an MLA layer. It is the first that a plug-in can reach which holds the indexer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        modules = options["mla_modules"] if "mla_modules" in options else arguments[8]
        indexer = modules.indexer
        has_known_indexer = type(indexer).__module__ == _MODEL_MODULE
        if has_known_indexer:
            indexer.indexer_op = KeySelector(indexer)
            vars(sys.modules[_MODEL_MODULE])["per_token_group_quant_fp8"] = _unquantised
        super().__init__(*arguments, **options)
        if has_known_indexer:
            self.mla_attn.register_forward_pre_hook(indexer.indexer_op.before_attention)


def _unquantised(query: torch.Tensor, group_size: int, **format: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """In place of vLLM's rounding of the indexer's queries to fp8, which only a GPU's kernel needs."""
    return query, query.new_ones(query.shape[0], 1, dtype=torch.float32)


class KeySelector(torch.nn.Module):
    """In place of vLLM's ``SparseAttnIndexer``. It writes its choice to ``topk_indices_buffer``."""

    def __init__(self, indexer: Any) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self._head_size: int = indexer.head_dim
        self._indices: torch.Tensor = indexer.topk_indices_buffer
        self._name: str = indexer.k_cache.prefix
        self._is_fp8 = _stores_fp8(config)
        self._ticket = torch.zeros((), dtype=config.model_config.dtype)
        # vLLM allocates the cache from these. A row of fp8 codes ends with its scale.
        cache = indexer.k_cache
        cache.head_dim = self._head_size + _SCALE_BYTES * self._is_fp8
        cache.dtype = torch.uint8 if self._is_fp8 else config.model_config.dtype
        cache.get_attn_backend = lambda: resolve_obj_by_qualname("attnkit._vllm.backends.IndexerBackend")
        cache.select_keys = self._select

    def forward(
        self, hidden_states: torch.Tensor, query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        torch.ops.vllm.attnkit_select_keys(query, key, weights, self._ticket, self._name)
        return self._indices

    def before_attention(self, layer: torch.nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """A compiler cannot see that attention reads the choice, and could run it before the indexer.

        So the indexer claims to write the ticket, which stays 0, and attention's input has it added.
        """
        query, latent, rotated_key = arguments
        return (query, latent, rotated_key + self._ticket) if torch.compiler.is_compiling() else arguments

    def _select(
        self, step: Step, cache: torch.Tensor, query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor
    ) -> None:
        keys, scale = cache.unsqueeze(2), None
        if self._is_fp8:
            scale = keys[..., self._head_size :].view(torch.float32)
            keys = keys[..., : self._head_size].view(torch.float8_e4m3fn)
        tokens, top_k = slice(0, step.num_actual_tokens), self._indices.shape[1]
        call_kernel(
            attnkit.write_kv_cache,
            key[tokens, None],
            None,
            keys,
            None,
            step.slot_mapping[tokens],
            key_scale=scale,
        )
        if step.max_seq_len <= top_k:
            # Attention takes every key without looking, but a draft model's later steps may reuse the choice.
            position = torch.arange(tokens.stop) + (
                step.seq_lens - step.query_start_loc[1:]
            ).repeat_interleave(step.query_lens)
            every_key = torch.arange(top_k, dtype=torch.int32)
            self._indices[tokens] = torch.where(every_key <= position[:, None], every_key, -1)
            return
        for run in step.runs:
            arrays = rows(query, run.tokens), keys, rows(weights, run.tokens)
            kind = query.shape, keys.dtype
            chosen = run.call(attnkit.lightning_indexer, kind, *arrays, top_k=top_k, key_scale=scale)
            self._indices[run.tokens] = chosen[:, 0]


def _stores_fp8(config: Any) -> bool:
    attention, dtype = config.attention_config, config.model_config.dtype
    if attention.indexer_logits_dtype == "bfloat16":
        raise ValueError("attnkit: indexer_logits_dtype is bfloat16, but needs to be float32 or auto")
    if attention.indexer_kv_dtype == "auto":
        return config.cache_config.cache_dtype in FP8_DTYPES
    if attention.indexer_kv_dtype == "fp8" or (attention.indexer_kv_dtype, dtype) == ("bf16", torch.bfloat16):
        return bool(attention.indexer_kv_dtype == "fp8")
    raise ValueError(
        f"attnkit: indexer_kv_dtype is {attention.indexer_kv_dtype}, but needs to be auto, fp8, or the "
        f"model's {dtype}"
    )


def _select_keys(
    query: torch.Tensor, key: torch.Tensor, weights: torch.Tensor, ticket: torch.Tensor, cache_name: str
) -> None:
    context = get_forward_context()
    if context.attn_metadata is not None:  # None while vLLM warms up
        cache = context.no_compile_layers[cache_name]
        cache.select_keys(context.attn_metadata[cache_name], cache.kv_cache, query, key, weights)


# An operator is opaque to the compiler, so each call finds the step anew.
direct_register_custom_op(
    "attnkit_select_keys", _select_keys, mutates_args=["ticket"], fake_impl=lambda *arguments: None
)
