"""Attention over a sequence that is cut across the ranks of a ``torch.distributed`` process group.

Every function here is a collective: all the ranks of the group call it, and an error on one is raised on all.
docs/distributed.md is the full reference.
"""

from attnkit.distributed._decode import context_parallel_decode
from attnkit.distributed._ring import ring_attention
from attnkit.distributed._shards import shard, unshard

__all__ = ["context_parallel_decode", "ring_attention", "shard", "unshard"]
