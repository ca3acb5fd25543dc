"""Fused attention operators for PyTorch tensors and NumPy arrays."""

import importlib
import os
from types import ModuleType

# First, as it loads PyTorch and the kernels in the right order.
from attnkit import _arrays  # noqa: F401

# isort: split
from attnkit import _core
from attnkit._ops.planning import plan
from attnkit._ops.plans import Plan
from attnkit._ops.serving import (
    compress_kv_cache,
    lightning_indexer,
    paged_attention,
    rope_quant_kvcache,
    sparse_attention,
    write_kv_cache,
)
from attnkit._ops.training import attention, floyd_attention, merge_attention
from attnkit._sdpa.function import scaled_dot_product_attention
from attnkit._sdpa.override import override_sdpa

__all__ = [
    "Plan",
    "attention",
    "check_errors",
    "compress_kv_cache",
    "floyd_attention",
    "isa",
    "lightning_indexer",
    "merge_attention",
    "override_sdpa",
    "paged_attention",
    "plan",
    "rope_quant_kvcache",
    "scaled_dot_product_attention",
    "sparse_attention",
    "write_kv_cache",
]
__version__ = _core.version()

# A forked child has none of its parent's OpenMP threads. Ending the pool before a fork lets it start its own.
os.register_at_fork(before=_core.release_threads)


def isa() -> str:
    """The instruction set in use: the best that the CPU has, capped by ``ATTNKIT_ISA``."""
    return _core.isa()


def check_errors() -> None:
    """Waits for the GPUs, and raises ``ValueError`` if a kernel has met a bad length, page, slot or index.

    On the CPU each call raises its own.
    """
    _core.check_errors()


def __getattr__(name: str) -> ModuleType:
    if name in ("ascend", "cache", "distributed", "flash_attn", "floydnet", "hf", "reference"):
        return importlib.import_module(f"attnkit.{name}")
    raise AttributeError(f"module 'attnkit' has no attribute {name!r}")
