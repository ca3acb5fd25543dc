"""These tests run in vLLM's own environment: see `make test-vllm`."""

import os

import pytest

# vLLM reads these as it is imported. The first four keep it from reaching beyond this machine.
os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "ATTNKIT_VLLM": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that a test sees the engine's calls
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    # With no GPU in sight vLLM accepts a Triton that has no driver, and its interpreter runs the kernels.
    "CUDA_VISIBLE_DEVICES": "",
    "TRITON_INTERPRET": "1",
}


@pytest.fixture(autouse=True)
def _models_inspected_here(monkeypatch):
    """vLLM would start another Python, and import itself again, to look at each kind of model."""
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of CI, and run by `make release-check`")
