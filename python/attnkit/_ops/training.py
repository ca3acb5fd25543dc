"""The differentiable operators' public functions. docs/training.md is their full reference."""

from typing import Any

from attnkit._arrays import Array, autocast
from attnkit._ops import training_operators
from attnkit._ops.functions import implemented_by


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
    seed: Array | None = None,
) -> Any:
    """Dense attention, with :func:`paged_attention`'s options. Query i stands at position ``Lk - Lq + i``.

    Args:
        query: [B, Lq, Hq, D].
        key: [B, Lk, Hkv, D], where Hkv divides Hq.
        value: [B, Lk, Hkv, Dv].
        mask: broadcasts to [B, Hq, Lq, Lk]. True attends; a float is added to the score.
        sinks: [Hq]. One more logit, with no value.

    Returns:
        out [B, Lq, Hq, Dv], or with ``return_lse`` that and the fp32 log-sum-exp [B, Lq, Hq].
    """
    query, key, value = autocast(query, key, value)
    results = training_operators.attention(
        query=query,
        key=key,
        value=value,
        causal=causal,
        scale=scale,
        mask=mask,
        window=window,
        softcap=softcap,
        sinks=sinks,
        lookahead=lookahead,
        top_left=top_left,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        dropout=dropout,
        seed=seed,
    )
    return (results.out, results.lse) if return_lse else results.out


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
        mask: broadcasts to [B, H, N, M, K]. True attends; a float is added to the score.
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
