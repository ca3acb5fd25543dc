"""What every rank of a group checks of context-parallel decode. They all draw the same values."""

import torch
import torch.distributed as dist
from drawing import junk, same_bits

import attnkit
from attnkit.distributed import context_parallel_decode, unshard


def paged_stretches(keys, values, starts, ends):
    """These stretches of the sequences, in pages of one slot. What lies outside them is junk."""
    inside = (torch.arange(keys.shape[1]) >= starts[:, None]) & (torch.arange(keys.shape[1]) < ends[:, None])
    caches = [
        torch.where(inside[..., None, None], x, junk((), x.dtype)).flatten(0, 1)[:, None]
        for x in (keys, values)
    ]
    tables = torch.arange(inside.numel()).view_as(inside) + starts[:, None]
    return *caches, tables, ends - starts


def check_decode(group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    keys, values = torch.randn(2, 4, 90, 2, 16)
    lengths = torch.tensor([90, 4, 0, 57])
    cuts = (torch.rand(size + 1, 4).sort(0).values * lengths).long()
    cuts[0], cuts[-1] = 0, lengths
    cuts[1:-1][:1] = 0  # the first rank holds no keys
    drafts = torch.tensor([3, 4, 0, 1])
    for options in (
        {},
        {"sinks": torch.randn(4) + 2},
        {"query_lens": drafts, "softcap": 3.0},
        {"query_lens": drafts, "window": 30, "alibi_slopes": torch.rand(4), "sinks": torch.randn(4)},
        {"query_lens": torch.tensor([3, 4, 0, 50]), "causal": False, "lookahead": 1},
        {"causal": False, "lookahead": 0},
        {"alibi_slopes": torch.rand(4, 4)},
        {
            "query_lens": drafts,
            "causal": False,
            "lookahead": 2,
            "window": 9,
            "alibi_slopes": torch.rand(4, 4),
        },
    ):
        query = torch.randn(options["query_lens"].sum() if "query_lens" in options else 4, 4, 16)
        whole = attnkit.paged_attention(
            query, *paged_stretches(keys, values, 0 * lengths, lengths), **options, return_lse=True
        )
        out = torch.empty_like(query)
        stretch = paged_stretches(keys, values, cuts[rank], cuts[rank + 1])
        own_query = (query + rank).mT.contiguous().mT
        results = context_parallel_decode(
            own_query, *stretch, **options, group=group, return_lse=True, out=out
        )
        assert results[0] is out
        torch.testing.assert_close(results, whole)
        assert all(same_bits(x, out) for x in unshard(torch.stack([out, out])[None], group)[0])


def check_int8_query(group):
    """Each rank has one key, whose probability is then not rounded."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    query = torch.randint(-127, 128, (3, 4, 16), dtype=torch.int8)
    keys, values = torch.randint(-127, 128, (2, 3, size, 2, 16), dtype=torch.int8)
    own = (
        keys[:, rank, None],
        values[:, rank, None],
        torch.arange(3)[:, None],
        torch.ones(3, dtype=torch.int32),
    )
    scales = {"key_scale": 0.02, "value_scale": 0.05}
    for first in 0.01, torch.rand(4) / 50, (torch.rand(3, 1) / 50).half(), torch.rand(4, 3).T / 50:
        real_query = query * torch.as_tensor(first).double()[..., None]
        scores = torch.einsum("bhd,bkhd->bhk", real_query, 0.02 * keys.double().repeat_interleave(2, 2)) / 4
        exact = torch.einsum(
            "bhk,bkhd->bhd", scores.softmax(-1), 0.05 * values.double().repeat_interleave(2, 2)
        )
        for others in 0.04, None:
            call = scales | {"query_scale": others if rank else first, "group": group}
            out = context_parallel_decode(query * (rank == 0), *own, **call)
            torch.testing.assert_close(out, exact.float())
