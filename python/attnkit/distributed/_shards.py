"""Zigzag shards: of 2 W equal chunks, rank r holds chunk r and chunk r from the end.

Under a causal mask an early chunk has little work and a late one much, so every rank gets the same.
"""

from typing import Any

import torch

from attnkit.distributed._ranks import Group, Ranks, describe


def _check_length(ranks: Ranks, x: torch.Tensor, multiple: int) -> None:
    with ranks.agreement() as claims:
        claims.append(describe("x", x))
        if x.ndim < 2:
            raise ValueError(f"x has shape {list(x.shape)}, but needs its tokens along axis 1")
        if ranks.size > 1 and x.shape[1] % multiple:
            raise ValueError(
                f"x has {x.shape[1]} tokens, but {ranks.size} ranks need a multiple of {multiple}"
            )


def _own_chunks(ranks: Ranks, x: torch.Tensor) -> torch.Tensor:
    chunks = x.tensor_split(2 * ranks.size, 1)
    return torch.cat([chunks[ranks.rank], chunks[-1 - ranks.rank]], 1)


def shard(x: torch.Tensor, group: Group = None) -> torch.Tensor:
    """This rank's share of axis 1, whose length is a multiple of twice the number of ranks."""
    ranks = Ranks("shard", group)
    _check_length(ranks, x, 2 * ranks.size)
    return _own_chunks(ranks, x)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, ranks: Ranks) -> torch.Tensor:
        ctx.ranks = ranks
        early, late = zip(*(part.tensor_split(2, 1) for part in ranks.gather(x)), strict=True)
        return torch.cat([*early, *reversed(late)], 1)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _own_chunks(ctx.ranks, gradient), None


def unshard(x: torch.Tensor, group: Group = None) -> torch.Tensor:
    """The whole sequence, on every rank. Its gradient is that of one loss which every rank computes alike."""
    ranks = Ranks("unshard", group)
    _check_length(ranks, x, 2)
    whole: torch.Tensor = _Unshard.apply(x, ranks)
    return whole
