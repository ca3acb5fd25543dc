"""The functions for packed sequences: one follows another, and cumulative lengths say where each starts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnkit._errors import raising_argument_errors
from attnkit._ops.serving import paged_attention
from attnkit.flash_attn._arguments import (
    as_integer,
    check_indices,
    check_shape,
    heads_first,
    is_readable,
    score_options,
)
from attnkit.flash_attn._dense import attend


@raising_argument_errors
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """:func:`flash_attn_func` for each of B packed sequences.

    Args:
        q: [Tq, Hq, D].
        k, v: [Tk, Hkv, D], or with ``block_table`` P pages of S slots, [P, S, Hkv, D].
        cu_seqlens_q, cu_seqlens_k: [B + 1], rising from 0. Tokens past the last entry are padding, whose
            results and gradients are 0.
        max_seqlen_q, max_seqlen_k: at least the longest lengths. They size S_dmask, and with ``block_table``
            ``max_seqlen_k`` sizes the workspace on a GPU.
        block_table: [B, W], each sequence's pages. There is then no dropout and no gradient.

    Returns:
        out [Tq, Hq, D], or with ``return_attn_probs`` that, the fp32 log-sum-exp [Hq, Tq] and S_dmask.
    """
    check_shape("q", q, "Tq", "Hq", "D")
    check_indices("cu_seqlens_q", cu_seqlens_q, "B + 1")
    check_indices("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
    batch = cu_seqlens_q.shape[0] - 1
    if batch < 0:
        raise ValueError("flash_attn: cu_seqlens_q is empty, but needs to start with 0")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None:
        if dropout_p != 0:
            raise ValueError(f"flash_attn: dropout_p is {dropout_p}, but needs to be 0 with block_table")
        options["max_context_len"] = as_integer("max_seqlen_k", max_seqlen_k)
        _check_longest("max_seqlen_k", max_seqlen_k, cu_seqlens_k)
        return _attend_pages(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, options, return_attn_probs)

    check_shape("k", k, "Tk", "Hkv", q.shape[2])
    check_shape("v", v, *k.shape[:2], "Dv")
    if return_attn_probs and dropout_p > 0:
        _check_longest("max_seqlen_q", max_seqlen_q, cu_seqlens_q)
        _check_longest("max_seqlen_k", max_seqlen_k, cu_seqlens_k)
    if _may_have_padding(q, cu_seqlens_q) or _may_have_padding(k, cu_seqlens_k):
        # The padding becomes two sequences that cost nothing: queries without keys, and keys without queries.
        cu_seqlens_q = torch.cat([cu_seqlens_q, cu_seqlens_q.new_full((2,), q.shape[0])])
        cu_seqlens_k = torch.cat([cu_seqlens_k, cu_seqlens_k[-1:], cu_seqlens_k.new_full((1,), k.shape[0])])
        options["alibi_slopes"] = _with_more_sequences(alibi_slopes, 2)
    options["cu_seqlens_q"], options["cu_seqlens_k"] = cu_seqlens_q, cu_seqlens_k
    return attend(q, k, v, dropout_p, options, return_attn_probs, (batch, max_seqlen_q, max_seqlen_k))


@raising_argument_errors
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`flash_attn_varlen_func` with the keys and values in one tensor, ``kv`` [Tk, 2, Hkv, D]."""
    check_shape("kv", kv, "Tk", 2, "Hkv", "D")
    k, v = kv.unbind(1)
    operands = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(
        *operands,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


@raising_argument_errors
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """:func:`flash_attn_varlen_func` with all three operands in one tensor, ``qkv`` [T, 3, H, D]."""
    check_shape("qkv", qkv, "T", 3, "H", "D")
    q, k, v = qkv.unbind(1)
    operands = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(
        *operands,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def _attend_pages(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    block_table: Tensor,
    options: dict[str, Any],
    return_attn_probs: bool,
) -> Any:
    check_indices("block_table", block_table, cu_seqlens_q.shape[0] - 1, "W")
    query_lens, key_lens = cu_seqlens_q.diff(), cu_seqlens_k.diff()
    if _may_have_padding(q, cu_seqlens_q):  # it becomes a sequence without keys
        query_lens = torch.cat([query_lens, q.shape[0] - cu_seqlens_q[-1:]])
        key_lens, block_table = pad(key_lens, (0, 1)), pad(block_table, (0, 0, 0, 1))
        options["alibi_slopes"] = _with_more_sequences(options["alibi_slopes"], 1)
    results = paged_attention(
        q, k, v, block_table, key_lens, query_lens=query_lens, return_lse=return_attn_probs, **options
    )
    return (results[0], heads_first(results[1]), q.new_empty(0)) if return_attn_probs else results


def _may_have_padding(tokens: Tensor, starts: Tensor) -> bool:
    return not is_readable(starts) or int(starts[-1]) < tokens.shape[0]


def _with_more_sequences(slopes: Tensor | None, count: int) -> Tensor | None:
    return pad(slopes, (0, 0, 0, count)) if slopes is not None and slopes.ndim == 2 else slopes


def _check_longest(name: str, longest: int, starts: Tensor) -> None:
    if is_readable(starts) and (found := max(starts.diff().tolist(), default=0)) > longest:
        raise ValueError(f"flash_attn: {name} is {longest}, but needs to be at least {found}")
