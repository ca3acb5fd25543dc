"""Real processes, over loopback. ranks.py has what they check."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest
import torch
from ranks import OPERANDS, operands
from training_cases import results_and_gradients

import attnkit
from attnkit.distributed import context_parallel_decode, ring_attention, shard, unshard

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


def exit_codes(scenario, size, folder):
    script = pathlib.Path(__file__).parents[1] / "support/ranks.py"
    processes = [
        subprocess.Popen(
            [sys.executable, script, scenario, str(rank), str(size), folder / "store"],
            env=ENVIRONMENT,
            stderr=subprocess.STDOUT,
        )
        for rank in range(size)
    ]
    try:
        return [process.wait(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_give_one_processs_results_and_share_their_errors(size, tmp_path):
    assert exit_codes("works", size, tmp_path) == [0] * size


def test_a_killed_rank_gives_the_others_an_error(tmp_path):
    assert exit_codes("loses_a_rank", 4, tmp_path) == [0, -signal.SIGKILL, 0, 0]


def test_a_lone_process_needs_no_group_and_takes_any_length():
    def in_shards(query, key, value, causal):
        return unshard(ring_attention(shard(query), shard(key), shard(value), causal=causal))

    call = operands(7) | {"causal": True}
    torch.testing.assert_close(
        *(results_and_gradients(f, call, OPERANDS) for f in (in_shards, attnkit.attention))
    )


def test_a_gradient_through_context_parallel_decode_raises():
    query, cache = torch.randn(1, 2, 8, requires_grad=True), torch.randn(1, 4, 2, 8)
    call = (query, cache, cache, torch.tensor([[0]]), torch.tensor([3]))
    with pytest.raises(RuntimeError, match="context_parallel_decode"):
        context_parallel_decode(*call).sum().backward()
    with pytest.raises(ValueError, match=r"needs torch.no_grad\(\)"):
        context_parallel_decode(*call, out=torch.empty(1, 2, 8))
