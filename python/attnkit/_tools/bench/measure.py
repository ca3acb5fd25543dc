"""Times a workload. attnkit, the baseline and a hardware-limit probe are timed in alternation.

The *floor* is the time that the workload would take at the probed memory bandwidth and arithmetic rate.
"""

import os
import pathlib
import re
import statistics
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

import attnkit
from attnkit import _core
from attnkit._tools.bench.baselines.comparison import LibraryResult, compare
from attnkit._tools.bench.timing import sample_in_alternation, sampler
from attnkit._tools.bench.workload import Trial, Workload

_FLOOR_MARGIN = 1.15  # a time within this factor of the floor meets any target
# The keys of `--json` that differ from the fields' names.
_JSON_KEYS = {
    "baseline": "peer",
    "baseline_seconds": "peer_seconds",
    "baseline_peak_bytes": "peer_peak_bytes",
    "libraries": "rivals",
}


@dataclass(frozen=True)
class Result:
    name: str
    change: str  # what a sweep changed in the workload's shape
    shape: str
    baseline: str
    seconds: float
    baseline_seconds: float | None
    ratio: float | None
    floor_seconds: float | None
    bytes_per_second: float | None
    operations_per_second: float | None
    target_ratio: float | None
    target_seconds: float | None
    target_floor_share: float | None
    meets_target: bool | None
    peak_bytes: int | None
    baseline_peak_bytes: int | None
    error: float
    correct: bool
    rounds: int
    libraries: list[LibraryResult]

    @property
    def label(self) -> str:
        return f"{self.name}, {self.change}" if self.change else self.name

    @property
    def floor_share(self) -> float | None:
        return self.floor_seconds / self.seconds if self.floor_seconds else None

    def as_json(self) -> dict[str, Any]:
        return {_JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}


def machine(device: str = "cpu") -> dict[str, Any]:
    versions = {"attnkit": attnkit.__version__, "torch": torch.__version__}
    if device == "cuda":
        return versions | {"gpu": torch.cuda.get_device_name()}
    return versions | {
        "isa": attnkit.isa(),
        "threads": _core.threads(torch.get_num_threads()),
        "torch_isa": torch.backends.cpu.get_cpu_capability(),
    }


def is_machine_busy() -> bool:
    """Whether our threads, all at work, get clearly less than a core each."""
    operand = torch.ones(1)
    _core.operations_per_second(operand)  # starts the threads
    used, start = time.process_time(), time.perf_counter()
    for _ in range(10):
        _core.operations_per_second(operand)
    cores = (time.process_time() - used) / (time.perf_counter() - start)
    return cores < 0.8 * _core.threads(torch.get_num_threads())


def warn_if_busy(command: str, was_busy: bool) -> None:
    if was_busy or is_machine_busy():
        print(
            f"attnkit {command}: other work is using the cores, so these times are unreliable",
            file=sys.stderr,
        )


def _limits(operand: torch.Tensor, memory: torch.Tensor) -> list[Callable[[], float]]:
    """Two probes: of the operations a second in the operand's dtype, and of the bytes a second."""
    if not memory.is_cuda:
        # After a pause the first try or two can give half the peak, and so low a peak would excuse a miss.
        return [
            lambda: max(_core.operations_per_second(operand) for _ in range(3)),
            lambda: _core.bytes_per_second(memory),
        ]
    side = 8192
    dtype = operand.dtype if operand.is_floating_point() else torch.float16
    matrix = torch.randn(side, side, dtype=dtype, device=memory.device)
    product, copy = sampler(lambda: matrix @ matrix), sampler(memory.clone)
    return [lambda: 2 * side**3 / product(), lambda: 2 * memory.nbytes / copy()]


def _peak_bytes(function: Callable[[], object] | None, held_bytes: int) -> int | None:
    """The inputs' bytes, plus what one call adds to the peak resident memory. It is known only on Linux."""
    process = pathlib.Path("/proc/self")
    if function is None or not held_bytes or not os.access(process / "clear_refs", os.W_OK):
        return None

    def highest() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0])

    _core.release_memory()
    (process / "clear_refs").write_text("5")  # resets the peak to the current size
    before = highest()
    function()
    return held_bytes + highest() - before


def _with_faster_baseline(workload: Workload, trial: Trial) -> tuple[Trial, str]:
    """Gives the trial its baseline on fp32 data if that is faster, and returns the baseline's name too.

    On a CPU without 16-bit instructions, PyTorch's 16-bit products can be many times slower than in fp32.
    """
    if trial.baseline is None or workload.baseline_is_ours or workload.shape.dtype == "float32":
        return trial, workload.baseline
    wide = workload.prepare(replace(workload.shape, dtype="float32"))
    samplers = [sampler(form.baseline) for form in (trial, wide)]
    narrow_seconds, wide_seconds = map(min, sample_in_alternation(samplers, 0.3, 1))
    if narrow_seconds <= wide_seconds:
        return trial, workload.baseline
    # Compiling changes nothing in the products, so the compiled baseline follows.
    compiled = {name: forms for name, forms in wide.libraries.items() if name == "torch.compile"}
    return replace(
        trial, baseline=wide.baseline, libraries={**trial.libraries, **compiled}
    ), f"{workload.baseline} in fp32"


@torch.no_grad()
def measure(
    workload: Workload, seconds: float, least_rounds: int, memory: torch.Tensor, libraries: Collection[str]
) -> Result:
    """`memory` is for the bandwidth probe: far more bytes than the caches hold, on the workload's device."""
    torch.manual_seed(0)
    with memory.device:
        trial = workload.prepare(workload.shape)
    trial, baseline_name = (
        (trial, workload.baseline) if memory.is_cuda else _with_faster_baseline(workload, trial)
    )
    held_bytes = 0 if memory.is_cuda else trial.held_bytes
    peak_bytes = _peak_bytes(trial.ours, held_bytes)
    baseline_peak_bytes = _peak_bytes(
        trial.baseline, held_bytes * (1 if baseline_name == workload.baseline else 2)
    )
    with memory.device:
        error = trial.error()
    attnkit.check_errors()
    samplers = [sampler(trial.ours), sampler(trial.baseline)]
    if trial.operand is not None:
        samplers += _limits(trial.operand, memory)
    samples = sample_in_alternation(samplers, seconds, least_rounds)
    ours, baseline, *rates = map(statistics.median, samples)
    present = [(name, other) for name, other in trial.libraries.items() if name in libraries]
    compared = [compare(trial.ours, name, other, seconds, least_rounds) for name, other in present]

    floor = max(trial.operations / rates[0], trial.bytes_read / rates[1]) if rates else None
    meets_target = None
    if workload.target_seconds is not None:
        meets_target = ours <= workload.target_seconds
    elif workload.target_ratio is not None:
        meets_target = baseline / ours >= workload.target_ratio or ours <= _FLOOR_MARGIN * (floor or 0)
    return Result(
        name=workload.name,
        change=workload.change,
        shape=str(workload.shape),
        baseline=baseline_name,
        seconds=ours,
        baseline_seconds=baseline or None,
        ratio=baseline / ours or None,
        floor_seconds=floor,
        operations_per_second=rates[0] if rates else None,
        bytes_per_second=rates[1] if rates else None,
        target_ratio=workload.target_ratio,
        target_seconds=workload.target_seconds,
        target_floor_share=workload.target_floor_share,
        meets_target=meets_target,
        peak_bytes=peak_bytes,
        baseline_peak_bytes=baseline_peak_bytes,
        error=error,
        correct=error <= trial.tolerance,
        rounds=len(samples[0]),
        libraries=compared,
    )
