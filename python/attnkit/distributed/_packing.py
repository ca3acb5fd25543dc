"""Where the tokens of packed sequences lie, once each sequence is cut into zigzag shards.

A sequence has 2 W chunks for W ranks, whose sizes differ by at most one token. To size them, all the packed
tokens are counted off in turns of 2 W. Turn r enlarges rank r's early chunk of the token's sequence, and turn
W + r its late one. As the count runs on from one sequence to the next, the shards too differ by at most one
token, however short the sequences are.
"""

from typing import Any

import torch

from attnkit.distributed._ranks import check_tensor, value_of


def interleave(starts: torch.Tensor, cuts: torch.Tensor) -> torch.Tensor:
    """The cumulative lengths [2 B + 1] of B sequences that are each cut in two."""
    return torch.cat([torch.stack([starts[:-1], cuts], 1).flatten(), starts[-1:]])


def _checked_on_host(name: str, cu_seqlens: Any) -> torch.Tensor:
    check_tensor(name, cu_seqlens)
    if cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} has dtype {cu_seqlens.dtype}, but needs int32 or int64")
    if cu_seqlens.ndim != 1 or not len(cu_seqlens):
        raise ValueError(f"{name} has shape {list(cu_seqlens.shape)}, but needs [B + 1]")
    # A copy, since the backward pass needs these values whatever the caller does to its own.
    starts: torch.Tensor = cu_seqlens.to("cpu", torch.int64, copy=True)
    if starts[0] != 0:
        raise ValueError(f"{name}[0] is {int(starts[0])}, but needs to be 0")
    if len(falls := (starts[1:] < starts[:-1]).nonzero()):
        index = int(falls[0]) + 1
        raise ValueError(
            f"{name}[{index}] is {int(starts[index])}, but needs to be at least the {int(starts[index - 1])} "
            "before it: it holds cumulative lengths"
        )
    return starts


class Packing:
    """The shards of the whole sequences that ``cu_seqlens`` describes. Its tensors are on ``device``."""

    def __init__(self, name: str, cu_seqlens: Any, rank_count: int, device: torch.device) -> None:
        starts = _checked_on_host(name, cu_seqlens)
        self.name, self.values = name, value_of(starts)
        self.sequences, self.tokens = len(starts) - 1, int(starts[-1])
        self._starts, self._rank_count = starts.to(device), rank_count

    def tokens_of(self, rank: int) -> int:
        """The first rank's shard is never shorter than another."""
        return (self.tokens + self._rank_count - 1 - rank) // self._rank_count

    def check_shard(self, name: str, x: torch.Tensor, rank: int) -> None:
        if x.ndim == 0 or len(x) != self.tokens_of(rank):
            raise ValueError(
                f"{name} has shape {list(x.shape)}, but needs {self.tokens_of(rank)} tokens along axis 0: "
                f"rank {rank}'s share of the {self.tokens} in {self.name}, which describes whole sequences"
            )

    def starts_in(self, rank: int) -> torch.Tensor:
        """The cumulative lengths [B + 1] of the sequences in a rank's shard."""
        return (self._starts + (self._rank_count - 1 - rank)) // self._rank_count

    def chunks_in(self, rank: int) -> torch.Tensor:
        """The cumulative lengths [2 B + 1] of each sequence's early and late chunk in a rank's shard."""
        starts = self.starts_in(rank)
        return interleave(starts, starts[:-1] + self._tokens_in_turns(rank, rank + 1))

    def indices_of(self, rank: int) -> torch.Tensor:
        """For each token of a rank's shard, its index among all the packed tokens."""
        early = self._starts[:-1] + self._tokens_in_turns(0, rank)
        late = self._starts[1:] - self._tokens_in_turns(self._rank_count, self._rank_count + rank + 1)
        chunks, tokens = self.chunks_in(rank), self.tokens_of(rank)
        shifts = torch.stack([early, late], 1).flatten() - chunks[:-1]
        indices = torch.arange(tokens, device=chunks.device)
        return indices + shifts.repeat_interleave(chunks.diff(), output_size=tokens)

    def _tokens_in_turns(self, first: int, end: int) -> torch.Tensor:
        """How many of each sequence's tokens have a turn from ``first`` up to, but not including, ``end``."""
        turns = 2 * self._rank_count
        return (self._starts // turns * (end - first) + (self._starts % turns).clamp(first, end)).diff()
