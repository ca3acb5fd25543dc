"""Attention over a cache, after appending to it. A cache without pages is one page for each sequence."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import raising_argument_errors
from attnkit._ops.planning import plan
from attnkit._ops.serving import paged_attention, write_kv_cache
from attnkit.flash_attn._arguments import (
    as_integer,
    check_indices,
    check_range,
    check_shape,
    heads_first,
    is_readable,
    score_options,
)
from attnkit.flash_attn._rotary import Rotary

# Left padding is hidden by a mask with a row for each query. Past this many, it is a call for each sequence.
_MOST_MASKED_QUERIES = 64


@raising_argument_errors
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends any ``k`` and ``v`` to the caches in place, and attends over them. It has no gradient.

    The arguments that are not listed are :func:`flash_attn_func`'s.

    Args:
        q: [B, Lq, Hq, D].
        k_cache, v_cache: [B or more, capacity, Hkv, D], or with ``block_table`` P pages, [P, S, Hkv, D].
        k, v: [B, N, Hkv, D]. They go to the positions from ``cache_seqlens`` on.
        rotary_cos, rotary_sin: [positions, R / 2]. They rotate the first R channels of ``k`` at its
            positions. The queries are rotated at the positions from ``cache_seqlens`` on if there is
            causality or a window, and otherwise all at ``cache_seqlens``.
        cache_seqlens: a number or [B]: where each sequence ends before ``k``. By default the caches are full.
        cache_batch_idx: [B]. Each sequence's row of the caches.
        cache_leftpad: [B]. Where each sequence starts.
        block_table: [B, W]. Each sequence's pages, in place of ``cache_batch_idx``.
        rotary_interleaved: pairs each channel with its neighbour, and not with the one R / 2 further on.
        num_splits: a hint for speed. attnkit splits a sequence at places that depend on it alone, so any
            value gives the result that does not depend on the batch, as 1 does in FlashAttention.

    Returns:
        out [B, Lq, Hq, D], or with ``return_softmax_lse`` that and the fp32 log-sum-exp [B, Hq, Lq].
    """
    check_shape("q", q, "B", "Lq", "Hq", "D")
    batch, queries, _, size = q.shape
    check_shape("k_cache", k_cache, "pages", "slots", "Hkv", size)
    check_shape("v_cache", v_cache, *k_cache.shape[:3], "Dv")
    if as_integer("num_splits", num_splits) < 0:
        raise ValueError(f"flash_attn: num_splits is {num_splits}, but needs to be at least 0")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    tables = _tables(batch, k_cache, cache_batch_idx, block_table)
    appended = _check_appended(batch, k_cache, v_cache, k, v, cache_seqlens)
    starts = _lengths(cache_seqlens, tables, tables.shape[1] * k_cache.shape[1], appended)
    lengths = starts + appended if appended else starts
    options["query_lens"] = None if queries == 1 else torch.full_like(starts, queries)
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        options["max_context_len"] = as_integer("cache_seqlens", cache_seqlens) + appended
    options["return_lse"] = return_softmax_lse
    visible = None if cache_leftpad is None else _past_the_padding(cache_leftpad, lengths, tables, k_cache)
    query = q.flatten(0, 1)

    if k is None or v is None:
        if rotary_cos is not None or rotary_sin is not None:
            raise ValueError("flash_attn: rotary_cos and rotary_sin are given, but need k and v to append")
    else:
        if is_readable(lengths):  # a call that attention would refuse has to leave the caches as they are
            checked = plan(paged_attention, query, k_cache, v_cache, tables, lengths, **options)
            options["plan"] = checked if visible is None else None
        positions = _positions(starts, appended)
        write = k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, _slots(tables, positions, k_cache)
        if rotary_cos is None and rotary_sin is None:
            write_kv_cache(*write)
        else:
            advances = causal or options["window"] is not None or options["lookahead"] is not None
            same = queries == appended and (advances or queries == 1)
            query_positions = None if same else _positions(starts, queries, step=int(advances))
            rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, size)
            query = rotary.rotate_and_write(query, query_positions, positions, *write)

    results = _attend(query, k_cache, v_cache, tables, lengths, visible, queries, options)
    out = (results[0] if return_softmax_lse else results).unflatten(0, (batch, queries))
    return (out, heads_first(results[1].unflatten(0, (batch, queries)))) if return_softmax_lse else out


def _tables(batch: int, cache: Tensor, cache_batch_idx: Tensor | None, block_table: Tensor | None) -> Tensor:
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("flash_attn: cache_batch_idx is given, but needs a cache without block_table")
        check_indices("block_table", block_table, batch, "W")
        return block_table
    if cache_batch_idx is not None:
        check_indices("cache_batch_idx", cache_batch_idx, batch)
        check_range("cache_batch_idx", cache_batch_idx, cache.shape[0] - 1, "the cache's last row")
        return cache_batch_idx[:, None]
    if cache.shape[0] < batch:
        raise ValueError(f"flash_attn: k_cache has {cache.shape[0]} rows, but needs q's {batch}")
    return torch.arange(batch, device=cache.device)[:, None]


def _check_appended(
    batch: int, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None, cache_seqlens: Any
) -> int:
    """Returns how many tokens each sequence gains."""
    if k is None and v is None:
        return 0
    if k is None or v is None or cache_seqlens is None:
        missing = "k" if k is None else "v" if v is None else "cache_seqlens"
        raise ValueError(f"flash_attn: {missing} is missing, but appending needs k, v and cache_seqlens")
    check_shape("k", k, batch, "N", *k_cache.shape[2:])
    check_shape("v", v, *k.shape[:3], v_cache.shape[3])
    return k.shape[1]


def _lengths(cache_seqlens: Any, tables: Tensor, capacity: int, appended: int) -> Tensor:
    if not isinstance(cache_seqlens, Tensor):
        length = capacity if cache_seqlens is None else as_integer("cache_seqlens", cache_seqlens)
        cache_seqlens = torch.full((tables.shape[0],), length, device=tables.device)
    check_indices("cache_seqlens", cache_seqlens, tables.shape[0])
    check_range(
        "cache_seqlens",
        cache_seqlens,
        capacity - appended,
        "the room in a row of k_cache or block_table, less k",
    )
    lengths: Tensor = cache_seqlens
    return lengths


def _past_the_padding(cache_leftpad: Tensor, lengths: Tensor, tables: Tensor, cache: Tensor) -> Tensor:
    """The mask [B, 1, keys]. Windows and ALiBi depend only on distances, which the padding leaves alone."""
    check_indices("cache_leftpad", cache_leftpad, tables.shape[0])
    capacity = tables.shape[1] * cache.shape[1]
    check_range("cache_leftpad", cache_leftpad, capacity, "the cache's capacity")
    width = max(lengths.tolist(), default=0) if is_readable(lengths) else capacity
    return torch.arange(width, device=cache.device) >= cache_leftpad[:, None, None]


def _positions(starts: Tensor, count: int, step: int = 1) -> Tensor:
    """[B, count]."""
    first = starts.long()[:, None]
    return first if count == 1 else first + step * torch.arange(count, device=starts.device)


def _slots(tables: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
    page_size = cache.shape[1]
    if tables.shape[1] == 1 and is_readable(positions):  # they have been checked
        return torch.add(positions, tables, alpha=page_size).flatten()
    # The look-up has bounds, so a position past the capacity never lands in another sequence's row.
    pages = tables.gather(1, positions // page_size)
    return torch.add(positions % page_size, pages, alpha=page_size).flatten()


def _attend(
    query: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    tables: Tensor,
    lengths: Tensor,
    visible: Tensor | None,
    queries: int,
    options: dict[str, Any],
) -> Any:
    if visible is None or queries <= _MOST_MASKED_QUERIES or len(tables) == 0:
        mask = None if visible is None else visible.repeat_interleave(queries, 0)
        return paged_attention(query, k_cache, v_cache, tables, lengths, mask=mask, **options)
    slopes, parts = options["alibi_slopes"], []
    if slopes is not None and slopes.ndim == 2:
        check_shape("alibi_slopes", slopes, len(tables), "Hq")
    for index, own_query in enumerate(query.split(queries)):
        one = slice(index, index + 1)
        own = {**options, "query_lens": options["query_lens"][one], "mask": visible[one]}
        if slopes is not None and slopes.ndim == 2:
            own["alibi_slopes"] = slopes[one]
        parts.append(paged_attention(own_query, k_cache, v_cache, tables[one], lengths[one], **own))
    return [torch.cat(x) for x in zip(*parts, strict=True)] if options["return_lse"] else torch.cat(parts)
