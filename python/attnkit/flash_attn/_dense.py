"""Dense attention with FlashAttention's results, for batched and for packed sequences."""

from typing import Any

import torch
from torch import Tensor

from attnkit._errors import check_number
from attnkit._ops.seeds import draw_seed
from attnkit._ops.training import dense_attention
from attnkit.flash_attn._arguments import heads_first

_BLOCK = 128  # FlashAttention rounds both lengths of S_dmask up to this


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    options: dict[str, Any],
    return_attn_probs: bool,
    sizes: tuple[int, int, int],
) -> Any:
    """``options`` are keywords of :func:`attnkit.attention`. ``sizes`` are S_dmask's B, Lq and Lk."""
    if torch._C._is_any_autocast_enabled() and q.device.type != "meta":
        with torch.autocast(q.device.type, enabled=False):  # FlashAttention keeps its operands' dtype
            return _attend(q, k, v, dropout_p, options, return_attn_probs, sizes)
    return _attend(q, k, v, dropout_p, options, return_attn_probs, sizes)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    options: dict[str, Any],
    return_attn_probs: bool,
    sizes: tuple[int, int, int],
) -> Any:
    check_number("flash_attn: dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"flash_attn: dropout_p is {dropout_p}, but needs to be from 0 to 1")
    seed = draw_seed(q) if dropout_p > 0 else None
    if not return_attn_probs:
        return dense_attention(q, k, v, dropout=dropout_p, seed=seed, **options)
    out, lse = dense_attention(q, k, v, dropout=dropout_p, seed=seed, return_lse=True, **options)
    if seed is None:
        return out, heads_first(lse), q.new_empty(0)
    weights = _signed_weights(q.detach(), k.detach(), lse.detach(), dropout_p, seed, options, sizes)
    return out, heads_first(lse), weights


def _signed_weights(
    q: Tensor,
    k: Tensor,
    lse: Tensor,
    dropout_p: float,
    seed: Tensor,
    options: dict[str, Any],
    sizes: tuple[int, int, int],
) -> Tensor:
    """S_dmask [B, Hq, Lq, Lk]: the softmax, negated where dropout dropped it.

    The kernel stores no weights, but its result over one-hot values is the weights. A mask shows it one block
    of keys at a time, so the pattern is the kernel's own.
    """
    batch = sizes[0]
    rows, columns = ((int(length) + _BLOCK - 1) // _BLOCK * _BLOCK for length in sizes[1:])
    sequences, query_positions = _places(q, options.get("cu_seqlens_q"))
    _, key_positions = _places(k, options.get("cu_seqlens_k"))
    one_hot = torch.eye(_BLOCK, device=k.device)[key_positions % _BLOCK, None].expand(*k.shape[:-1], -1)
    blocks = torch.arange(k.shape[-3], device=k.device) // _BLOCK
    # A dropped weight that underflows still has to be negative.
    least = torch.finfo(q.dtype).tiny * (torch.finfo(q.dtype).eps if q.dtype == torch.float16 else 1)
    operands = q.float(), k.float(), one_hot
    parts = []
    for block in range(columns // _BLOCK):
        shares, block_lse = dense_attention(*operands, mask=blocks == block, return_lse=True, **options)
        kept = dense_attention(*operands, mask=blocks == block, dropout=dropout_p, seed=seed, **options) != 0
        weights = shares * (block_lse - lse).exp().masked_fill(block_lse.isneginf(), 0)[..., None]
        parts.append(torch.where(kept | (shares == 0), weights, -weights.clamp(min=least)).to(q.dtype))
    # Any padding after the last packed sequence goes to a spare row, which is cut off.
    signed = q.new_zeros(batch, rows + 1, q.shape[-2], columns)
    if parts and batch:
        places = sequences.clamp(max=batch - 1), query_positions.where(sequences < batch, rows)
        signed[places] = torch.cat(parts, -1)
    return signed[:, :rows].transpose(1, 2).contiguous()


def _places(tokens: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its position there."""
    numbers = torch.arange(tokens.shape[-3], device=tokens.device)
    if starts is None:
        return torch.arange(len(tokens), device=tokens.device)[:, None], numbers
    sequences = torch.searchsorted(starts.contiguous(), numbers, right=True) - 1
    return sequences, numbers - starts[sequences]
