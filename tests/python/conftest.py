import importlib.util
import os
import sys

import pytest
import torch

# `make test-emulated` puts another build of the kernels in place of the installed one.
if other_core := os.environ.get("ATTNKIT_TEST_CORE"):
    spec = importlib.util.spec_from_file_location("attnkit._core", other_core)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

from attnkit import _core, ascend

# `make release-check` multiplies the seeds of every property test.
SEED_FACTOR = int(os.environ.get("ATTNKIT_SEED_FACTOR", "1"))


@pytest.fixture(params=_core.supported_isas())
def isa(request):
    """Runs a test once on each instruction set that the CPU has."""
    _core.force_isa(request.param)
    yield request.param
    _core.force_isa(None)


@pytest.fixture
def seeds():
    return lambda count: range(count * SEED_FACTOR)


@pytest.fixture(autouse=True)
def _seeded_and_threads_restored():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def profile():
    """Sets the Ascend profile for one test."""
    yield ascend.set_profile
    ascend.set_profile("910B")
