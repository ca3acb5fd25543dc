"""What Ascend's attention functions share: sequences of queries and of keys, and which keys a query sees."""

import itertools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import attnkit
from attnkit._arrays import HAVE_TORCH, AnyArray, indices
from attnkit.ascend._contracts import AscendError, require, require_tensors

if TYPE_CHECKING or HAVE_TORCH:
    import torch

NO_LIMIT = 2**31 - 1
NO_LIMIT_64 = 2**63 - 1  # the default of the indexer and of sparse attention
_COMPRESSED_SIZE = 2048


class Band(NamedTuple):
    """A query at position p sees the keys from p - ``before`` to p + ``after``.

    The last query stands at the last key, or with ``top_left`` the first at the first.
    """

    before: int = NO_LIMIT
    after: int = NO_LIMIT
    top_left: bool = False


CAUSAL = Band(after=0)


class Batch(NamedTuple):
    """The sequences' lengths. A mask is [sequence or 1, head or 1, query, key]."""

    queries: list[int]
    keys: list[int]

    def cropped(self, op: str, name: str, mask: AnyArray, heads: int) -> AnyArray:
        """Checks that a mask with all four axes covers the sequences, and leaves out the rest of it."""
        rows, columns = max(self.queries, default=0), max(self.keys, default=0)
        fits = mask.ndim == 4 and mask.shape[0] in (1, len(self.queries)) and mask.shape[1] in (1, heads)
        if not fits or mask.shape[2] < rows or mask.shape[3] < columns:
            raise AscendError(
                f"{op}: {name} amounts to the shape {list(mask.shape)}, but needs 1 or {len(self.queries)} "
                f"sequences, 1 or {heads} heads, and at least {rows} rows of {columns} keys"
            )
        return mask[:, :, :rows, :columns]

    def offsets(self, like: AnyArray, top_left: bool = False) -> AnyArray:
        """Each key's position less each query's, as [sequence, 1, query, key]."""
        first = [0] if top_left else [k - q for q, k in zip(self.queries, self.keys, strict=True)]
        queries = indices(like, first)[:, None, None, None] + indices(like, range(max(self.queries)))[:, None]
        return indices(like, range(max(self.keys))) - queries

    def options(self, like: AnyArray, band: Band, mask: AnyArray) -> dict[str, Any]:
        """:func:`attnkit.attention`'s options for the band and a mask."""
        if band.before < 0 or band.after < 0:  # a band that leaves out the query's own position
            offsets = self.offsets(like, band.top_left)
            return {"causal": False, "mask": both((offsets >= -band.before) & (offsets <= band.after), mask)}
        return {
            "causal": band.after == 0,
            "lookahead": band.after if 0 < band.after < NO_LIMIT else None,
            "window": band.before + 1 if band.before < NO_LIMIT else None,
            "top_left": band.top_left and self.queries != self.keys,
            "mask": mask,
        }

    def packing(self, like: AnyArray) -> dict[str, AnyArray]:
        starts = ([0, *itertools.accumulate(lengths)] for lengths in self)
        return dict(zip(("cu_seqlens_q", "cu_seqlens_k"), (indices(like, x) for x in starts), strict=True))

    def places(self, like: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Each query's sequence, and its number within that."""
        counts = indices(like, self.queries)
        sequences = torch.repeat_interleave(counts)
        return sequences, torch.arange(len(sequences), device=like.device) - (counts.cumsum(0) - counts)[
            sequences
        ]


def both(is_seen: AnyArray, mask: AnyArray) -> AnyArray:
    """Joins a boolean mask with another, which may be additive. Either may be None."""
    if is_seen is None or mask is None:
        return mask if is_seen is None else is_seen
    return is_seen & mask if mask.dtype == torch.bool else torch.where(is_seen, mask, -torch.inf)


def require_triangle(op: str, name: str, mask: AnyArray, size: int) -> None:
    """A compressed mask is a fixed triangle that stands for any causal mask, so only its edge is read."""
    if tuple(mask.shape[-2:]) != (size, size) or math.prod(mask.shape) != size * size:
        raise AscendError(f"{op}: {name} has shape {list(mask.shape)}, but this mode needs [{size}, {size}]")
    square = mask.reshape(size, size)
    is_triangle = not (square.diagonal() != 0).any() and (square.diagonal(1) != 0).all() and not square[-1, 0]
    require(is_triangle, f"{op}: {name} needs to be 0 on and below its diagonal, and not 0 above it")


def sparse_mode_of(
    op: str, batch: Batch, heads: int, mode: int, mask: AnyArray, before: int, after: int
) -> tuple[Band, AnyArray]:
    """The band and the boolean mask for CANN's ``sparse_mode`` 0 to 4. In its own mask, 1 hides."""
    if mask is None:
        require(mode == 0, f"{op}: sparse_mode is {mode}, which needs atten_mask")
        return Band(), None
    require_tensors(op, atten_mask=mask)
    is_flags = mask.dtype in (torch.bool, torch.int8, torch.uint8)
    require(is_flags, f"{op}: atten_mask has dtype {mask.dtype}, but needs bool, int8 or uint8")
    if mode >= 2:
        require_triangle(op, "atten_mask", mask, _COMPRESSED_SIZE)
        return {2: Band(after=0, top_left=True), 3: CAUSAL, 4: Band(before, after)}[mode], None
    mask = mask[None, None] if mask.ndim == 2 else mask[:, None] if mask.ndim == 3 else mask
    return Band(before, after, True) if mode == 0 else Band(), batch.cropped(
        op, "atten_mask", mask, heads
    ) == 0


def attend(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    batch: Batch,
    band: Band,
    mask: AnyArray = None,
    block_tables: AnyArray = None,
    **options: Any,
) -> tuple[AnyArray, AnyArray]:
    """Returns the output and the log-sum-exp, with the query's leading axes. Its unused rows get 0 and -inf.

    The query is [B, S, N, D] or [T, N, D]. So are the keys and values, unless they are in pages.
    """
    options |= batch.options(query, band, mask)
    is_packed, tokens = query.ndim == 3, sum(batch.queries)
    is_full = tokens == query.shape[:-2].numel()
    if block_tables is None and is_packed:
        used = slice(sum(batch.keys))
        results = attnkit.attention(
            query[:tokens], key[used], value[used], **batch.packing(query), **options, return_lse=True
        )
        return _with_unused_rows(query, slice(tokens), *results)
    if block_tables is None:
        if is_full and "key_scale" not in options and sum(batch.keys) == key.shape[:2].numel():
            out, lse = attnkit.attention(query, key, value, **options, return_lse=True)
            return out, lse
        block_tables = indices(query, range(len(key)))[:, None]  # each sequence is one page

    top_left, mask = options.pop("top_left", False), options["mask"]
    rows: Any = slice(tokens)
    if top_left or mask is not None or not (is_packed or is_full):
        sequences, numbers = batch.places(query)
        rows = rows if is_packed else (sequences, numbers)
        options["query_positions"] = numbers if top_left else None
        if mask is not None:
            options["mask"] = mask[sequences if len(mask) > 1 else torch.zeros_like(numbers), :, numbers]
    results = attnkit.paged_attention(
        query.flatten(0, -3) if is_full else query[rows],
        key,
        value,
        block_tables[: len(batch.keys)],
        indices(query, batch.keys),
        query_lens=indices(query, batch.queries),
        return_lse=True,
        **options,
    )
    return _with_unused_rows(query, rows, *results)


def _with_unused_rows(query: AnyArray, rows: Any, out: AnyArray, lse: AnyArray) -> tuple[AnyArray, AnyArray]:
    shape = query.shape[:-1]
    if lse.numel() == shape.numel():
        return out.view(*shape, out.shape[-1]), lse.view(shape)
    all_out, all_lse = out.new_zeros(*shape, out.shape[-1]), lse.new_full(shape, -torch.inf)
    all_out[rows], all_lse[rows] = out, lse
    return all_out, all_lse
