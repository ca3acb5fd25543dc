"""Real processes over loopback, which run ranks.py, and what one process can check alone."""

import os
import pathlib
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from drawing import Draw
from like_nccl import DEVICE, LikeNccl
from ring_checks import OPERANDS, cumulative, draw_packed, in_shards, operands
from training_cases import results_and_gradients

import attnkit
from attnkit.distributed import context_parallel_decode, ring_attention, shard, unshard
from attnkit.distributed._packing import Packing
from attnkit.distributed._steps import PackedSteps

HERE = pathlib.Path(__file__).parent
PATHS = filter(None, [str(HERE.parent / "support"), os.environ.get("PYTHONPATH")])
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(PATHS)}


def exit_codes(scenario, size, folder, seeds=()):
    command = [sys.executable, HERE / "ranks.py", scenario, str(size), folder / "store", *map(str, seeds)]
    output = subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True)
    return output.splitlines()[-1].split()


@pytest.mark.parametrize("size", [2, 3, 4])
def test_ranks_give_one_processs_results_and_share_their_errors(size, tmp_path, seeds):
    assert exit_codes("works", size, tmp_path, seeds(8)) == ["0"] * size


def test_a_killed_rank_gives_the_others_an_error(tmp_path):
    assert exit_codes("loses_a_rank", 4, tmp_path) == ["0", str(-signal.SIGKILL), "0", "0"]


def test_a_lone_process_needs_no_group_and_takes_any_length(seeds):
    for call in operands(7) | {"causal": True}, *(draw_packed(Draw(seed), 1) for seed in seeds(4)):
        torch.testing.assert_close(
            *(results_and_gradients(f, call, OPERANDS) for f in (in_shards, attnkit.attention))
        )


def test_a_lone_process_compiles_to_one_graph():
    call, compiled = (
        operands(6) | {"causal": True},
        torch.compile(in_shards, fullgraph=True, backend="aot_eager"),
    )
    torch.testing.assert_close(*(results_and_gradients(f, call, OPERANDS) for f in (compiled, in_shards)))


def scores_in(step):
    queries, keys = (step.options[f"cu_seqlens_{side}"].diff() for side in "qk")
    return int((queries * (queries + 1) // 2 if step.options["causal"] else queries * keys).sum())


def test_packed_shards_hold_each_token_once_and_balance_causal_work(seeds):
    for seed in seeds(40):
        draw = Draw(seed)
        size, top = draw.randint(1, 9), draw.choice((2, 20, 3000))
        lengths = torch.tensor([draw.randint(0, top) for _ in range(draw.randint(1, 60))])
        packing = Packing("cu_seqlens", cumulative(lengths.tolist()), size, torch.device("cpu"))
        shards = [packing.indices_of(rank) for rank in range(size)]
        assert torch.cat(shards).sort().values.equal(torch.arange(lengths.sum())), seed
        assert max(map(len, shards)) - min(map(len, shards)) <= 1, seed
        visible_keys = torch.cat([torch.arange(1, length + 1) for length in lengths])
        # Each of a sequence's chunks is within one token of this size.
        chunks = lengths / (2 * size)
        least, most = (int((2 * rounded**2).sum()) for rounded in (chunks.floor(), chunks.ceil()))
        for rank, tokens in enumerate(shards):
            steps = PackedSteps(rank, True, torch.empty(0, 1, 1), packing, packing)
            scores = [scores_in(steps.at(owner)) for owner in range(size)]
            assert sum(scores) == visible_keys[tokens].sum(), seed
            scores[rank] -= len(tokens) // 2  # the diagonal's excess over half a square
            assert all(least <= count <= most + 1 for count in scores), seed


def test_packed_shards_of_divisible_lengths_are_a_batchs():
    packing = Packing("cu_seqlens", cumulative([8, 4]), 2, torch.device("cpu"))
    assert [packing.indices_of(rank).tolist() for rank in (0, 1)] == [
        [0, 1, 6, 7, 8, 11],
        [2, 3, 4, 5, 9, 10],
    ]


@pytest.mark.parametrize(
    ("starts", "error", "message"),
    [
        ([0, 4], TypeError, "has type list"),
        (torch.tensor([0.0, 4.0]), ValueError, "has dtype torch.float32"),
        (torch.tensor([[0, 4]]), ValueError, r"has shape \[1, 2\]"),
        (torch.zeros(0, dtype=torch.int32), ValueError, r"has shape \[0\]"),
        (torch.tensor([1, 4]), ValueError, r"\[0\] is 1"),
        (torch.tensor([0, 5, 4]), ValueError, r"\[2\] is 4, but needs to be at least the 5"),
        (torch.tensor([0, 3]), ValueError, "3 tokens"),
    ],
)
def test_bad_cumulative_lengths(starts, error, message):
    x = torch.ones(4, 1, 8)
    for action in (
        lambda: shard(x, cu_seqlens=starts),
        lambda: unshard(x, cu_seqlens=starts),
        lambda: ring_attention(x, x, x, cu_seqlens_q=starts, cu_seqlens_k=cumulative([4])),
        lambda: ring_attention(x, x, x, cu_seqlens_q=cumulative([4]), cu_seqlens_k=starts),
    ):
        with pytest.raises(error, match=message):
            action()


def test_queries_and_keys_list_the_same_sequences():
    x = torch.ones(4, 1, 8)
    with pytest.raises(TypeError, match="cu_seqlens_k has type NoneType"):
        ring_attention(x, x, x, cu_seqlens_q=cumulative([4]))
    with pytest.raises(ValueError, match="cu_seqlens_k lists 2 sequences"):
        ring_attention(x, x, x, cu_seqlens_q=cumulative([4]), cu_seqlens_k=cumulative([1, 3]))


def send_to_self(x, *, tag=0, receive=True):
    moves = [dist.isend, dist.irecv][: 1 + receive]
    dist.batch_isend_irecv([dist.P2POp(move, x, group_peer=0, tag=tag) for move in moves])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: dist.broadcast(x.cpu(), 0), "no CPU tensor"),
        (lambda x: dist.broadcast(x.short(), 0), "lacks torch.int16"),
        (lambda x: dist.broadcast(x.T, 0), "contiguous"),
        (lambda x: dist.all_reduce(x), "is not allowed"),
        (lambda x: dist.isend(x, 0), "needs to be in a batch"),
        (lambda x: send_to_self(x, tag=1), "ignores tags"),
        (lambda x: send_to_self(x, receive=False), "has to receive"),
        (lambda x: x + x.cpu(), "mixes devices"),
    ],
)
def test_the_stand_in_for_nccl_refuses_what_nccl_lacks(action, message, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with LikeNccl(), pytest.raises(AssertionError, match=message):
            action(torch.ones(2, 2).to(DEVICE))
    finally:
        dist.destroy_process_group()


def test_a_gradient_through_context_parallel_decode_raises():
    query, cache = torch.randn(1, 2, 8, requires_grad=True), torch.randn(1, 4, 2, 8)
    call = (query, cache, cache, torch.tensor([[0]]), torch.tensor([3]))
    with pytest.raises(RuntimeError, match="context_parallel_decode"):
        context_parallel_decode(*call).sum().backward()
    with pytest.raises(ValueError, match=r"needs torch.no_grad\(\)"):
        context_parallel_decode(*call, out=torch.empty(1, 2, 8))
