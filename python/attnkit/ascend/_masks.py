"""Turns ATB's masks into paged_attention's, which are additive and broadcast to [query rows, heads, keys]."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from attnkit._arrays import AnyArray, indices, library_of, rows_at

ALIBI, SPEC = 2, 3
MASK_FREE, NORM_COMPRESS = 4, 5  # their masks are fixed triangles, which stand for causality
_LEAST_WORK_TO_LOOK = 1 << 22  # scores for each sequence, below which looking costs more than it saves
_ROWS_AT_ONCE = 256
_UNDERFLOW = -104  # its exponential is 0 in fp32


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


def is_only_causal(mask: AnyArray, batch: Batch, largest_score: Callable[[], float]) -> bool:
    """Whether a SPEC mask [rows, keys] does no more than ``causal=True``, which reads no mask for each head.

    ATB's masks hide with a finite number, such as -10000. That is final only if no score makes up for it.
    """
    work = batch.heads * sum(
        count * length for count, length in zip(batch.counts, batch.lengths, strict=True)
    )
    if work < _LEAST_WORK_TO_LOOK * len(batch.counts):
        return False
    library, weakest, row = library_of(mask), -math.inf, 0
    for count, length in zip(batch.counts, batch.lengths, strict=True):
        for first in range(0, count, _ROWS_AT_ONCE):
            rows = mask[row + first : row + min(first + _ROWS_AT_ONCE, count), :length]
            start = length - count + first
            before, square, after = (
                rows[:, :start],
                rows[:, start : start + len(rows)],
                rows[:, start + len(rows) :],
            )
            if (start and _largest_size(before) != 0) or _largest_size(library.tril(square)) != 0:
                return False
            # The diagonal block's visible part is 0, so taking infinity from it leaves only the hidden part.
            tops = [(square + library.tril(library.full_like(square, -math.inf))).max()]
            tops += [library.amax(after)] if after.shape[1] else []
            if not all(top < 0 for top in tops):
                return False
            weakest = max(weakest, *map(float, tops))
        row += count
    return weakest == -math.inf or weakest + 2 * largest_score() < _UNDERFLOW


def _largest_size(x: AnyArray) -> float:
    """It is NaN if an entry is."""
    least, most = (x.min(), x.max()) if isinstance(x, np.ndarray) else x.detach().aminmax()
    return max(float(most), -float(least))


def score_bound(query: AnyArray, keys: AnyArray, tables: AnyArray, lengths: list[int]) -> float:
    """No unscaled score is larger. A block outside the cache is left for the kernel to refuse."""
    library, slots = library_of(query), keys.shape[1]
    pages = library.concatenate([tables[i, : -(-length // slots)] for i, length in enumerate(lengths)])
    used = rows_at(keys, pages.clip(0, len(keys) - 1))
    return int(query.shape[2]) * _largest_size(query) * _largest_size(used)
