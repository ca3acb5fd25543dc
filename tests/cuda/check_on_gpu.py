"""The steps of `make gpu-check`. Each has a time limit, and all run even if one fails."""

import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import time

import torch

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Without site's hooks an editable install cannot take the place of the package that was just built.
BENCH = [sys.executable, "-S", "-m", "attnkit", "bench", "--device", "cuda", "--quick"]
SERVING = ["decode-gqa", "decode-int8", "decode-mla", "indexer", "--batch", "128"]
OTHERS = ["prefill", "floyd-forward", "floyd-train", "dense-train", "merge", "write", "rope", "call"]


def start(command, **variables):
    log = tempfile.TemporaryFile("w+")  # noqa: SIM115
    # In a session of its own, so that stopping a sanitizer stops the program under it.
    return subprocess.Popen(
        command, env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
    ), log


def failures(steps, seconds):
    """The steps run side by side."""
    deadline = time.monotonic() + seconds
    for name, (process, log) in steps.items():
        try:
            process.wait(max(deadline - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            name = f"{name} (stopped after {seconds} s)"
        log.seek(0)
        print(f"== {name}\n{log.read()[-6000:]}", flush=True)
        if process.returncode != 0:
            yield name


def main(package, *tests):
    if not torch.cuda.is_available():
        return "gpu-check: PyTorch finds no GPU"
    if not shutil.which("compute-sanitizer"):
        return "gpu-check: compute-sanitizer is not on the PATH"
    os.environ["PYTHONPATH"] = os.pathsep.join([os.path.abspath(package), *sys.path[1:]])
    core = str(next(pathlib.Path(package).glob("attnkit/_core*.so")))
    on_gpu = {"ATTNKIT_TEST_CORE": core, "ATTNKIT_TEST_CUDA": "gpu", "OMP_NUM_THREADS": "2"}
    checks = {test: start([*PYTEST, test], **on_gpu) for test in tests}
    checks["machine code"] = start([sys.executable, "tests/cuda/check_machine_code.py", core])
    for tool in "memcheck", "racecheck", "synccheck":
        sanitizer = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "kns=attnkit",
        ]
        small = [*PYTEST, "tests/python/ops/test_cuda.py", "-k", "every_kernel or bad_value"]
        # Uncached, each tensor is an allocation whose end the sanitizer knows.
        checks[tool] = start([*sanitizer, *small], **on_gpu, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    failed = list(failures(checks, 170))
    for name, workloads in ("serving benchmark", SERVING), ("other benchmarks", OTHERS):
        failed += failures({name: start([*BENCH, *workloads])}, 70)
    return f"gpu-check: failed: {', '.join(failed)}" if failed else print("gpu-check: passed")


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
