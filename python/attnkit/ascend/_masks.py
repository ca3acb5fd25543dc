"""Turns ATB's masks into paged_attention's, which are additive and broadcast to [query rows, heads, keys]."""

from typing import NamedTuple

import numpy as np

from attnkit._arrays import AnyArray, indices

ALIBI, SPEC = 2, 3


class Batch(NamedTuple):
    heads: int
    counts: list[int]  # of each sequence's query rows
    lengths: list[int]  # of each sequence, or under compression of each of its KV heads
    rows: int


def from_nz(mask: AnyArray, mask_type: int, batch: Batch) -> AnyArray:
    """`mask` is [X, W / 16, R, 16]. Only the rows in use are copied."""
    if mask_type == SPEC:
        return mask[0, :, : batch.rows].swapaxes(0, 1).reshape(batch.rows, 1, -1)
    if mask_type == ALIBI:
        return mask[:, :, 0].reshape(len(mask) // batch.heads, batch.heads, -1)
    sequences = len(batch.counts)
    first_rows = mask[: sequences if len(mask) == sequences else 1, :, 0]
    return first_rows.reshape(len(first_rows), 1, -1)


def _with_all_axes(mask: AnyArray, mask_type: int) -> AnyArray:
    """Views the mask as [sequence, head, token, key]."""
    if mask.ndim == 2:
        return mask[None, None]
    if mask.ndim == 4:
        return mask
    return mask[None] if mask_type == ALIBI else mask[:, None]


def from_nd(mask: AnyArray, mask_type: int, batch: Batch) -> AnyArray:
    if mask_type == SPEC:
        return mask[: batch.rows, None]
    square = mask.ndim == 2 and mask.shape[0] == mask.shape[1]
    full = _with_all_axes(mask, mask_type)
    if not square and max(batch.counts) == 1 == min(batch.counts):
        return full[: batch.rows, :, 0]

    counts = np.array(batch.counts)
    sequences = np.arange(len(counts)).repeat(counts)
    tokens = np.arange(batch.rows) - (counts.cumsum() - counts)[sequences]
    if not square:
        return full[indices(mask, sequences * (len(full) > 1)), :, indices(mask, tokens)]
    # A square mask's row is the token's position, which under compression differs from head to head.
    lengths = np.reshape(batch.lengths, (len(counts), -1))[sequences]
    positions = lengths + (tokens - counts[sequences])[:, None]
    if positions.shape[1] > 1:
        positions = positions.repeat(batch.heads // positions.shape[1], 1)
    return mask[indices(mask, positions)]
