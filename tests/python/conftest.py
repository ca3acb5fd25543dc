import os

import pytest
import torch

from attnkit import _core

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
