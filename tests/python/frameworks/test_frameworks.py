"""What the operators promise as PyTorch operators, on NumPy arrays, and to the process around them."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from ascend_entry_points import ENTRY_POINTS
from attention_cases import draw_call
from bad_calls import BAD_VALUES, good_call
from drawing import Draw, as_numpy, same_bits
from entry_points import as_tuple
from recorder import Recorder

import attnkit
from attnkit import _core, reference


def test_numpy_arrays_give_numpy_arrays_with_the_same_bits(seeds):
    for seed in seeds(60):
        call = draw_call(seed, integer_query=seed % 5 == 0) | {"return_lse": True}
        arrays = {name: as_numpy(x) for name, x in call.items()}
        for function in attnkit.paged_attention, reference.paged_attention:
            for array, tensor in zip(function(**arrays), function(**call), strict=True):
                assert array.dtype == as_numpy(tensor).dtype
                assert array.tobytes() == as_numpy(tensor).tobytes()


@pytest.mark.parametrize("name", [name for name, entry in ENTRY_POINTS.items() if entry.takes_numpy])
def test_inputs_may_be_read_only(name, profile):
    profile("any")
    entry = ENTRY_POINTS[name]

    def results(read_only):
        arrays = {key: as_numpy(x) for key, x in entry.draw_within(Draw(0), 100_000).items()}
        for key, x in arrays.items():
            if read_only and isinstance(x, np.ndarray) and key not in entry.in_place:
                x.flags.writeable = False
        return [x.tobytes() for x in as_tuple(entry.function(**arrays))]

    assert results(read_only=True) == results(read_only=False)


def per_token_int8():
    caches = {f"{name}_cache": torch.zeros(4, 8, 2, 16, dtype=torch.int8) for name in ("key", "value")}
    return caches | {"key_scale": torch.ones(4, 8, 2, 1), "value_scale": torch.rand(2, 16) + 0.1}


@pytest.mark.parametrize(
    ("operator", "changes"),
    [
        *[
            (operator, changes)
            for operator in BAD_VALUES
            for changes in ({}, per_token_int8())
            if operator != "lightning_indexer"
        ],
        ("lightning_indexer", {"top_k": 3}),
        ("lightning_indexer", {"return_scores": True}),
        ("sparse_attention", {"out": None, "return_lse": True}),
        ("paged_attention", {"out": None}),
        ("paged_attention", {"return_lse": True}),
        ("paged_attention", {"out": None, "return_lse": True, "window": 3}),
    ],
)
def test_each_call_is_one_operator_that_opcheck_accepts(operator, changes):
    with Recorder() as recorder:
        getattr(attnkit, operator)(**good_call(operator) | changes)
    ((op, args, kwargs),) = recorder.calls
    assert set(torch.library.opcheck(op, args, kwargs).values()) == {"SUCCESS"}


def decode_step(fused, cos, sin, caches, slots, tables, lengths, out):
    query, key, value = fused.split([4, 2, 2], 1)
    scales = {"key_scale": 0.05, "value_scale": 0.05}
    query, _ = attnkit.rope_quant_kvcache(query, key, value, cos, sin, caches[0], caches[1], slots, **scales)
    attnkit.write_kv_cache(key, value, caches[0], caches[1], slots - 1, **scales)
    attnkit.paged_attention(query, caches[0], caches[1], tables, lengths, out=out, window=9, **scales)
    result, lse = attnkit.paged_attention(
        query, caches[0], caches[1], tables, lengths, return_lse=True, **scales
    )
    return result + out, lse


def test_inductor_compiles_a_step_whole_and_never_copies_the_cache():
    compiled = torch.compile(decode_step, fullgraph=True, dynamic=True)
    for batch in 2, 3:
        inputs = [torch.randn(batch, 8, 16), torch.randn(batch, 16), torch.randn(batch, 16)]
        inputs += [
            torch.randint(-99, 99, (2, 5000, 16, 2, 16), dtype=torch.int8),
            torch.arange(batch) * 16 + 12,
        ]
        inputs += [torch.arange(batch)[:, None], torch.full((batch,), 13), torch.zeros(batch, 4, 16)]
        twins = [x.clone() for x in inputs]
        assert all(map(same_bits, [*compiled(*inputs), *inputs], [*decode_step(*twins), *twins]))
    with torch.profiler.profile(profile_memory=True) as profile:
        compiled(*inputs)
    assert "attnkit::paged_attention" in {event.name for event in profile.events()}
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < inputs[3].nbytes / 100


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_raises_where_it_would_be_wrong(compiled):
    call = good_call("paged_attention")
    del call["out"]
    wanted = attnkit.paged_attention(**call)
    call["query"].requires_grad_()
    attend = (
        torch.compile(attnkit.paged_attention, backend="aot_eager", fullgraph=True)
        if compiled
        else attnkit.paged_attention
    )
    result = attend(**call)
    assert same_bits(result.detach(), wanted)
    with pytest.raises(RuntimeError, match="paged_attention has no gradient"):
        (result + call["query"]).sum().backward()
    with pytest.raises(ValueError, match=r"needs torch\.no_grad"):
        attnkit.paged_attention(**good_call("paged_attention"), sinks=torch.ones(4, requires_grad=True))


def test_autograd_notices_an_overwritten_cache():
    call = good_call("write_kv_cache")
    loss = (torch.ones(16, requires_grad=True) * call["key_cache"]).sum()
    attnkit.write_kv_cache(**call)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def run_without_torch(code, **environment):
    """The output of `code`, in which attend() is a call large enough for several threads."""
    prelude = """
        import os, sys
        sys.modules["torch"] = None
        import attnkit, numpy as np
        cache = np.ones((512, 16, 4, 64), np.float32)
        def attend():
            history = np.arange(512)[None], np.array([8192])
            return attnkit.paged_attention(cache[0, :1], cache, cache, *history).mean()
    """
    command = [sys.executable, "-c", textwrap.dedent(prelude) + textwrap.dedent(code)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=120)
    return (done.stdout + done.stderr).strip()


def test_the_package_needs_only_numpy():
    assert (
        run_without_torch("import attnkit.cache, attnkit.reference; print(attend(), attnkit.check_errors())")
        == "1.0 None"
    )


def test_the_environment_caps_the_instruction_set():
    assert run_without_torch("print(attnkit.isa(), attend())", ATTNKIT_ISA="portable") == "portable 1.0"
    assert "ValueError: ATTNKIT_ISA is 'sse', but needs" in run_without_torch("attend()", ATTNKIT_ISA="sse")


@pytest.mark.skipif(sys.platform != "linux", reason="it pins the process as Linux does")
def test_no_more_threads_start_than_there_are_cores():
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        before = os.listdir("/proc/self/task")
        print(attend(), os.listdir("/proc/self/task") == before)
    """
    assert run_without_torch(code, OMP_NUM_THREADS="8") == "1.0 True"


def test_a_numpy_scalar_serves_as_a_scale():
    call = {name: as_numpy(x) for name, x in (good_call("paged_attention") | per_token_int8()).items()}
    call["value_cache"] += 3
    out = attnkit.paged_attention(
        **call | {"value_scale": np.float64(0.5)}, window=np.int64(4), causal=np.True_
    )
    np.testing.assert_allclose(out, 1.5, rtol=1e-6)


def test_inductor_writes_to_the_view_that_it_was_given():
    call = good_call("paged_attention")
    del call["out"]

    def attend_into(buffer, marker):
        attnkit.paged_attention(**call, out=buffer[len(marker), :, 1:5])

    buffer = torch.zeros(5, 2, 7, 16)
    torch.compile(attend_into, fullgraph=True, dynamic=True)(buffer, torch.ones(3))
    assert same_bits(buffer[3, :, 1:5], attnkit.paged_attention(**call))
    assert buffer.count_nonzero() == 2 * 4 * 16


@pytest.mark.skipif(_core.has_cuda(), reason="this build has CUDA")
def test_a_build_without_cuda_says_how_to_get_it():
    # No GPU is needed: the tensor's DLPack capsule is made to name one.
    program = """
import ctypes, torch, torch.utils.dlpack, attnkit
export, pointer_of = torch.utils.dlpack.to_dlpack, ctypes.pythonapi.PyCapsule_GetPointer
pointer_of.restype, pointer_of.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
def as_if_on_a_gpu(tensor):
    capsule = export(tensor)
    ctypes.c_int.from_address(pointer_of(capsule, b"dltensor") + 8).value = 2
    return capsule
torch.utils.dlpack.to_dlpack = as_if_on_a_gpu
attnkit.attention(*torch.zeros(3, 1, 1, 1, 8))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "has no CUDA kernels" in result.stderr
    assert "ATTNKIT_CUDA=ON" in result.stderr
