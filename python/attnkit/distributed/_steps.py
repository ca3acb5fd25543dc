"""What a rank computes in each step of ring attention, given whose keys and values it then holds.

Under causality a lower rank's early chunk lies before both of ours, and its late chunk after them. A higher
rank's two chunks lie between ours. So only a rank's own keys need a causal mask.
"""

from typing import Any, NamedTuple, TypeAlias

import torch

from attnkit.distributed._packing import Packing, interleave

_ALL = slice(None)


class Step(NamedTuple):
    """One call of dense attention."""

    queries: tuple[slice, ...]  # indexes this rank's shard
    keys: tuple[slice, ...]  # indexes the message that holds the visiting shard
    options: dict[str, Any]


class BatchedSteps:
    def __init__(self, rank: int, causal: bool, key: torch.Tensor) -> None:
        self._rank, self._causal, self._half = rank, causal, key.shape[1] // 2
        self.message_shape = tuple(key.shape[:-1])  # without the channels

    def at(self, owner: int) -> Step:
        if not self._causal or owner == self._rank:
            return Step((_ALL,), (_ALL,), {"causal": self._causal})
        if owner < self._rank:
            return Step((_ALL,), (_ALL, slice(self._half)), {})
        return Step((_ALL, slice(self._half, None)), (_ALL,), {})


class PackedSteps:
    """A step leaves chunks out without copying the rest: it pairs them with empty sequences."""

    def __init__(self, rank: int, causal: bool, key: torch.Tensor, queries: Packing, keys: Packing) -> None:
        self._rank, self._causal, self._queries, self._keys = rank, causal, queries, keys
        self.message_shape = (keys.tokens_of(0), key.shape[1])  # every message has room for the longest shard

    def at(self, owner: int) -> Step:
        queries, keys = self._queries.starts_in(self._rank), self._keys.starts_in(owner)
        if self._causal and owner < self._rank:
            queries, keys = interleave(queries, queries[1:]), self._keys.chunks_in(owner)
        elif self._causal and owner > self._rank:
            queries, keys = self._queries.chunks_in(self._rank), interleave(keys, keys[:-1])
        causal = self._causal and owner == self._rank
        options = {"causal": causal, "cu_seqlens_q": queries, "cu_seqlens_k": keys}
        return Step((_ALL,), (slice(self._keys.tokens_of(owner)),), options)


Steps: TypeAlias = BatchedSteps | PackedSteps
