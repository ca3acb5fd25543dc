"""The stages of `make gpu-check`.

Time on a GPU is often short. So the stages that tell most come first, every job has a time limit and writes
its log as it runs, and a job that fails stops no other.
"""

import argparse
import os
import pathlib
import signal
import subprocess
import sys
import time
from typing import NamedTuple

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Without site's hooks an editable install cannot take the place of the package that was just built.
BENCH = [sys.executable, "-S", "-m", "attnkit", "bench", "--device", "cuda", "--quick"]
SDPA = ["--peers", "torch.flash,torch.cudnn"]
LARGE_BATCH = ["--batch", "128"]
SMALL_TESTS = "tests/python/gpu/test_cuda_memory_safety.py"


class Job(NamedTuple):
    name: str
    command: list
    variables: tuple = ()


class Round(NamedTuple):
    """Jobs that run side by side."""

    jobs: list
    seconds: float


def benchmarks(*calls):
    """Each has the GPU to itself, and a process of its own, since a fault spoils a process's later calls."""
    return [Round([Job(f"bench-{call[0]}", [*BENCH, *call])], 40) for call in calls]


def stages(core, test_files):
    on_gpu = (("ATTNKIT_TEST_CORE", core), ("ATTNKIT_TEST_CUDA", "gpu"), ("OMP_NUM_THREADS", "2"))

    def sanitized(tool):
        sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--kernel-name=kns=attnkit"]
        command = [*sanitizer, *PYTEST, SMALL_TESTS]
        # Uncached, each tensor is an allocation whose end the sanitizer knows.
        return Job(tool, command, (*on_gpu, ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")))

    tests = [Job(pathlib.Path(file).stem, [*PYTEST, file], on_gpu) for file in test_files]
    return {
        "first": benchmarks(["prefill", "--length", "4096", "--queries", "4096", *SDPA])
        + benchmarks(["decode-gqa", *LARGE_BATCH, *SDPA], ["decode-mla", *LARGE_BATCH]),
        "tests": [Round(tests, 240)],
        "serving": benchmarks(
            *([name, *LARGE_BATCH] for name in ("decode-int8", "decode-fp8", "decode-int4", "indexer")),
            *([name] for name in ("decode-long", "write", "rope", "call")),
        ),
        "training": benchmarks(["dense-train"], ["floyd-forward"], ["floyd-train"], ["merge"]),
        "sanitizers": [Round([sanitized(tool) for tool in ("memcheck", "racecheck", "synccheck")], 170)],
        "machine-code": [
            Round([Job("machine-code", [sys.executable, "tests/cuda/check_machine_code.py", core])], 120)
        ],
    }


def start(job, log):
    with log.open("w") as output:
        # In a session of its own, so that stopping a sanitizer stops the program under it.
        return subprocess.Popen(
            job.command,
            env=os.environ | dict(job.variables, PYTHONUNBUFFERED="1"),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )


def run(jobs, seconds, folder):
    """Returns the names of the jobs that failed."""
    deadline = time.monotonic() + seconds
    logs = [folder / f"{job.name}.log" for job in jobs]
    failed = []
    for job, log, process in zip(jobs, logs, list(map(start, jobs, logs)), strict=True):
        try:
            verdict = "failed" if process.wait(max(deadline - time.monotonic(), 0.1)) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            verdict = f"stopped after {seconds} s"
        print(f"== {job.name}: {verdict}\n{log.read_text(errors='replace')[-3000:]}", flush=True)
        with (folder / "summary.txt").open("a") as summary:
            print(f"{job.name}: {verdict}", file=summary)
        failed += [job.name] * (verdict != "passed")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=pathlib.Path)
    parser.add_argument("--results", type=pathlib.Path, required=True, help="the folder for the logs")
    parser.add_argument("--stages", nargs="*", choices=list(stages("", [])), help="by default, all")
    parser.add_argument("--tests", nargs="+", required=True, help="the files that the stage `tests` runs")
    arguments = parser.parse_args()

    os.environ["PYTHONPATH"] = os.pathsep.join([str(arguments.package.resolve()), *sys.path[1:]])
    known = stages(str(next(arguments.package.glob("attnkit/_core*.so"))), arguments.tests)
    arguments.results.mkdir(parents=True, exist_ok=True)
    rounds = (each for stage in arguments.stages or known for each in known[stage])
    failed = [name for each in rounds for name in run(*each, arguments.results)]
    return f"gpu-check: failed: {', '.join(failed)}" if failed else print("gpu-check: passed")


if __name__ == "__main__":
    sys.exit(main())
