"""What each process of test_distributed.py runs: `ranks.py SCENARIO RANK SIZE FILE`."""

import datetime
import functools
import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist
from attention_cases import largest_error
from drawing import junk, same_bits
from error_bounds import assert_within, dense_bounds
from training_cases import results_and_gradients, upstream_gradients

import attnkit
from attnkit import reference
from attnkit.distributed import context_parallel_decode, ring_attention, shard, unshard

OPERANDS = ("query", "key", "value")


def operands(tokens, dtype=torch.float32):
    shapes = (4, 24), (2, 24), (2, 40)
    return {
        name: torch.randn(2, tokens, *shape).to(dtype) for name, shape in zip(OPERANDS, shapes, strict=True)
    }


def check_ring(group):
    size = dist.get_world_size(group)

    def in_shards(query, key, value, **options):
        shards = (shard(x, group) for x in (query, key, value))
        return unshard(ring_attention(*shards, **options, group=group), group)

    for chunk, dtype in (1, torch.float32), (75, torch.float32), (33, torch.bfloat16), (8, torch.float16):
        for options in {"causal": True}, {"scale": 0.4}:
            call = operands(2 * size * chunk, dtype) | options
            ours, alone = (results_and_gradients(f, call, OPERANDS) for f in (in_shards, attnkit.attention))
            exact = results_and_gradients(reference.attention, call, OPERANDS, torch.Tensor.double)
            bounds = dense_bounds(call, *upstream_gradients([exact["out"]]))
            for name in ours:
                mine, single, wanted = (shard(results[name], group) for results in (ours, alone, exact))
                last_place = torch.finfo(dtype).eps * float(exact[name].abs().max())
                assert mine.dtype == dtype
                assert_within(mine, wanted, shard(bounds[name], group), name)
                assert largest_error(mine, wanted) <= 2 * largest_error(single, wanted) + 4 * last_place, name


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
    ):
        query = torch.randn(8 if "query_lens" in options else 4, 4, 16)
        whole = attnkit.paged_attention(
            query, *paged_stretches(keys, values, 0 * lengths, lengths), **options, return_lse=True
        )
        out = torch.empty_like(query)
        stretch = paged_stretches(keys, values, cuts[rank], cuts[rank + 1])
        results = context_parallel_decode(
            query + rank, *stretch, **options, group=group, return_lse=True, out=out
        )
        assert results[0] is out
        torch.testing.assert_close(results, whole)
        assert all(same_bits(x, out) for x in unshard(torch.stack([out, out])[None], group)[0])


def check_errors():
    rank, size = dist.get_rank(), dist.get_world_size()
    last = rank == size - 1
    good = operands(4)
    keys = torch.ones(1, 4, 2, 24)
    decode = functools.partial(context_parallel_decode, good["query"][0, :1], keys, keys)
    page = torch.tensor([[0]]), torch.tensor([4])
    for action, message in (
        (lambda: shard(torch.ones(1, 2 * size + 1)), f"{size} ranks need a multiple of {2 * size}"),
        (lambda: shard(torch.ones(1, 2 * size + last)), "need a multiple"),
        (lambda: unshard(torch.ones(1, 2 + 2 * last)), r"x \[1, 4\].* need to agree"),
        (lambda: ring_attention(**operands(4 + 2 * last)), r"query \[2, 6, 4, 24\].* need to agree"),
        (lambda: ring_attention(**operands(4, torch.half) if last else good), "float16.* need to agree"),
        (lambda: ring_attention(**good, causal=last), "causal=True"),
        (
            lambda: ring_attention(**good | {"key": good["key"].clone().requires_grad_(last)}),
            "gradients=True",
        ),
        (lambda: ring_attention(**operands(3), causal=True), "needs one even number"),
        (lambda: ring_attention(**good | {"key": good["key"][..., last:]}), "axis D differs"),
        (lambda: decode(torch.tensor([[int(last)]]), torch.tensor([4])), r"block_tables\[0, 0\] is 1"),
        (lambda: decode(torch.tensor([[0]]), torch.tensor([4]), scale=1.0 + last), "scale=2"),
        (lambda: decode(*page, sequence_scale=torch.tensor([1.0 + last])), r"sequence_scale=\[2"),
        (lambda: decode(*page, window=9, alibi_slopes=torch.ones(4) if last else None), "alibi_slopes=None"),
        (lambda: decode(*page, out=torch.zeros(1, 1 if last else 4, 24).expand(1, 4, 24)), "out is expanded"),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(TypeError if last else ValueError, match="causal has type Tensor"):
        ring_attention(**good, causal=torch.ones(2) if last else True)
    spelled_out = {"causal": True, "softcap": 2} if last else {"softcap": 2.0}
    torch.testing.assert_close(decode(*page, **spelled_out), torch.ones(1, 4, 24))


def works():
    size = dist.get_world_size()
    check_errors()  # first, to show that the group outlives them
    torch.manual_seed(0)  # the ranks drew different amounts
    check_ring(None)
    check_decode(None)
    members = list(range(1, size))
    group = dist.new_group(members)
    if dist.get_rank() in members:
        check_ring(group)
        check_decode(group)
    else:
        with pytest.raises(ValueError, match="not in group"):
            ring_attention(**operands(2), group=group)
    dist.barrier()
    dist.destroy_process_group()


def loses_a_rank():
    """Rank 1 dies before the backward. The others stay alive, and so one waits for the timeout."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    out = ring_attention(*(x.requires_grad_() for x in operands(8).values()), group=group)
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        out.sum().backward()
    store.add("survivors", 1)
    while store.add("survivors", 0) < dist.get_world_size() - 1:
        time.sleep(0.05)
    os._exit(0)


if __name__ == "__main__":
    scenario, rank, size, file = sys.argv[1:]
    store = dist.FileStore(file)
    dist.init_process_group("gloo", store=store, rank=int(rank), world_size=int(size))
    torch.manual_seed(0)
    globals()[scenario]()
