"""Plans, streams, graphs and devices."""

import functools

import pytest
import torch
from cuda_calls import (
    indexer_call,
    int8_query_call,
    paged_call,
    sparse_call,
    to,
)
from drawing import same_bits

import attnkit


@pytest.mark.parametrize(
    ("function", "make_call"),
    [
        (attnkit.paged_attention, paged_call),
        (attnkit.sparse_attention, sparse_call),
        (attnkit.lightning_indexer, indexer_call),
    ],
)
def test_a_plan_serves_other_data_and_outlives_its_call(device, function, make_call):
    plan = attnkit.plan(function, **to(device, make_call()))
    assert str(plan).startswith(f"{function.__name__}: GPU 0, ")
    assert f"workspace: {plan.workspace_bytes} bytes" in str(plan)
    for _ in range(2):
        call = to(device, make_call())
        assert same_bits(function(**call, plan=plan), function(**call))
    attnkit.check_errors()


def test_a_plan_for_other_shapes_or_the_other_device_is_refused(device):
    call = paged_call(torch.float16)
    arrays = {name: x.numpy() for name, x in call.items()}
    on_gpu, on_cpu = (attnkit.plan(attnkit.paged_attention, **c) for c in (to(device, call), arrays))
    for other, plan, message in (
        (to(device, paged_call(torch.float16, heads=2)), on_gpu, "other shapes"),
        (to(device, call) | {"window": 5}, on_gpu, "other shapes"),
        (arrays, on_gpu, "GPU 0, but needs to be made for the CPU"),
        (to(device, call), on_cpu, "the CPU, but needs to be made for GPU 0"),
    ):
        with pytest.raises(ValueError, match=f"plan was made for {message}"):
            attnkit.paged_attention(**other, plan=plan)


def test_a_plan_for_other_query_lengths_is_reported(device):
    plan = attnkit.plan(attnkit.paged_attention, **to(device, paged_call()))
    attnkit.paged_attention(**to(device, paged_call(query_lens=(20, 1))), plan=plan)
    with pytest.raises(ValueError, match=r"paged_attention: .*plan"):
        attnkit.check_errors()


@pytest.mark.gpu_only
def test_a_call_on_another_stream_waits_for_its_plan(device):
    call = to(device, paged_call())
    wanted = attnkit.paged_attention(**call)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        plan = attnkit.plan(attnkit.paged_attention, **call)
    assert same_bits(attnkit.paged_attention(**call, plan=plan), wanted)


@pytest.mark.gpu_only
def test_work_goes_to_the_current_stream(device):
    call = to(device, paged_call())
    wanted, query = attnkit.paged_attention(**call), call["query"].clone()
    call["query"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        call["query"].copy_(query)
        got = attnkit.paged_attention(**call)
    torch.cuda.synchronize()
    assert same_bits(got, wanted)


@pytest.mark.gpu_only
@pytest.mark.parametrize(
    ("function", "make_call"), [("paged_attention", int8_query_call), ("lightning_indexer", indexer_call)]
)
def test_a_graph_replays_with_new_lengths(device, function, make_call):
    call = to(device, make_call())
    run = functools.partial(getattr(attnkit, function), **call)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    call["context_lens"] -= 9
    graph.replay()
    assert same_bits(replayed, run())


@pytest.mark.gpu_only
def test_compiled_code(device):
    call = to(device, paged_call())
    compiled = torch.compile(attnkit.paged_attention, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(**call), attnkit.paged_attention(**call))


@pytest.mark.gpu_only
def test_tensors_on_two_devices_are_refused(device):
    call = paged_call()
    with pytest.raises(ValueError, match="context_lens is on cpu, but needs to be on cuda:0"):
        attnkit.paged_attention(**to(device, call) | {"context_lens": call["context_lens"]})


@pytest.mark.gpu_only
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used(device):
    call = paged_call()
    first, second = (attnkit.paged_attention(**to(f"cuda:{index}", call)).cpu() for index in (0, 1))
    assert same_bits(first, second)
    assert torch.cuda.current_device() == 0
