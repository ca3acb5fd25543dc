"""The shim changes PyTorch for good, so each test has a process of its own."""

import io
import subprocess
import sys
import threading

import fresh_process
import pytest
import torch

from attnkit import ascend

PROGRAM = """
import sys
import torch
import torch_npu
from beside import HEADS

torch.npu.set_device("npu:0")
q, k, v = torch.randn(3, 1, 5, HEADS, 16, device="npu").half()
attend = torch.ops.npu.npu_fused_infer_attention_score
out, _ = attend(q, k, v, num_heads=HEADS, input_layout="BSND", scale=0.25)
on_host = (x.cpu().double().transpose(1, 2) for x in (q, k, v))
wanted = torch.nn.functional.scaled_dot_product_attention(*on_host)
assert (out.cpu() - wanted.transpose(1, 2)).abs().max() < 2**-8
print(torch_npu.npu.get_device_name(), __name__, sys.argv[1:])
sys.exit(3)
"""


def run_program(folder, *arguments):
    (folder / "program.py").write_text(PROGRAM)
    (folder / "beside.py").write_text("HEADS = 2")
    command = [sys.executable, "-m", "attnkit.ascend", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("program", [["program.py"], ["-m", "program"]])
def test_an_npu_program_runs_unchanged(tmp_path, program):
    result = run_program(tmp_path, "--profile", "310P", *program, "--profile", "its own")
    assert (result.returncode, result.stdout) == (3, "Ascend310P3 __main__ ['--profile', 'its own']\n"), (
        result.stderr
    )


def test_a_real_torch_npu_is_not_hidden(tmp_path):
    (tmp_path / "torch_npu.py").write_text(
        "import torch; raise SystemExit(f'real {hasattr(torch.Tensor, \"npu\")}')"
    )
    assert run_program(tmp_path, "program.py").stderr.splitlines()[-2:] == [
        "attnkit: torch_npu is installed, so the program uses that, and not attnkit",
        "real False",
    ]


def test_nothing_changes_without_the_call():
    assert "torch_npu" not in sys.modules
    assert not hasattr(torch.Tensor, "npu")
    assert not hasattr(torch, "npu")
    assert not hasattr(torch.ops.npu, "npu_fusion_attention")


def move_tensors():
    assert ascend.emulate_npu()
    assert ascend.emulate_npu()
    host = torch.zeros(3)
    for moved in (
        host.npu(),
        host.to("npu:0"),
        host.to(device=torch.device("npu")),
        torch.as_tensor(host, device="npu"),
    ):
        moved += 1
        assert not host.any()
        assert moved.is_npu
        assert moved.npu() is moved.to("npu") is moved.to(host.device) is moved
        assert moved.cpu().data_ptr() != moved.data_ptr() != moved.to("cpu").data_ptr()
    for made in (
        torch.ones(2, device="npu"),
        host.new_ones(2, device="npu"),
        torch.ones_like(moved),
        moved.new_ones(1),
    ):
        assert made.npu() is made
    assert host.to("npu", torch.float16).dtype == torch.float16
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.arange(3, device="npu")))
    thread.start()
    thread.join()
    assert made[0].tolist() == [0, 1, 2]
    file = io.BytesIO()
    torch.save(host, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="npu"), host)
    with torch.device("meta"):
        assert torch.empty(1).is_meta


def train_a_model():
    ascend.emulate_npu()
    import torch_npu

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4).npu(), torch.nn.Linear(4, 1).to("npu"))
    optimiser, losses = torch.optim.AdamW(model.parameters(), lr=0.05), []
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    start.record()
    for batch in torch.utils.data.DataLoader(torch.ones(40, 4), batch_size=2, pin_memory=True):
        with torch.autocast("npu", torch.bfloat16), torch.npu.stream(torch.npu.Stream()):
            out = torch.utils.checkpoint.checkpoint(model, batch.npu(non_blocking=True), use_reentrant=False)
        assert out.dtype == torch.bfloat16
        losses.append((out.float() - 3).square().mean())
        optimiser.zero_grad()
        losses[-1].backward()
        optimiser.step()
    end.record()
    torch_npu.npu.synchronize()
    assert losses[-1] < losses[0] / 4
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="no device 1"):
        torch.npu.set_device(1)


def find_the_functions():
    ascend.emulate_npu()
    import torch_npu
    from torch_npu.atb import _npu_flash_attention_v2

    assert _npu_flash_attention_v2 is ascend._npu_flash_attention_v2
    assert torch.ops.atb._npu_paged_attention.default is ascend._npu_paged_attention
    assert torch.ops.npu.npu_fused_infer_attention_score.out is ascend.npu_fused_infer_attention_score.out
    plain = torch.randn(16, 16).npu()
    cast = torch_npu.npu_format_cast(plain, 29)
    assert torch.equal(cast, plain)
    assert [torch_npu.get_npu_format(x) for x in (plain, cast)] == [2, 29]
    with pytest.raises(
        AttributeError, match="npu_swiglu is not among the functions that attnkit stands in for"
    ):
        torch_npu.npu_swiglu  # noqa: B018
    parts = [torch.ones(2, 1, 80), torch.ones(2, 1, 8), torch.ones(2, 1, 8)] * 2
    with pytest.raises(ascend.AscendError, match="D is not 64"):
        torch_npu.npu_ring_attention_update(*parts, actual_seq_qlen=torch.tensor([0, 2]), input_layout="TND")


@pytest.mark.parametrize("scenario", [move_tensors, train_a_model, find_the_functions])
def test_under_the_shim(scenario):
    fresh_process.run(scenario)
