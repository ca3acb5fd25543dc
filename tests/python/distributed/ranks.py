"""`ranks.py SCENARIO SIZE FILE SEEDS` prints the exit codes of the ranks. It forks them, to import once."""

import datetime
import multiprocessing
import os
import signal
import sys
import time

import decode_checks
import error_checks
import pytest
import ring_checks
import torch
import torch._dynamo  # a dispatch mode imports it on first use
import torch.distributed as dist
from drawing import Draw
from like_nccl import DEVICE, LikeNccl
from ring_checks import OPERANDS, draw_packed, in_shards, operands
from torch.utils._pytree import tree_map_only
from training_cases import upstream_gradients

from attnkit.distributed import context_parallel_decode, ring_attention


def check_results(group):
    torch.manual_seed(0)  # the ranks may have drawn different amounts
    ring_checks.check_batches(group)
    decode_checks.check_decode(group)
    decode_checks.check_int8_query(group)
    ring_checks.check_layouts_and_dtypes(group)
    ring_checks.check_offsets(group)
    ring_checks.check_packed(group, list(map(int, sys.argv[4:])))


def training_step(call):
    leaves = {name: call[name].detach().requires_grad_() for name in OPERANDS}
    out = in_shards(**call | leaves)
    (upstream,) = upstream_gradients([out])
    return [out.detach(), *torch.autograd.grad(out, list(leaves.values()), upstream.to(out.device))]


def check_like_nccl():
    """The results keep their bits on a group that has only what NCCL has."""
    size = dist.get_world_size()
    torch.manual_seed(0)
    decode = {
        name: torch.randint(-9, 9, (2, 3, 2, 8), dtype=torch.int8) for name in ("key_cache", "value_cache")
    }
    decode |= {"query": decode["key_cache"].flatten(0, 1), "query_lens": torch.tensor([2, 4]), "window": 5}
    decode |= {"block_tables": torch.tensor([[1], [0]]), "context_lens": torch.tensor([3, 2])}
    decode |= {"query_scale": torch.rand(2), "key_scale": torch.rand(2, 1), "value_scale": torch.rand(2, 1)}
    no_sequences = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0]))
    calls = [
        (lambda call: [context_parallel_decode(**call)], decode),
        (training_step, operands(4 * size, torch.bfloat16) | {"causal": True}),
        (training_step, operands(0)),
        (training_step, {name: x[0] for name, x in operands(0).items()} | no_sequences),
        *((training_step, draw_packed(Draw(seed), size)) for seed in range(4)),
    ]
    wanted = [run(call) for run, call in calls]
    with LikeNccl() as back_end:
        moved = tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), calls)
        results = [[x.cpu() for x in run(call)] for run, call in moved]
        with pytest.raises(ValueError, match="key is on cpu, but the group's back end needs it on meta"):
            ring_attention(**operands(2) if error_checks.is_last() else moved[2][1])
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)
    assert {"batch", "c10d.allgather_.default", "c10d.broadcast_.default"} == {op for op, _ in back_end.log}
    back_end.assert_cannot_deadlock()


def works(store):
    # The errors come first, to show that the group outlives them.
    error_checks.check_bad_shards()
    error_checks.check_bad_decodes()
    error_checks.check_failures_on_the_way()
    check_results(None)
    check_like_nccl()
    if dist.get_world_size() == 2:
        ring_checks.check_transforms(None)
    if dist.get_world_size() == 4:
        groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]  # they run at the same time
        with pytest.raises(ValueError, match="not in group"):
            ring_attention(**operands(2), group=groups[1 - dist.get_rank() % 2])
        check_results(groups[dist.get_rank() % 2])
    dist.barrier()
    dist.destroy_process_group()


def loses_a_rank(store):
    """Rank 1 dies as it starts the backward pass's second step. The others stay alive."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    out = ring_attention(*(x.requires_grad_() for x in operands(8).values()), group=group)
    with (
        error_checks.failing_in("attention_grad", 1, 1, lambda: os.kill(os.getpid(), signal.SIGKILL)),
        pytest.raises(RuntimeError),
    ):
        out.sum().backward()
    store.add("survivors", 1)
    while store.add("survivors", 0) < dist.get_world_size() - 1:
        time.sleep(0.05)


def run_rank(scenario, rank, size, file):
    store = dist.FileStore(file)
    # With no back end named, PyTorch chooses the accelerator's where there is one.
    backend = None if size == 3 and not torch.accelerator.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    torch.manual_seed(0)
    globals()[scenario](store)


if __name__ == "__main__":
    scenario, size, file = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(scenario, r, size, file), daemon=True) for r in range(size)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 200 + len(sys.argv[4:])
    for process in ranks:
        process.join(deadline - time.monotonic())
    print(*(process.exitcode for process in ranks))
