"""The serving operators. docs/operators.md is their full reference."""

from typing import Any

from attnkit._arrays import AnyArray, Array, DType, as_array, is_array
from attnkit._ops import serving_operators
from attnkit._ops.dispatch import Operator


def paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_tables: Array,
    context_lens: Array,
    *,
    query_lens: Array | None = None,
    query_positions: Array | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    mask: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    sequence_scale: Array | None = None,
    slot_bias: Array | None = None,
    key_scale: Array | float | None = None,
    key_zero: Array | float | None = None,
    value_scale: Array | float | None = None,
    value_zero: Array | float | None = None,
    query_scale: Array | float | None = None,
    probability_scale: Array | None = None,
    out_dtype: DType = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Attention of T packed query tokens, from B sequences, over histories kept in P pages of S slots.

    Token i of a sequence of length L stands at position ``p = L - query_lens[b] + i``. It sees key j unless
    ``causal`` and j > p, or j <= p - ``window``, or the mask hides it. A row that sees no key gives 0.

    Args:
        query: [T, Hq, D].
        key_cache: [P, S, Hkv, D] or [P, S, Hkv, D / c, c], in the query's dtype or int8.
        value_cache: the same with Dv channels. It may be a view of ``key_cache``, as in MLA.
        block_tables: [B, W] page numbers, or [B, Hkv, W] for a history per head.
        context_lens: [B] or [B, Hkv]. A length counts the new tokens.
        query_lens: [B], summing to T. 1 each by default.
        query_positions: [T], in place of p.
        scale: 1 / sqrt(D) by default.
        softcap: scores become ``softcap * tanh(s / softcap)``.
        mask: broadcasts to [T, Hq, the longest length or more]. True attends; a float is added to the score.
        alibi_slopes: [Hq]. ``slope * |p - j|`` is taken from the score.
        sinks: [Hq]. One more logit, with no value.
        sequence_scale: [B]. Multiplies ``scale``.
        slot_bias: [P, S]. Added to ``q . k`` before scaling.
        key_scale, key_zero, value_scale, value_zero: an int8 cache holds ``(code - zero) * scale``. Each
            broadcasts to [Hkv, D], or is [P, S, Hkv, 1].
        query_scale: broadcasts to [T, Hq]. For an int8 query, with which both products run on integers.
        probability_scale: [Hq], at most 127. What an int8 query's probabilities are multiplied by before
            rounding. Without it the factor is chosen tile by tile.
        out_dtype: the result's dtype for an int8 query; fp32 by default.
        out: where to write the result.

    Returns:
        out [T, Hq, Dv], or with ``return_lse`` that and the fp32 log-sum-exp [T, Hq].
    """
    if (
        not return_lse
        and None is out is out_dtype is window is softcap is query_positions is mask is alibi_slopes is sinks
        and None is sequence_scale is slot_bias is key_scale is key_zero is value_scale is value_zero
        and None is query_scale is probability_scale
    ):
        return serving_operators.paged_attention_plain(
            query, key_cache, value_cache, block_tables, context_lens, query_lens, scale, causal
        )

    history = (query, key_cache, value_cache, block_tables, context_lens)
    score_options: Any = (
        window,
        softcap,
        query_positions,
        mask,
        alibi_slopes,
        sinks,
        sequence_scale,
        slot_bias,
    )
    scales: Any = (key_scale, key_zero, value_scale, value_zero, query_scale, probability_scale)
    options = (query_lens, scale, causal, *score_options, *[as_array(query, value) for value in scales])
    if out_dtype is not None and (out is not None or query_scale is None):
        raise ValueError("paged_attention: out_dtype is given, but needs an int8 query and no out")
    if out is None:
        results = serving_operators.paged_attention(*history, return_lse, out_dtype, *options)
        return tuple(results) if return_lse else results[0]
    return _attend_into(serving_operators.paged_attention_out, history, out, return_lse, options)


def _attend_into(operator: Operator, history: Any, out: AnyArray, return_lse: bool, options: Any) -> Any:
    query = history[0]
    operator.refuse_tracked(*history, out, *options)
    lse = serving_operators.empty_lse(query) if return_lse and is_array(query) else None
    operator(*history, out, lse, *options)
    return (out, lse) if return_lse else out


def lightning_indexer(
    query: Array,
    key_cache: Array,
    weights: Array,
    block_tables: Array,
    context_lens: Array,
    *,
    query_lens: Array | None = None,
    top_k: int = 2048,
    causal: bool = True,
    key_scale: Array | float | None = None,
    return_scores: bool = False,
) -> Any:
    """Each token's ``top_k`` best visible positions, for :func:`sparse_attention`.

    A key's score is the sum, over the query heads of its group, of ``weight * relu(q . k)``. ``weights`` is
    [T, Hq], and the other arguments are :func:`paged_attention`'s.

    Returns:
        int32 [T, Hkv, top_k]: by descending score, the lower position first among equals, NaN last, and
        then -1. With ``return_scores``, that and the fp32 scores, -inf beside a -1.
    """
    options = (query_lens, top_k, causal, as_array(query, key_scale), return_scores)
    results = serving_operators.lightning_indexer(
        query, key_cache, weights, block_tables, context_lens, *options
    )
    return tuple(results) if return_scores else results[0]


def sparse_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    indices: Array,
    block_tables: Array,
    context_lens: Array,
    *,
    query_lens: Array | None = None,
    scale: float | None = None,
    key_scale: Array | float | None = None,
    key_zero: Array | float | None = None,
    value_scale: Array | float | None = None,
    value_zero: Array | float | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """:func:`paged_attention` over exactly the positions in ``indices`` [T, Hkv, K].

    A -1 is ignored wherever it stands, and a repeated position counts twice.
    """
    history = (query, key_cache, value_cache, block_tables, context_lens)
    scales: Any = (key_scale, key_zero, value_scale, value_zero)
    options = (query_lens, scale, indices, *[as_array(query, value) for value in scales])
    if out is not None:
        return _attend_into(serving_operators.sparse_attention_out, history, out, return_lse, options)
    results = serving_operators.sparse_attention(*history, return_lse, None, *options)
    return tuple(results) if return_lse else results[0]


def _target(rows: AnyArray, cache: AnyArray, scale: Any, zero: Any) -> tuple[Any, ...]:
    """A cache, its per-channel scale, its zero point and its per-token scale."""
    if scale is None and zero is None:
        return cache, None, None, None
    if getattr(scale, "ndim", 0) > 2:
        return cache, None, as_array(rows, zero), scale
    return cache, as_array(rows, scale), as_array(rows, zero), None


def write_kv_cache(
    key: Array,
    value: Array | None,
    key_cache: Array,
    value_cache: Array | None,
    slots: Array,
    *,
    key_scale: Array | float | None = None,
    key_zero: Array | float | None = None,
    value_scale: Array | float | None = None,
    value_zero: Array | float | None = None,
) -> None:
    """Stores ``key`` [T, Hkv, D] and ``value`` at ``slots`` [T], each ``page * S + offset``.

    A negative slot is skipped, and of equal slots the last wins. Float rows go to an int8 cache as
    ``clamp(round_half_even(x / scale + zero))``. A scale that broadcasts to [Hkv, D] is an input. One of
    shape [P, S, Hkv, 1] is an output, and gets each row's largest magnitude / 127.
    """
    keys = _target(key, key_cache, key_scale, key_zero)
    values = _target(key, value_cache, value_scale, value_zero)
    serving_operators.write_kv_cache(key, value, *keys, *values, slots)


def rope_quant_kvcache(
    query: Array,
    key: Array,
    value: Array | None,
    cos: Array,
    sin: Array,
    key_cache: Array,
    value_cache: Array | None,
    slots: Array,
    *,
    interleaved: bool = False,
    key_scale: Array | float | None = None,
    key_zero: Array | float | None = None,
    value_scale: Array | float | None = None,
    value_zero: Array | float | None = None,
) -> tuple[Array, Array]:
    """Rotates the query and the key, and does :func:`write_kv_cache` with the rotated key, in one pass.

    ``cos`` and ``sin`` are [T, R]. The first R channels become ``x * cos + rotate(x) * sin``, where
    ``rotate`` pairs channel d with d + R / 2, or with its neighbour if ``interleaved``.

    Returns:
        The rotated query and key.
    """
    keys = _target(query, key_cache, key_scale, key_zero)
    values = _target(query, value_cache, value_scale, value_zero)
    results = serving_operators.rope_quant_kvcache(
        query, key, value, *keys, *values, slots, cos, sin, interleaved
    )
    return results[0], results[1]


def compress_kv_cache(
    key: Array,
    value: Array | None,
    key_cache: Array,
    value_cache: Array | None,
    first_slots: Array,
    sequence_lens: Array,
    windows: Array,
    *,
    merge_starts: Array | None = None,
    key_scale: Array | float | None = None,
    key_zero: Array | float | None = None,
    value_scale: Array | float | None = None,
    value_zero: Array | float | None = None,
) -> Array:
    """Stores a shortened history for each (sequence, head), in consecutive slots from ``first_slots``.

    ``key`` [T, Hkv, D] packs B sequences of ``sequence_lens`` tokens; the other indices are [B, Hkv]. A head
    keeps its last ``windows`` tokens. With ``merge_starts`` it keeps all its tokens, except that ``windows``
    of them from there on become one, their mean; -1 merges nothing. A negative first slot skips the head.

    Returns:
        The tokens stored, int32 [B, Hkv]: the ``context_lens`` of these histories.
    """
    keys = _target(key, key_cache, key_scale, key_zero)
    values = _target(key, value_cache, value_scale, value_zero)
    context_lens: Array = serving_operators.compress_kv_cache(
        key, value, *keys, *values, first_slots, sequence_lens, windows, merge_starts
    )
    return context_lens
