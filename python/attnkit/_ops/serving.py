"""The serving operators' public functions. docs/operators.md is their full reference.

Each is a signature and a docstring. ``implemented_by`` makes its body from the operator's table of arguments.
"""

# mypy: disable-error-code="empty-body"

from typing import Any

from attnkit._arrays import Array, DType
from attnkit._ops import serving_operators as forms
from attnkit._ops.functions import implemented_by
from attnkit._ops.plans import Plan


@implemented_by(*forms.PAGED_ATTENTION, out_dtype=forms.check_out_dtype)
def paged_attention(
    query: Array,
    key_cache: Array,
    value_cache: Array,
    block_tables: Array,
    context_lens: Array,
    *,
    query_lens: Array | None = None,
    query_positions: Array | None = None,
    max_context_len: int | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    lookahead: int | None = None,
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
    share_prefixes: bool = False,
    out_dtype: DType = None,
    return_lse: bool = False,
    out: Array | None = None,
    plan: Plan | None = None,
) -> Any:
    """Attention of T packed query tokens, from B sequences, over a KV cache of P pages of S slots.

    Token i of a sequence of length L stands at position ``p = L - query_lens[b] + i``. It sees key j unless
    ``causal`` and j > p, or j > p + ``lookahead``, or j <= p - ``window``, or the mask hides it. A row that
    sees no key gives 0.

    Args:
        query: [T, Hq, D].
        key_cache: [P, S, Hkv, D] or [P, S, Hkv, D / c, c], in the query's dtype, int8, float8_e4m3fn or
            float8_e5m2, or uint8 with two 4-bit codes in a byte.
        value_cache: the same with Dv channels. It may be a view of ``key_cache``, as in MLA.
        block_tables: [B, W] page numbers, or [B, Hkv, W] if each KV head has a sequence of its own.
        context_lens: [B] or [B, Hkv]. A length counts the new tokens.
        query_lens: [B], summing to T. 1 each by default.
        query_positions: [T], in place of p.
        max_context_len: a promise that no length exceeds it. On a GPU the workspace then follows it, and not
            the width of the tables.
        scale: 1 / sqrt(D) by default.
        softcap: scores become ``softcap * tanh(s / softcap)``.
        mask: broadcasts to [T, Hq, the longest length or more]. True attends; a float is added to the score.
        alibi_slopes: [Hq] or [B, Hq]. ``slope * |p - j|`` is taken from the score.
        sinks: [Hq]. One more logit, with no value.
        sequence_scale: [B]. Multiplies ``scale``.
        slot_bias: [P, S]. Added to ``q . k`` before scaling.
        key_scale, key_zero, value_scale, value_zero: a quantised cache holds ``(code - zero) * scale``. Each
            broadcasts to [Hkv, D], or is [P, S, Hkv, 1]. A scale may also be [P, 1, Hkv, 2, D], with each
            page's scales and zero points.
        query_scale: broadcasts to [T, Hq]. For an int8 query, with which both products run on integers.
        probability_scale: [Hq], at most 127. What an int8 query's probabilities are multiplied by before
            rounding. Without it the factor is chosen tile by tile.
        share_prefixes: sequences whose tables start with the same pages read them once. A result's bits may
            then depend on the batch.
        out_dtype: the result's dtype for an int8 query; fp32 by default.
        out: where to write the result.
        plan: what :func:`attnkit.plan` made for a call with these shapes and lengths.

    Returns:
        out [T, Hq, Dv], or with ``return_lse`` that and the fp32 log-sum-exp [T, Hq].
    """


@implemented_by(*forms.LIGHTNING_INDEXER)
def lightning_indexer(
    query: Array,
    key_cache: Array,
    weights: Array,
    block_tables: Array,
    context_lens: Array,
    *,
    query_lens: Array | None = None,
    max_context_len: int | None = None,
    top_k: int = 2048,
    causal: bool = True,
    key_scale: Array | float | None = None,
    return_scores: bool = False,
    plan: Plan | None = None,
) -> Any:
    """Each token's ``top_k`` best visible positions, for :func:`sparse_attention`.

    A key's score is the sum, over the query heads of its group, of ``weight * relu(q . k)``. ``weights`` is
    [T, Hq], and the other arguments are :func:`paged_attention`'s.

    Returns:
        int32 [T, Hkv, top_k]: by descending score, the lower position first among equals, NaN last, and
        then -1. With ``return_scores``, that and the fp32 scores, -inf beside a -1. The scores are
        differentiable in the query, the weights and a cache of floats.
    """


@implemented_by(*forms.SPARSE_ATTENTION)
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
    plan: Plan | None = None,
) -> Any:
    """:func:`paged_attention` over exactly the positions in ``indices`` [T, Hkv, K].

    A -1 is ignored wherever it stands, and a repeated position counts twice.
    """


@implemented_by(forms.WRITE_KV_CACHE)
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
    key_residuals: Array | None = None,
    residual_pages: Array | None = None,
    plan: Plan | None = None,
) -> None:
    """Stores ``key`` [T, Hkv, D] and ``value`` at ``slots`` [T], each ``page * S + offset``.

    A negative slot is skipped, and of equal slots the last wins. Float rows go to a quantised cache as the
    code nearest to ``x / scale + zero``. A scale or a zero point that broadcasts to [Hkv, D] is an input. The
    write chooses and stores those of shape [P, S, Hkv, 1], for each row, and a scale of shape
    [P, 1, Hkv, 2, D], for each page and channel. docs/formats.md has the rules.

    Args:
        key_residuals: int8 [N, S, Hkv, D], for keys with scales for each page. It keeps what rounding took
            from the codes of unfinished pages, so that a new range does not round them twice.
        residual_pages: [P]. Which of the N each page has, or -1.
    """


@implemented_by(forms.ROPE_QUANT_KVCACHE)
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
    key_residuals: Array | None = None,
    residual_pages: Array | None = None,
    plan: Plan | None = None,
) -> tuple[Array, Array]:
    """Rotates the query and the key, and does :func:`write_kv_cache` with the rotated key, in one pass.

    ``cos`` and ``sin`` are [T, R]. The first R channels become ``x * cos + rotate(x) * sin``, where
    ``rotate`` pairs channel d with d + R / 2, or with its neighbour if ``interleaved``.

    Returns:
        The rotated query and key.
    """


@implemented_by(forms.COMPRESS_KV_CACHE)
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
    """Stores fewer tokens for each (sequence, KV head), in consecutive slots from ``first_slots``.

    ``key`` [T, Hkv, D] packs B sequences of ``sequence_lens`` tokens; the other indices are [B, Hkv]. A head
    keeps its last ``windows`` tokens. With ``merge_starts`` it keeps all its tokens, except that ``windows``
    of them from there on become one, their mean; -1 merges nothing. A negative first slot skips the head.

    Returns:
        The tokens stored, int32 [B, Hkv]: the ``context_lens`` with which to attend over them.
    """
