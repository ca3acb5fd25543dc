"""Dropout's counter-based generator, in NumPy. It drops the weights that the kernels drop."""

import math
from typing import Any

import numpy as np


def dropout_gains(chance: float, seed: int, rows: Any, keys: int) -> Any:
    """Each weight's factor [..., keys], for the rows with these numbers [...]: 0, or 1 / (1 - chance)."""
    # SplitMix64 gives each row 64 bits.
    state = (rows[..., None].astype(np.uint64) + 1) * 0x9E3779B97F4A7C15 + seed % 2**64
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9
    state = (state ^ state >> 27) * 0x94D049BB133111EB
    state ^= state >> 31
    # MurmurHash3's finaliser mixes their two halves with the key's position.
    bits = np.arange(keys, dtype=np.uint32) + state.astype(np.uint32)
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13 ^ (state >> 32).astype(np.uint32)) * 0xC2B2AE35
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    return (bits >= math.floor(chance * (2**32 - 1) + 0.5)) * (1 / (1 - chance) if chance < 1 else 0.0)
