"""Zigzag shards: of a sequence's 2 W chunks, rank r holds chunk r and chunk r from the end.

Under a causal mask an early chunk has little work and a late one much, so every rank gets the same.
"""

from typing import Any

import torch

from attnkit.distributed._packing import Packing
from attnkit.distributed._ranks import Group, Ranks, describe


def _check_batch(ranks: Ranks, x: torch.Tensor, multiple: int) -> None:
    if x.ndim < 2:
        raise ValueError(f"x has shape {list(x.shape)}, but needs its tokens along axis 1")
    if ranks.size > 1 and x.shape[1] % multiple:
        raise ValueError(f"x has {x.shape[1]} tokens, but {ranks.size} ranks need a multiple of {multiple}")


def _own_chunks(ranks: Ranks, x: torch.Tensor, packing: Packing | None) -> torch.Tensor:
    if packing:
        return x[packing.indices_of(ranks.rank)]
    chunks = x.tensor_split(2 * ranks.size, 1)
    return torch.cat([chunks[ranks.rank], chunks[-1 - ranks.rank]], 1)


def _shard(ranks: Ranks, x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> torch.Tensor:
    packing = None
    with ranks.agreement() as claims:
        claims.append(describe("x", x))
        if cu_seqlens is None:
            _check_batch(ranks, x, 2 * ranks.size)
        else:
            packing = Packing("cu_seqlens", cu_seqlens, ranks.size, x.device)
            claims.append(f"cu_seqlens={packing.values}")
            if x.ndim == 0 or len(x) != packing.tokens:
                raise ValueError(
                    f"x has shape {list(x.shape)}, but needs the {packing.tokens} tokens of cu_seqlens "
                    "along axis 0"
                )
    return _own_chunks(ranks, x, packing)


def shard(x: torch.Tensor, group: Group = None, *, cu_seqlens: torch.Tensor | None = None) -> torch.Tensor:
    """This rank's share of the tokens.

    Args:
        x: [B, L, ...], where L is a multiple of twice the number of ranks. Or [T, ...], if packed.
        cu_seqlens: [B + 1]. The cumulative lengths of packed sequences, which may have any length.
    """
    ranks = Ranks("shard", group)
    return ranks.uncompiled(_shard)(ranks, x, cu_seqlens)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, ranks: Ranks, packing: Packing | None) -> torch.Tensor:
        ctx.ranks, ctx.packing = ranks, packing
        if not packing:
            early, late = ranks.gather(x).tensor_split(2, 2)
            return torch.cat([*early, *reversed(late.unbind())], 1)
        padding = x.new_zeros((packing.tokens_of(0) - len(x), *x.shape[1:]))
        parts = ranks.gather(torch.cat([x, padding]))
        places = torch.empty(packing.tokens, dtype=torch.int64, device=x.device)
        for rank in range(ranks.size):
            first = rank * parts.shape[1]
            places[packing.indices_of(rank)] = torch.arange(
                first, first + packing.tokens_of(rank), device=x.device
            )
        return parts.flatten(0, 1)[places]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return _own_chunks(ctx.ranks, gradient, ctx.packing), None, None


def _unshard(ranks: Ranks, x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> torch.Tensor:
    packing = None
    with ranks.agreement() as claims:
        claims += [describe("x", x, packed=cu_seqlens is not None), ranks.check_device("x", x)]
        if cu_seqlens is None:
            _check_batch(ranks, x, 2)
        else:
            packing = Packing("cu_seqlens", cu_seqlens, ranks.size, x.device)
            packing.check_shard("x", x, ranks.rank)
            claims.append(f"cu_seqlens={packing.values}")
    whole: torch.Tensor = _Unshard.apply(x, ranks, packing)
    return whole


def unshard(x: torch.Tensor, group: Group = None, *, cu_seqlens: torch.Tensor | None = None) -> torch.Tensor:
    """Undoes :func:`shard`, on every rank. Its gradient is that of one loss which every rank computes alike.

    Args:
        cu_seqlens: [B + 1]. What :func:`shard` was given: the cumulative lengths of the whole sequences.
    """
    ranks = Ranks("unshard", group)
    return ranks.uncompiled(_unshard)(ranks, x, cu_seqlens)
