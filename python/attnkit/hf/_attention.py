"""The attention function that transformers calls."""

from typing import Any

import torch

import attnkit
from attnkit.hf._masks import Visibility, visibility_of
from attnkit.hf._pages import Pages, token_rows

IMPLEMENTATION = "attnkit"


def refuse_inexact(dropout: float, arguments: dict[str, Any]) -> None:
    if dropout:
        raise ValueError(
            f"hf: the attention has dropout {dropout}, which attnkit does not compute: call model.eval(), "
            "load the model with an attention dropout of 0, or call attnkit.hf.disable(model)"
        )
    if arguments.get("output_attentions"):
        raise ValueError(
            "hf: output_attentions is set, but fused attention never forms the weights: "
            "call attnkit.hf.disable(model), and use eager attention"
        )
    if arguments.get("position_bias") is not None:
        raise ValueError("hf: the attention has a position_bias, which attnkit does not apply")


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: Visibility | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """From queries [B, H, L, D] to results [B, L, H, Dv]. ``key`` and ``value`` are tensors, or one Pages."""
    refuse_inexact(dropout, others)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    visibility = visibility_of(attention_mask, causal, sliding_window)
    # Under autocast the rotated query and key are still fp32, and the values already are not.
    dtype = value.dtype
    query = query if query.dtype == dtype else query.to(dtype)
    if isinstance(key, Pages):
        out = key.attend(token_rows(query), visibility, scale=scaling, softcap=softcap, sinks=s_aux)
        return out.view(query.shape[0], -1, *out.shape[1:]), None
    out = attnkit.attention(
        query.transpose(1, 2),
        key.to(dtype).transpose(1, 2),
        value.transpose(1, 2),
        causal=visibility.causal,
        window=visibility.window,
        mask=visibility.mask,
        scale=scaling,
        softcap=softcap,
        sinks=s_aux,
    )
    return out, None
