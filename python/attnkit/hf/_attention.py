"""The attention function and the mask function that transformers calls."""

import warnings
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

import attnkit
from attnkit.hf._cache import LayerPages, token_rows


def make_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    allow_is_causal_skip: bool = True,
    **others: Any,
) -> torch.Tensor | None:
    """SDPA's boolean mask [B, 1, Lq, Lk], or None where causality says it all."""
    # A static cache has unused slots after the queries, where our causal alignment would be wrong.
    causal = allow_is_causal_skip and bool(q_offset + q_length == kv_offset + kv_length)
    sizes: dict[str, Any] = {
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
    }
    mask: Any = sdpa_mask(**sizes, allow_is_causal_skip=causal, **others)
    if mask is None:
        return None
    dense: torch.Tensor = mask.contiguous()  # once, so that each layer's reshaping is a view
    dense.__dict__["hides_the_future"] = causal  # so those keys can be skipped
    return dense


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if others.get("output_attentions"):
        warnings.warn(
            "attnkit gives no attention weights: output_attentions needs eager attention", stacklevel=2
        )
    paged = isinstance(key, LayerPages)
    if not paged and (dropout or any(x.requires_grad for x in (query, key, value))):
        # paged_attention has neither dropout nor a gradient.
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout, scaling, is_causal, **others
        )
    if dropout:
        raise ValueError(
            f"hf: the attention has dropout {dropout}, but a PagedCache needs none: call model.eval()"
        )

    # Under autocast the rotated query and key are still fp32, and the values already are not.
    query = query if query.dtype == value.dtype else query.to(value.dtype)
    batch, heads, tokens, _ = query.shape
    options: dict[str, Any] = {"scale": scaling}
    if attention_mask is None:
        options["causal"] = getattr(module, "is_causal", True) if is_causal is None else is_causal
    else:
        options["causal"] = getattr(attention_mask, "hides_the_future", False)
        options["mask"] = token_rows(attention_mask.expand(batch, -1, tokens, -1))
    if paged:
        out = key.pool.attend(key.layer, key.step, token_rows(query), **options)
    else:
        # Each sequence's contiguous keys are one page.
        caches = (key.to(value.dtype).transpose(1, 2), value.transpose(1, 2))
        lengths = torch.full((batch,), key.shape[2])
        options["query_lens"] = torch.full((batch,), tokens)
        out = attnkit.paged_attention(
            token_rows(query), *caches, torch.arange(batch)[:, None], lengths, **options
        )
    return out.view(batch, tokens, heads, -1), None
