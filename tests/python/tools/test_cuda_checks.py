"""The scripts behind `make cuda` and `make gpu-check`, on made-up machine code and jobs."""

import importlib
import pathlib
import sys

import pytest

from attnkit._tools.bench import baselines
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.paged import paged_call
from attnkit._tools.bench.workload import Shape

ROOT = pathlib.Path(__file__).parents[3]
NAME = "attend<BFloat16, Prefill<128>>"
# A loop that branches around a rare edit, which has a loop of its own.
LOOP = """
    LDGSTS.E.128 [R0], [R2]
    LDSM.16.M88.4 R4, [R0]
    HMMA.16816.F32.BF16 R8, R4, R6, R8
    @P0 BRA 0x60
    FADD R1, R1, R2
    @P2 BRA 0x40
    HMMA.16816.F32.BF16 R8, R4, R6, R8
    @P1 BRA 0x10
    EXIT
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/cuda")
    return importlib.import_module


def kernel_of(script, text):
    lines = (f"/*{16 * index:04x}*/ {line} ;" for index, line in enumerate(text.strip().splitlines()))
    symbol = "_ZN7attnkit4cuda6attendINS0_8BFloat16ENS0_7PrefillILi128EEEEEvi"
    (kernel,) = script("machine_code").parse(f"code for sm_90\nFunction : {symbol}\n" + "\n".join(lines))
    return kernel


def test_the_hot_loop_is_the_shortest_way_through_all_the_gemms(script):
    kernel = kernel_of(script, LOOP)
    assert (kernel.name, kernel.architecture) == (NAME, "sm_90")
    assert kernel.hot_loop() == {"LDSM": 1, "HMMA": 2, "BRA": 2}


@pytest.mark.parametrize(
    ("old", "new", "limits", "fault"),
    [
        ("", "", {}, None),
        ("", "", {"instructions": 4}, "has 5 instructions"),
        ("", "", {"branches": 1}, "has 2 branches"),
        ("", "", {"share": 0.41}, "has 2 HMMA among 5"),
        ("", "", {"loads": 0.4}, "has 1 LDSM for 2 HMMA"),
        ("@P0 BRA 0x60", "NOP", {}, "has 7 instructions"),
        ("FADD R1, R1, R2", "STL.64 [R1], R2", {}, "spills"),
        ("LDGSTS", "LDG", {}, "has no LDGSTS"),
    ],
)
def test_worse_machine_code_is_a_fault(script, monkeypatch, old, new, limits, fault):
    checks = script("check_machine_code")
    monkeypatch.setitem(
        checks.LIMITS, "attend<Prefill<128>>", checks.Limits(5, 2, 0.4, 0.5)._replace(**limits)
    )
    faults = list(checks.faults_of(kernel_of(script, LOOP.replace(old, new))))
    assert faults[0].startswith(fault) if fault else not faults


def test_a_job_that_fails_or_hangs_leaves_its_log_and_stops_no_other(script, tmp_path):
    check = script("check_on_gpu")
    programs = {"hangs": "import time; time.sleep(99)", "fails": "1 / 0", "passes": ""}
    jobs = [check.Job(name, [sys.executable, "-c", f"print('begun'); {x}"]) for name, x in programs.items()]
    assert check.run(jobs, 2, tmp_path) == ["hangs", "fails"]
    assert all((tmp_path / f"{name}.log").read_text().startswith("begun") for name in programs)
    assert (
        tmp_path / "summary.txt"
    ).read_text() == "hangs: stopped after 2 s\nfails: failed\npasses: passed\n"


def test_the_stages_name_what_exists(script):
    check = script("check_on_gpu")
    commands = [job.command for stage in check.stages("", []).values() for jobs, _ in stage for job in jobs]
    named = {command[len(check.BENCH)] for command in commands if "bench" in command}
    assert {"prefill"} < named <= {workload.name for workload in WORKLOADS}
    assert set(check.SDPA[1].split(",")) <= set(baselines.LIBRARIES["cuda"])
    assert (ROOT / check.SMALL_TESTS).exists()


def test_sdpa_is_held_to_the_back_end_that_is_named():
    """The CPU has a flash back end too, and no cuDNN."""
    shape = Shape(heads=4, kv_heads=2, head_size=16, length=32, queries=32, dtype="float32")
    libraries = baselines.of_attention(shape, paged_call(shape))
    assert libraries["torch.flash"]()["SDPA"]()().isfinite().all()
    with pytest.raises(RuntimeError, match="No viable backend"):
        libraries["torch.cudnn"]()["SDPA"]()
