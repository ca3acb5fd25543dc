"""The functions for sequences of one length."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnkit._errors import raising_argument_errors
from attnkit.flash_attn._arguments import check_shape, score_options
from attnkit.flash_attn._dense import attend


@raising_argument_errors
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Dense attention. Query i stands at position ``p = Lk - Lq + i``, and a row that sees no key gives 0.

    Args:
        q: [B, Lq, Hq, D].
        k, v: [B, Lk, Hkv, D], where Hkv divides Hq.
        dropout_p: the chance that a weight is dropped. Each call draws one seed from PyTorch's generator.
        softmax_scale: 1 / sqrt(D) by default.
        causal: a query sees no key past p.
        window_size: (left, right). A query sees the keys from p - left to p + right; -1 is no limit.
        softcap: if above 0, scores become ``softcap * tanh(s / softcap)``.
        alibi_slopes: [Hq] or [B, Hq]. ``slope * |p - j|`` is taken from the score of key j.
        deterministic: asks that gradients repeat, which they always do.

    Returns:
        out [B, Lq, Hq, D], or with ``return_attn_probs`` that, the fp32 log-sum-exp [B, Hq, Lq] and S_dmask.
        S_dmask is empty without dropout. Otherwise it is the softmax [B, Hq, Lq, Lk], negated where it was
        dropped, with both lengths padded to a multiple of 128.
    """
    check_shape("q", q, "B", "Lq", "Hq", "D")
    check_shape("k", k, q.shape[0], "Lk", "Hkv", q.shape[3])
    check_shape("v", v, *k.shape[:3], "Dv")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    return attend(q, k, v, dropout_p, options, return_attn_probs, (q.shape[0], q.shape[1], k.shape[1]))


@raising_argument_errors
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`flash_attn_func` with the keys and values in one tensor, ``kv`` [B, Lk, 2, Hkv, D]."""
    check_shape("kv", kv, "B", "Lk", 2, "Hkv", "D")
    k, v = kv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


@raising_argument_errors
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`flash_attn_func` with all three operands in one tensor, ``qkv`` [B, L, 3, H, D]."""
    check_shape("qkv", qkv, "B", "L", 3, "H", "D")
    q, k, v = qkv.unbind(2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)
