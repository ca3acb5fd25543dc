"""Attention in plain PyTorch, for the calls that no fused kernel serves."""

import torch
from transformers.utils.output_capturing import _active_collector

from attnkit._core import MAX_HEAD_SIZE
from attnkit.hf._cache.store import KERNEL_DTYPES


def wants_weights(arguments: dict[str, object]) -> bool:
    """Most models collect attention weights with hooks, and some do not pass ``output_attentions`` on."""
    if arguments.get("output_attentions"):
        return True
    if torch.compiler.is_compiling() and not _active_collector.compiling:
        return False
    collected = _active_collector.get()
    return bool(collected) and any(name.endswith("attentions") for name in collected)


def obstacle_to_fusing(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str:
    if value.dtype not in KERNEL_DTYPES:
        return f"no kernel takes {value.dtype}"
    if (
        not query.ndim == key.ndim == value.ndim == 4
        or query.shape[1] % key.shape[1]
        or key.shape[1] != value.shape[1]
    ):
        return "its tensors are not [B, H, L, D] with grouped heads"
    if max(query.shape[3], value.shape[3]) > MAX_HEAD_SIZE:
        return f"its heads have more than {MAX_HEAD_SIZE} channels"
    return ""


def attend_unfused(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float | None,
    softcap: float | None,
    sinks: torch.Tensor | None,
    dropout: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the results [B, L, H, Dv] and the weights [B, H, Lq, Lk]. A sink is one more score of a row."""
    if query.ndim == 4 and query.shape[1] > key.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
            if mask.dtype == torch.bool
            else scores + mask
        )
    keys = scores.shape[-1]
    if sinks is not None:
        scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))[..., :keys].to(value.dtype)
    weights = torch.nn.functional.dropout(weights, dropout)
    return (weights @ value).transpose(1, 2).contiguous(), weights
