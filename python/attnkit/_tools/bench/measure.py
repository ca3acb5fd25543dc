"""Times a workload. attnkit, the baseline and a hardware-limit probe are timed in alternation.

The *floor* is the time that the workload would take at the probed memory bandwidth and arithmetic rate.
"""

import os
import pathlib
import re
import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch

import attnkit
from attnkit import _core
from attnkit._tools.bench.baselines.comparison import LibraryResult, compare
from attnkit._tools.bench.timing import sample_in_alternation, sampler
from attnkit._tools.bench.workload import Workload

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


@torch.no_grad()
def measure(
    workload: Workload, seconds: float, least_rounds: int, memory: torch.Tensor, libraries: Collection[str]
) -> Result:
    """`memory` is for the bandwidth probe: far more bytes than the caches hold, on the workload's device."""
    torch.manual_seed(0)
    with memory.device:
        trial = workload.prepare(workload.shape)
    held_bytes = 0 if memory.is_cuda else trial.held_bytes
    peak_bytes, baseline_peak_bytes = (_peak_bytes(side, held_bytes) for side in (trial.ours, trial.baseline))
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
        baseline=workload.baseline,
        seconds=ours,
        baseline_seconds=baseline or None,
        ratio=baseline / ours or None,
        floor_seconds=floor,
        operations_per_second=rates[0] if rates else None,
        bytes_per_second=rates[1] if rates else None,
        target_ratio=workload.target_ratio,
        target_seconds=workload.target_seconds,
        meets_target=meets_target,
        peak_bytes=peak_bytes,
        baseline_peak_bytes=baseline_peak_bytes,
        error=error,
        correct=error <= trial.tolerance,
        rounds=len(samples[0]),
        libraries=compared,
    )
