"""The training operators. They stay in the arrays' own library, so PyTorch can differentiate them."""

import math
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, indices, library_of


def _f64(x: AnyArray) -> AnyArray:
    return x.astype(np.float64) if isinstance(x, np.ndarray) else x.double()


def _edited(scores: AnyArray, softcap: float | None, mask: AnyArray) -> AnyArray:
    xp = library_of(scores)
    if softcap:
        scores = softcap * xp.tanh(scores / softcap)
    if mask is None:
        return scores
    return xp.where(mask, scores, -math.inf) if "bool" in str(mask.dtype) else scores + _f64(mask)


def _softmax(scores: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The softmax along the last axis, and the lse. Where every score is -inf the weights are 0."""
    xp = library_of(scores)
    lowest = xp.zeros_like(scores.sum(-1))[..., None] + np.finfo(np.float64).min
    top = xp.amax(xp.concatenate([scores, lowest], -1), -1)
    weights = xp.exp(scores - top[..., None])
    empty = weights.sum(-1) == 0
    total = xp.where(empty, 1, weights.sum(-1))
    return weights / total[..., None], xp.where(empty, -math.inf, top + xp.log(total))


def attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: AnyArray = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: AnyArray = None,
    return_lse: bool = False,
) -> Any:
    xp = library_of(query)
    (_, queries, heads, size), keys = query.shape, key.shape[1]
    kv_head = [head * key.shape[2] // heads for head in range(heads)]
    scores = xp.einsum("bihd,bjhd->bhij", _f64(query), _f64(key)[:, :, kv_head])
    scores = _edited(scores * (size**-0.5 if scale is None else scale), softcap, mask)
    behind = indices(query, range(keys - queries, keys))[:, None] - indices(query, range(keys))
    scores = xp.where(((behind >= 0) | (not causal)) & (behind < (window or math.inf)), scores, -math.inf)
    if sinks is not None:
        scores = xp.concatenate(
            [scores, (xp.zeros_like(scores.sum(-1)) + _f64(sinks)[:, None])[..., None]], -1
        )
    weights, lse = _softmax(scores)
    out = xp.einsum("bhij,bjhd->bihd", weights[..., :keys], _f64(value)[:, :, kv_head])
    return (out, lse.swapaxes(1, 2)) if return_lse else out


def merge_attention(
    out_a: AnyArray, lse_a: AnyArray, out_b: AnyArray, lse_b: AnyArray, *, out: AnyArray = None
) -> tuple[AnyArray, AnyArray]:
    xp = library_of(out_a)
    weights, lse = _softmax(xp.stack([_f64(lse_a), _f64(lse_b)], -1))
    sides = xp.where(weights[..., None] == 0, 0, xp.stack([_f64(out_a), _f64(out_b)], -2))
    merged = (weights[..., None] * sides).sum(-2)
    if out is not None:
        out[...] = merged
    return merged if out is None else out, lse


def floyd_attention(
    query: AnyArray,
    key1: AnyArray,
    value1: AnyArray,
    key2: AnyArray,
    value2: AnyArray,
    *,
    mask: AnyArray = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> AnyArray:
    einsum = library_of(query).einsum
    q = _f64(query) * ((2 * query.shape[-1]) ** -0.5 if scale is None else scale)
    scores = einsum("bhnmd,bhnkd->bhnmk", q, _f64(key1)) + einsum("bhnmd,bhkmd->bhnmk", q, _f64(key2))
    weights, _ = _softmax(_edited(scores, softcap, mask))
    return einsum("bhnmk,bhnkd->bhnmd", weights, _f64(value1)) + einsum(
        "bhnmk,bhkmd->bhnmd", weights, _f64(value2)
    )
