"""The differentiable operators' public functions. docs/training.md is their full reference."""

from collections.abc import Sequence
from typing import Any

from attnkit._arrays import AnyArray, Array, autocast
from attnkit._ops import training_operators
from attnkit._ops.functions import implemented_by
from attnkit._ops.leading_axes import over_leading_axes
from attnkit._ops.seeds import as_seed


def attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Array | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
    lookahead: int | None = None,
    top_left: bool = False,
    alibi_slopes: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    dropout: float = 0.0,
    seed: Array | int | None = None,
) -> Any:
    """Dense attention, with :func:`paged_attention`'s options. The leading axes ``...`` broadcast.

    Query i stands at position ``p = Lk - Lq + i``. It sees key j unless ``causal`` and j > p, or
    j > p + ``lookahead``, or j <= p - ``window``, or the mask hides it. A row that sees no key gives 0.

    Args:
        query: [..., Lq, Hq, D].
        key: [..., Lk, Hkv, D], where Hkv divides Hq.
        value: [..., Lk, Hkv, Dv].
        mask: broadcasts to [..., Hq, Lq, Lk]. True attends; a float is added, and gets a gradient.
        sinks: [Hq]. One more logit, with no value.
        top_left: query i stands at position i instead.
        alibi_slopes: [Hq] or [..., Hq]. ``slope * |p - j|`` is taken from the score. They get no gradient.
        cu_seqlens_q, cu_seqlens_k: [B + 1], rising from 0 to the number of tokens. The operands are then
            [T, H, D], and pack B sequences that start at these tokens. Positions, and the last two axes of
            the mask's [B, Hq, Lq, Lk], count from the start of each sequence.
        dropout: the chance that a weight is dropped. The others are divided by ``1 - dropout``.
        seed: an integer, or an int64 array with no axes. With the shapes, it decides what is dropped. By
            default each call draws one from PyTorch's generator, or from NumPy's for its arrays.

    Returns:
        out [..., Lq, Hq, Dv], or with ``return_lse`` that and the fp32 log-sum-exp [..., Lq, Hq] of the
        scores, which dropout does not change.
    """
    return dense_attention(
        query,
        key,
        value,
        causal=causal,
        scale=scale,
        mask=mask,
        window=window,
        softcap=softcap,
        sinks=sinks,
        return_lse=return_lse,
        lookahead=lookahead,
        top_left=top_left,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        dropout=dropout,
        seed=seed,
    )


def dense_attention(query: AnyArray, key: AnyArray, value: AnyArray, **options: Any) -> Any:
    """:func:`attention`, with one more option for tensors.

    With ``like_query``, the output's axes lie in memory as in PyTorch's own attention.
    """
    query, key, value = autocast(query, key, value)
    if options.get("dropout") or options.get("seed") is not None:
        options["seed"] = as_seed(query, options.get("seed"))
    is_packed = options.get("cu_seqlens_q") is not None or options.get("cu_seqlens_k") is not None
    if is_packed or _is_one_batch(query, key, value, options.get("alibi_slopes")):
        results = _attend(query, key, value, **options)
    else:
        results = over_leading_axes(_attend, {"query": query, "key": key, "value": value, **options})
    return tuple(results) if len(results) > 1 else results[0]


def _is_one_batch(query: Any, key: Any, value: Any, slopes: Any) -> bool:
    """Whether the kernel takes these arrays as they are, or will say what is wrong with them."""
    try:
        queries, keys, values = query.shape, key.shape, value.shape
        if not len(queries) == len(keys) == len(values) == 4:
            return False
        is_own = slopes is None or slopes.ndim != 2 or slopes.shape[0] == queries[0]
        # PyTorch 2.6 cannot trace bool() of a comparison of symbolic sizes.
        return True if is_own and queries[0] == keys[0] and queries[0] == values[0] else False  # noqa: SIM210
    except (AttributeError, RuntimeError):  # a nested tensor has no shape
        return True


def _attend(
    query: AnyArray, key: AnyArray, value: AnyArray, *, return_lse: bool = False, **options: Any
) -> Sequence[AnyArray]:
    if return_lse:
        results = training_operators.attention(query=query, key=key, value=value, **options)
        return results.out, results.lse
    return (training_operators.attention_output(query=query, key=key, value=value, **options).out,)


@implemented_by(*training_operators.MERGE_ATTENTION)
def merge_attention(  # type: ignore[empty-body]
    out_a: Array, lse_a: Array, out_b: Array, lse_b: Array, *, out: Array | None = None
) -> tuple[Array, Array]:
    """Merges two results [..., D] for the same queries over different keys, given their fp32 lse [...].

    ``out`` may be ``out_a`` itself.

    Returns:
        The result over all those keys, in ``out_a``'s dtype, and its lse.
    """


def floyd_attention(
    query: Array,
    key1: Array,
    value1: Array,
    key2: Array,
    value2: Array,
    *,
    mask: Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> Array:
    """Attention over pairs: pair (n, m) attends over the pivots k, by way of the edges (n, k) and (k, m).

    Pivot k has the key ``key1[n, k] + key2[k, m]`` and the value ``value1[n, k] + value2[k, m]``.

    Args:
        query: [B, H, N, M, D].
        key1, value1: [B, H, N, K, D].
        key2, value2: [B, H, K, M, D].
        mask: broadcasts to [B, H, N, M, K]. True attends; a float is added to the score, and gets a gradient.
        scale: 1 / sqrt(2 D) by default.
        softcap: scores become ``softcap * tanh(s / softcap)``, before the mask.

    Returns:
        [B, H, N, M, D], with its axes in the query's order in memory. A pair that sees no pivot gives 0.
    """
    query, key1, value1, key2, value2 = autocast(query, key1, value1, key2, value2)
    out: Array = training_operators.floyd_attention(
        query=query,
        key1=key1,
        value1=value1,
        key2=key2,
        value2=value2,
        mask=mask,
        scale=scale,
        softcap=softcap,
    ).out
    return out
