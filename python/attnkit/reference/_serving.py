"""The serving operators, in NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, DType
from attnkit.reference._conversions import as_f64, as_numpy, like
from attnkit.reference._formats import CacheTarget, channels_of, read_rows


def _results(query: AnyArray, result: Any, lse: Any, out: AnyArray) -> Any:
    if out is None:
        out = like(query, result)
    else:
        out[...] = like(out, result, out.dtype)
    return out if lse is None else (out, like(query, lse))


def _softmax_attention(scores: Any, visible: Any, values: Any, sinks: Any) -> tuple[Any, Any]:
    """Scores [..., L], values [L, Dv] and sinks [..., 1] give the output [..., Dv] and the lse."""
    scores = np.where(visible, scores, -np.inf)
    top = np.maximum(scores.max(-1, keepdims=True, initial=np.finfo(np.float64).min), sinks)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True) + np.exp(sinks - top)
    # A value that is not finite reaches only the rows that see it.
    finite = np.isfinite(values)
    out = weights @ np.where(finite, values, 0) / np.where(total == 0, 1, total)
    if not finite.all():
        out[visible @ ~finite] = np.nan
    return out, (top + np.log(total))[..., 0]


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def paged_attention(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    block_tables: AnyArray,
    context_lens: AnyArray,
    *,
    query_lens: AnyArray = None,
    query_positions: AnyArray = None,
    max_context_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    lookahead: int | None = None,
    softcap: float | None = None,
    mask: AnyArray = None,
    alibi_slopes: AnyArray = None,
    sinks: AnyArray = None,
    sequence_scale: AnyArray = None,
    slot_bias: AnyArray = None,
    key_scale: AnyArray = None,
    key_zero: AnyArray = None,
    value_scale: AnyArray = None,
    value_zero: AnyArray = None,
    query_scale: AnyArray = None,
    probability_scale: AnyArray = None,
    share_prefixes: bool = False,
    out_dtype: DType = None,
    return_lse: bool = False,
    out: AnyArray = None,
    plan: object = None,
) -> Any:
    """It never rounds, so ``probability_scale`` and ``out_dtype`` have no effect."""
    tokens, heads, head_size = query.shape
    tables, lengths = as_numpy(block_tables).astype(np.int64), as_numpy(context_lens)
    kv_heads = tables.shape[1] if tables.ndim == 3 else key_cache.shape[2]
    group, page_size = heads // kv_heads, key_cache.shape[1]
    ends = np.cumsum(np.ones(len(tables), int) if query_lens is None else as_numpy(query_lens))
    queries = as_f64(query) * (1 if query_scale is None else as_f64(query_scale)[..., None])
    most_ahead = 0 if causal else np.inf if lookahead is None else lookahead
    if mask is not None:
        mask = np.where(as_numpy(mask), 0, -np.inf) if "bool" in str(mask.dtype) else as_f64(mask)
        mask = np.broadcast_to(mask, (tokens, heads, mask.shape[-1] if mask.ndim else 1))
    # With an int8 query the values' scale may belong to the query head.
    out_scale = 1
    if query_scale is not None and np.ndim(value_scale) == 2 and len(value_scale) == heads != kv_heads:
        out_scale, value_scale = as_f64(value_scale), None

    result = np.zeros((tokens, heads, channels_of(value_cache)))
    lse = np.zeros((tokens, heads))
    for b, kv_head in np.ndindex(len(tables), kv_heads):
        sequence = (b, kv_head) if tables.ndim == 3 else (b,)
        t = np.arange(ends[b - 1] if b else 0, ends[b])
        h = slice(kv_head * group, (kv_head + 1) * group)
        j = np.arange(lengths[sequence])
        p = lengths[sequence] - ends[b] + t if query_positions is None else as_numpy(query_positions)[t]
        distance = p[:, None, None] - j
        visible = (-distance <= most_ahead) & (distance < (np.inf if window is None else window))
        used = visible.any((0, 1))  # the table may hold anything elsewhere
        j, distance, visible = j[used], distance[..., used], visible[..., used]
        slots = tables[sequence][j // page_size] * page_size + j % page_size

        s = np.tensordot(
            queries[t, h], read_rows(key_cache, key_scale, key_zero, slots, kv_head, kv_heads).T, 1
        )
        if slot_bias is not None:
            s = s + as_f64(slot_bias[divmod(slots, page_size)])
        s = s * (head_size**-0.5 if scale is None else scale)
        if sequence_scale is not None:
            s = s * as_f64(sequence_scale)[b]
        if softcap:
            s = softcap * np.tanh(s / softcap)
        if alibi_slopes is not None:
            s = s - np.broadcast_to(as_f64(alibi_slopes), (len(tables), heads))[b, h, None] * abs(distance)
        if mask is not None:
            bias = mask[t, h][..., j if mask.shape[-1] > 1 else 0 * j]
            s, visible = s + bias, visible & (bias != -np.inf)
        result[t, h], lse[t, h] = _softmax_attention(
            s,
            np.broadcast_to(visible, s.shape),
            read_rows(value_cache, value_scale, value_zero, slots, kv_head, kv_heads),
            -np.inf if sinks is None else as_f64(sinks)[h, None],
        )
    return _results(query, result * out_scale, lse if return_lse else None, out)


def _token_sequences(
    key_cache: AnyArray, block_tables: AnyArray, context_lens: AnyArray, query_lens: AnyArray
) -> Iterator[tuple[int, int, int, int, Any]]:
    """Yields (token, KV head, the number of KV heads, the token's position, its sequence's slots)."""
    tables, lengths = as_numpy(block_tables).astype(np.int64), as_numpy(context_lens)
    counts = np.ones(len(tables), int) if query_lens is None else as_numpy(query_lens)
    kv_heads, page_size = tables.shape[1] if tables.ndim == 3 else key_cache.shape[2], key_cache.shape[1]
    for b, kv_head in np.ndindex(len(tables), kv_heads):
        sequence = (b, kv_head) if tables.ndim == 3 else (b,)
        j, end = np.arange(lengths[sequence]), int(counts[: b + 1].sum())
        for t in range(end - counts[b], end):
            yield (
                t,
                kv_head,
                kv_heads,
                len(j) - end + t,
                tables[sequence][j // page_size] * page_size + j % page_size,
            )


@np.errstate(invalid="ignore", over="ignore")
def lightning_indexer(
    query: AnyArray,
    key_cache: AnyArray,
    weights: AnyArray,
    block_tables: AnyArray,
    context_lens: AnyArray,
    *,
    query_lens: AnyArray = None,
    max_context_len: int | None = None,
    top_k: int = 2048,
    causal: bool = True,
    key_scale: AnyArray = None,
    return_scores: bool = False,
    plan: object = None,
) -> Any:
    """A score is rounded once, to fp32, and ranked as such."""
    shape = (len(query), block_tables.shape[1] if block_tables.ndim == 3 else key_cache.shape[2], top_k)
    indices, scores = np.full(shape, -1, np.int32), np.full(shape, -np.inf)
    for t, kv_head, kv_heads, position, slots in _token_sequences(
        key_cache, block_tables, context_lens, query_lens
    ):
        keys = read_rows(
            key_cache, key_scale, None, slots[: max(position + 1, 0)] if causal else slots, kv_head, kv_heads
        )
        q, w = (np.split(as_f64(x[t]), kv_heads)[kv_head] for x in (query, weights))
        score = (w[:, None] * np.maximum(q @ keys.T, 0)).sum(0).astype(np.float32)
        best = np.argsort(-score, kind="stable")[:top_k]  # which puts NaN last
        indices[t, kv_head, : len(best)], scores[t, kv_head, : len(best)] = best, score[best]
    return (like(query, indices), like(query, scores)) if return_scores else like(query, indices)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def sparse_attention(
    query: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    indices: AnyArray,
    block_tables: AnyArray,
    context_lens: AnyArray,
    *,
    query_lens: AnyArray = None,
    scale: float | None = None,
    key_scale: AnyArray = None,
    key_zero: AnyArray = None,
    value_scale: AnyArray = None,
    value_zero: AnyArray = None,
    return_lse: bool = False,
    out: AnyArray = None,
    plan: object = None,
) -> Any:
    tokens, heads, head_size = query.shape
    result, lse = np.zeros((tokens, heads, channels_of(value_cache))), np.zeros((tokens, heads))
    for t, kv_head, kv_heads, _, slots in _token_sequences(key_cache, block_tables, context_lens, query_lens):
        listed = as_numpy(indices[t, kv_head])
        chosen = (slots[listed[listed >= 0]], kv_head, kv_heads)
        h = np.split(np.arange(heads), kv_heads)[kv_head]
        s = as_f64(query[t])[h] @ read_rows(key_cache, key_scale, key_zero, *chosen).T
        s = s * (head_size**-0.5 if scale is None else scale)
        values = read_rows(value_cache, value_scale, value_zero, *chosen)
        result[t, h], lse[t, h] = _softmax_attention(s, np.ones(s.shape, bool), values, -np.inf)
    return _results(query, result, lse if return_lse else None, out)


def write_kv_cache(
    key: AnyArray,
    value: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    slots: AnyArray,
    *,
    key_scale: AnyArray = None,
    key_zero: AnyArray = None,
    value_scale: AnyArray = None,
    value_zero: AnyArray = None,
    key_residuals: AnyArray = None,
    residual_pages: AnyArray = None,
    plan: object = None,
) -> None:
    heads = key.shape[1]
    for rows, target in (
        (key, CacheTarget(key_cache, key_scale, key_zero, heads, key_residuals, residual_pages)),
        (value, CacheTarget(value_cache, value_scale, value_zero, heads)),
    ):
        places = np.ndindex(0 if rows is None else len(rows), heads)
        target.write({(int(slots[t]), h): rows[t, h] for t, h in places if slots[t] >= 0})


def rope_quant_kvcache(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    slots: AnyArray,
    *,
    interleaved: bool = False,
    plan: object = None,
    **scales_and_zeros: AnyArray,
) -> tuple[AnyArray, AnyArray]:
    rotated = cos.shape[1]
    first = slice(0, rotated, 2) if interleaved else slice(0, rotated // 2)
    second = slice(1, rotated, 2) if interleaved else slice(rotated // 2, rotated)

    def rope(x: Any) -> Any:
        partners = np.empty_like(x[..., :rotated])
        partners[..., first], partners[..., second] = -x[..., second], x[..., first]
        x[..., :rotated] = x[..., :rotated] * as_f64(cos)[:, None] + partners * as_f64(sin)[:, None]
        return x

    new_query, new_key = rope(as_f64(query)), rope(as_f64(key))
    write_kv_cache(like(key, new_key, key.dtype), value, key_cache, value_cache, slots, **scales_and_zeros)
    return like(query, new_query), like(key, new_key)


def compress_kv_cache(
    key: AnyArray,
    value: AnyArray,
    key_cache: AnyArray,
    value_cache: AnyArray,
    first_slots: AnyArray,
    sequence_lens: AnyArray,
    windows: AnyArray,
    *,
    merge_starts: AnyArray = None,
    key_scale: AnyArray = None,
    key_zero: AnyArray = None,
    value_scale: AnyArray = None,
    value_zero: AnyArray = None,
) -> AnyArray:
    heads = key.shape[1]
    bounds = [0, *np.cumsum(as_numpy(sequence_lens))]
    stored = np.zeros(tuple(windows.shape), np.int32)
    for rows, cache, scale, zero in (
        (key, key_cache, key_scale, key_zero),
        (value, value_cache, value_scale, value_zero),
    ):
        placed: dict[tuple[int, int], Any] = {}
        for b, head in np.ndindex(stored.shape):
            if rows is None or first_slots[b, head] < 0:
                continue
            kept, window = list(rows[bounds[b] : bounds[b + 1], head]), int(windows[b, head])
            if merge_starts is None:
                kept = kept[max(len(kept) - window, 0) :]
            elif (start := int(merge_starts[b, head])) >= 0 and window > 0:
                kept[start : start + window] = [np.mean([as_f64(x) for x in kept[start : start + window]], 0)]
            placed |= {(slot, head): row for slot, row in enumerate(kept, int(first_slots[b, head]))}
            stored[b, head] = len(kept)
        CacheTarget(cache, scale, zero, heads).write(placed)
    return like(key, stored)
