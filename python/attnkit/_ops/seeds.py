"""Dropout's seed. It is an int64 array with no axes, so that a graph that is replayed reads a new one."""

from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, dtype_named, is_array, library_of

# What each row adds to the seed, in src/ops/common/dropout.h.
_ROW_STEP = 0x9E3779B97F4A7C15


def draw_seed(like: AnyArray) -> AnyArray:
    """From the default generator of the array's library and device.

    PyTorch's own operator draws it, so ``torch.compile``, ``vmap`` and checkpointing treat it as any other.
    """
    if isinstance(like, np.ndarray):
        return np.array(np.random.randint(1 << 62, dtype=np.int64))
    return library_of(like).randint(1 << 62, (), device=like.device)


def as_seed(like: AnyArray, seed: Any) -> AnyArray:
    """Draws a seed for None, and turns an integer into an array. Anything else is left to the checks."""
    if not is_array(like) or is_array(seed):
        return seed
    if seed is None:
        return draw_seed(like)
    if not isinstance(seed, (int, np.integer)):
        raise TypeError(
            f"attention: seed has type {type(seed).__name__}, but needs to be an integer or an array"
        )
    if not -(1 << 63) <= seed < 1 << 64:
        raise ValueError(f"attention: seed is {seed}, but needs to fit in 64 bits")
    return _as_int64(like, int(seed))


def seed_from_row(seed: Any, row: int) -> Any:
    """The seed of a call whose rows drop what those from ``row`` on would, in a call with ``seed``."""
    if not is_array(seed) or seed.dtype != dtype_named(seed, "int64"):
        return seed
    return (seed[None] + _as_int64(seed, row * _ROW_STEP % (1 << 64))).reshape(seed.shape)


def _as_int64(like: AnyArray, bits: int) -> AnyArray:
    number = bits - (1 << 64) if bits >= 1 << 63 else bits
    if isinstance(like, np.ndarray):
        return np.array(number, np.int64)
    return library_of(like).full((), number, dtype=dtype_named(like, "int64"), device=like.device)
