"""A drop-in for the attention of the package ``floydnet``, which never stores the cubic scores."""

import numbers

import torch

from attnkit._arrays import autocast
from attnkit._ops import training_operators
from attnkit._ops.seeds import draw_seed

__all__ = ["pivotal_attention"]

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.bool)


def pivotal_attention(
    q_ik: torch.Tensor,
    k_ij: torch.Tensor,
    k_jk: torch.Tensor,
    v_ij: torch.Tensor,
    v_jk: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    inf: float = 1e9,
    softmax_cap: float = -1,
) -> torch.Tensor:
    """:func:`attnkit.floyd_attention` with FloydNet's conventions, in which j is the pivot.

    Args:
        attn_mask: broadcasts to [B, H, i, k, j]. True **excludes**, and makes the score ``-inf``; any other
            dtype is added to the score, and gets a gradient if it needs one.
        dropout: the chance that a weight is dropped. Each call draws one seed from PyTorch's generator.
        inf: finite by default, so that a pair whose pivots are all excluded gets their plain mean.
        softmax_cap: the softcap, if above 0.
    """
    for name, number in ("dropout", dropout), ("inf", inf), ("softmax_cap", softmax_cap):
        if not isinstance(number, (numbers.Real, torch.Tensor)):
            raise TypeError(
                f"pivotal_attention: {name} has type {type(number).__name__}, but needs to be a number"
            )
    excludes = isinstance(attn_mask, torch.Tensor) and attn_mask.dtype == torch.bool
    if (
        isinstance(attn_mask, torch.Tensor)
        and attn_mask.dtype not in _KERNEL_DTYPES
        and not attn_mask.is_complex()
    ):
        attn_mask = attn_mask.float()
    q_ik, k_ij, v_ij, k_jk, v_jk = autocast(q_ik, k_ij, v_ij, k_jk, v_jk)
    out: torch.Tensor = training_operators.floyd_attention(
        query=q_ik,
        key1=k_ij,
        value1=v_ij,
        key2=k_jk,
        value2=v_jk,
        mask=attn_mask,
        scale=scale,
        softcap=softmax_cap if softmax_cap > 0 else None,
        excluded_score=-inf if excludes else None,
        dropout=max(dropout, 0.0),
        seed=draw_seed(q_ik) if dropout > 0 else None,
    ).out
    return out
