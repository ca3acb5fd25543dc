"""A forward pass for attention modules of Llama's shape, in which one call rotates and stores.

transformers' rotation takes sixteen PyTorch calls a layer, and there is no hook that could replace it.
"""

from typing import Any

import torch

from attnkit.hf._attention import IMPLEMENTATION, refuse_inexact
from attnkit.hf._cache import PagedCache
from attnkit.hf._masks import visibility_of

ROTARY_MODULES = tuple(
    f"{family}Attention"
    for family in ("Gemma", "Gemma2", "Gemma3", "Granite", "Llama", "Mistral", "Qwen2", "Qwen3")
)


def rotary_forward(module: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    cache: Any = kwargs.get("cache")
    if (
        args
        or not isinstance(cache, PagedCache)
        or module.training
        or torch.is_grad_enabled()
        or module.config._attn_implementation != IMPLEMENTATION
    ):
        return type(module).forward(module, hidden_states, *args, **kwargs)
    refuse_inexact(0, kwargs)
    batch, tokens, _ = hidden_states.shape
    heads = (batch * tokens, -1, module.head_dim)
    query = module.q_proj(hidden_states).view(heads)
    key = module.k_proj(hidden_states).view(heads)
    value = module.v_proj(hidden_states).view(heads)
    if "q_norm" in module._modules:
        query, key = module.q_norm(query).to(value.dtype), module.k_norm(key).to(value.dtype)

    layer: Any = cache.layers[module.layer_idx]
    pages = layer.advance((batch, key.shape[1], tokens, module.head_dim), module.head_dim, value.dtype)
    cos, sin = (_per_token(x, batch, tokens) for x in kwargs["position_embeddings"])
    query = pages.rotate_and_write(query, key, value, cos, sin)
    visibility = visibility_of(kwargs.get("attention_mask"), module.is_causal, None)
    # Gemma 3 has the setting too, but does not apply it.
    softcap = module.attn_logit_softcapping if type(module).__name__ == "Gemma2Attention" else None
    out = pages.attend(query, visibility, scale=module.scaling, softcap=softcap)
    return module.o_proj(out.view(batch, tokens, -1)), None


def _per_token(angles: torch.Tensor, batch: int, tokens: int) -> torch.Tensor:
    """From [B or 1, L, R] to [B * L, R]."""
    return (angles if angles.shape[0] == batch else angles.expand(batch, -1, -1)).reshape(batch * tokens, -1)
