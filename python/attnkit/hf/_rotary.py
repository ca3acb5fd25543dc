"""A shortcut for attention modules of Llama's shape, in which one call rotates and stores.

transformers' rotation takes sixteen PyTorch calls a layer, and there is no hook that could replace it.
"""

from typing import Any, ClassVar, NamedTuple

import torch

from attnkit.hf._cache.layer import PagedLayer
from attnkit.hf._cache.paged_cache import PagedCache
from attnkit.hf._lazy import source_of
from attnkit.hf._paths import record
from attnkit.hf._shortcuts import Shortcut, cache_among
from attnkit.hf._visibility import visibility_of

_UPDATE = PagedCache.update


class _Variant(NamedTuple):
    # If the queries and keys are normalised: along which axis their heads lie at that point.
    norm_head_axis: int | None = None
    has_softcap: bool = False


class FusedRope(Shortcut):
    variants: ClassVar[dict[str, _Variant]] = {  # type: ignore[misc]
        "99fc52774065": _Variant(),  # Llama, Gemma, Granite
        "ec43b36b0a8b": _Variant(),  # Mistral
        "f26a8002cba5": _Variant(),  # Qwen2
        "f0b57568d2e1": _Variant(has_softcap=True),  # Gemma 2
        "3a69ee687c6c": _Variant(norm_head_axis=1),  # Gemma 3
        "7def306f808d": _Variant(norm_head_axis=2),  # Qwen3
    }

    def obstacle(self, module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> str:
        if torch.compiler.is_compiling():
            return "it is being compiled"
        cache = cache_among(arguments)
        if not isinstance(cache, PagedCache) or type(cache.layers[module.layer_idx]) is not PagedLayer:
            return "the fused rope needs a PagedCache"
        if type(cache).update is not _UPDATE or "update" in vars(cache):
            return "the cache has an update of its own"
        if not cache.layers[module.layer_idx].takes_pages(module.head_dim, hidden_states):
            return "the cache keeps this layer in tensors"
        if torch.is_grad_enabled():
            return "the fused rope has no gradient"
        mask = arguments.get("attention_mask")
        if arguments.get("cu_seq_lens_q") is not None or (
            source_of(mask) is None and getattr(mask, "ndim", 0) != 4
        ):
            return "the fused rope needs a mask of four axes, and one sequence a row"
        return ""

    def run(self, module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> Any:
        batch, tokens, _ = hidden_states.shape
        heads, variant = (batch, tokens, -1, module.head_dim), self.variant
        query, key = module.q_proj(hidden_states).view(heads), module.k_proj(hidden_states).view(heads)
        value = module.v_proj(hidden_states).view(heads).transpose(1, 2)
        if variant.norm_head_axis == 2:
            query, key = module.q_norm(query), module.k_norm(key)
        query, key = query.transpose(1, 2), key.transpose(1, 2)
        if variant.norm_head_axis == 1:
            query, key = module.q_norm(query), module.k_norm(key)
        if query.dtype != value.dtype or key.dtype != value.dtype:
            query, key = query.to(value.dtype), key.to(value.dtype)

        cache = cache_among(arguments)
        layer, cache._has_changed = cache.layers[module.layer_idx], True
        pages = layer.begin_step(key, value)
        query = pages.rotate_and_write(query, key, value, *arguments["position_embeddings"])
        layer.end_step(pages)
        record(module, "fused rope")
        visibility = visibility_of(module, arguments["attention_mask"], tokens, pages.length, arguments)
        softcap = module.attn_logit_softcapping if variant.has_softcap else None
        out = pages.attend(query, visibility, module.scaling, softcap)
        return module.o_proj(out.view(batch, tokens, -1)), None
