"""The serving operators, in NumPy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, DType, library_of


def _numpy(x: Any) -> Any:
    return x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x)


def _f64(x: Any) -> Any:
    return _numpy(x.double() if hasattr(x, "double") else x).astype(np.float64)


def _like(model: AnyArray, x: Any, dtype: DType = None) -> AnyArray:
    return library_of(model).asarray(np.array(x), dtype=dtype)


def _results(query: AnyArray, result: Any, lse: Any, out: AnyArray) -> Any:
    if out is None:
        out = _like(query, result)
    else:
        out[...] = _like(out, result, out.dtype)
    return out if lse is None else (out, _like(query, lse))


def _is_per_token(parameter: Any) -> bool:
    return np.ndim(parameter) > 2


def _read(cache: AnyArray, scale: Any, zero: Any, slots: Any, head: int, heads: int) -> Any:
    """The rows [len(slots), D] that one head holds at these slots."""
    place = (*divmod(slots, cache.shape[1]), head if cache.shape[2] > 1 else 0)
    channels = int(np.prod(cache.shape[3:]))

    def parameter(x: Any, default: float) -> Any:
        if x is None:
            return default
        return _f64(x[place]) if _is_per_token(x) else np.broadcast_to(_f64(x), (heads, channels))[head]

    return (_f64(cache[place]).reshape(-1, channels) - parameter(zero, 0)) * parameter(scale, 1)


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
    out_dtype: DType = None,
    return_lse: bool = False,
    out: AnyArray = None,
    plan: object = None,
) -> Any:
    """It never rounds, so ``probability_scale`` and ``out_dtype`` have no effect."""
    tokens, heads, head_size = query.shape
    tables, lengths = _numpy(block_tables).astype(np.int64), _numpy(context_lens)
    kv_heads = tables.shape[1] if tables.ndim == 3 else key_cache.shape[2]
    group, page_size = heads // kv_heads, key_cache.shape[1]
    ends = np.cumsum(np.ones(len(tables), int) if query_lens is None else _numpy(query_lens))
    queries = _f64(query) * (1 if query_scale is None else _f64(query_scale)[..., None])
    most_ahead = 0 if causal else np.inf if lookahead is None else lookahead
    if mask is not None:
        mask = np.where(_numpy(mask), 0, -np.inf) if "bool" in str(mask.dtype) else _f64(mask)
        mask = np.broadcast_to(mask, (tokens, heads, mask.shape[-1] if mask.ndim else 1))
    # With an int8 query the values' scale may belong to the query head.
    out_scale = 1
    if query_scale is not None and np.ndim(value_scale) == 2 and len(value_scale) == heads != kv_heads:
        out_scale, value_scale = _f64(value_scale), None

    result = np.zeros((tokens, heads, int(np.prod(value_cache.shape[3:]))))
    lse = np.zeros((tokens, heads))
    for b, kv_head in np.ndindex(len(tables), kv_heads):
        sequence = (b, kv_head) if tables.ndim == 3 else (b,)
        t = np.arange(ends[b - 1] if b else 0, ends[b])
        h = slice(kv_head * group, (kv_head + 1) * group)
        j = np.arange(lengths[sequence])
        p = lengths[sequence] - ends[b] + t if query_positions is None else _numpy(query_positions)[t]
        distance = p[:, None, None] - j
        visible = (-distance <= most_ahead) & (distance < (np.inf if window is None else window))
        used = visible.any((0, 1))  # the table may hold anything elsewhere
        j, distance, visible = j[used], distance[..., used], visible[..., used]
        slots = tables[sequence][j // page_size] * page_size + j % page_size

        s = np.tensordot(queries[t, h], _read(key_cache, key_scale, key_zero, slots, kv_head, kv_heads).T, 1)
        if slot_bias is not None:
            s = s + _f64(slot_bias[divmod(slots, page_size)])
        s = s * (head_size**-0.5 if scale is None else scale)
        if sequence_scale is not None:
            s = s * _f64(sequence_scale)[b]
        if softcap:
            s = softcap * np.tanh(s / softcap)
        if alibi_slopes is not None:
            s = s - np.broadcast_to(_f64(alibi_slopes), (len(tables), heads))[b, h, None] * abs(distance)
        if mask is not None:
            bias = mask[t, h][..., j if mask.shape[-1] > 1 else 0 * j]
            s, visible = s + bias, visible & (bias != -np.inf)
        result[t, h], lse[t, h] = _softmax_attention(
            s,
            np.broadcast_to(visible, s.shape),
            _read(value_cache, value_scale, value_zero, slots, kv_head, kv_heads),
            -np.inf if sinks is None else _f64(sinks)[h, None],
        )
    return _results(query, result * out_scale, lse if return_lse else None, out)


def _token_sequences(
    key_cache: AnyArray, block_tables: AnyArray, context_lens: AnyArray, query_lens: AnyArray
) -> Iterator[tuple[int, int, int, int, Any]]:
    """Yields (token, KV head, the number of KV heads, the token's position, its sequence's slots)."""
    tables, lengths = _numpy(block_tables).astype(np.int64), _numpy(context_lens)
    counts = np.ones(len(tables), int) if query_lens is None else _numpy(query_lens)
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
        keys = _read(
            key_cache, key_scale, None, slots[: max(position + 1, 0)] if causal else slots, kv_head, kv_heads
        )
        q, w = (np.split(_f64(x[t]), kv_heads)[kv_head] for x in (query, weights))
        score = (w[:, None] * np.maximum(q @ keys.T, 0)).sum(0).astype(np.float32)
        best = np.argsort(-score, kind="stable")[:top_k]  # which puts NaN last
        indices[t, kv_head, : len(best)], scores[t, kv_head, : len(best)] = best, score[best]
    return (_like(query, indices), _like(query, scores)) if return_scores else _like(query, indices)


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
    result, lse = np.zeros((tokens, heads, int(np.prod(value_cache.shape[3:])))), np.zeros((tokens, heads))
    for t, kv_head, kv_heads, _, slots in _token_sequences(key_cache, block_tables, context_lens, query_lens):
        listed = _numpy(indices[t, kv_head])
        chosen = (slots[listed[listed >= 0]], kv_head, kv_heads)
        h = np.split(np.arange(heads), kv_heads)[kv_head]
        s = _f64(query[t])[h] @ _read(key_cache, key_scale, key_zero, *chosen).T
        s = s * (head_size**-0.5 if scale is None else scale)
        values = _read(value_cache, value_scale, value_zero, *chosen)
        result[t, h], lse[t, h] = _softmax_attention(s, np.ones(s.shape, bool), values, -np.inf)
    return _results(query, result, lse if return_lse else None, out)


@np.errstate(divide="ignore", invalid="ignore")
def _store(row: Any, cache: AnyArray, scale: Any, zero: Any, slot: int, head: int, heads: int) -> None:
    """Puts one head's row [D] in a slot."""
    place = (*divmod(slot, cache.shape[1]), head if cache.shape[2] > 1 else 0)
    if _is_per_token(scale):
        scale[place] = _like(scale, abs(row).max(keepdims=True) / 127, scale.dtype)
        row = np.where(_f64(scale[place]) == 0, 0, row / _f64(scale[place]))
    elif scale is not None:
        shape = (heads, len(row))
        row = row / np.broadcast_to(_f64(scale), shape)[head]
        row = row + np.broadcast_to(_f64(0 if zero is None else zero), shape)[head]
    if scale is not None:
        row = np.clip(np.rint(np.nan_to_num(row)), -128, 127)
    cache[place] = _like(cache, row.reshape(cache.shape[3:]), cache.dtype)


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
    plan: object = None,
) -> None:
    heads = key.shape[1]
    for rows, *target in (key, key_cache, key_scale, key_zero), (value, value_cache, value_scale, value_zero):
        cache, scale, zero = target
        for token, head in np.ndindex(0 if rows is None else len(rows), heads):
            if slots[token] >= 0:
                _store(_f64(rows[token, head]), cache, scale, zero, int(slots[token]), head, heads)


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
        x[..., :rotated] = x[..., :rotated] * _f64(cos)[:, None] + partners * _f64(sin)[:, None]
        return x

    new_query, new_key = rope(_f64(query)), rope(_f64(key))
    write_kv_cache(_like(key, new_key, key.dtype), value, key_cache, value_cache, slots, **scales_and_zeros)
    return _like(query, new_query), _like(key, new_key)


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
    bounds = [0, *np.cumsum(_numpy(sequence_lens))]
    stored = np.zeros(tuple(windows.shape), np.int32)
    for rows, *target in (key, key_cache, key_scale, key_zero), (value, value_cache, value_scale, value_zero):
        cache, scale, zero = target
        for b, head in np.ndindex(stored.shape):
            if rows is None or first_slots[b, head] < 0:
                continue
            kept, window = _f64(rows[bounds[b] : bounds[b + 1], head]), int(windows[b, head])
            if merge_starts is None:
                kept = kept[max(len(kept) - window, 0) :]
            elif (start := int(merge_starts[b, head])) >= 0 and window > 0:
                kept = np.vstack([kept[:start], kept[start : start + window].mean(0), kept[start + window :]])
            for slot, row in enumerate(kept, int(first_slots[b, head])):
                _store(row, cache, scale, zero, slot, head, heads)
            stored[b, head] = len(kept)
    return _like(key, stored)
