"""The training operators. They stay in the arrays' own library, so PyTorch can differentiate them."""

import itertools
import math
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, indices, library_of
from attnkit._ops.seeds import as_seed
from attnkit.reference._dropout import dropout_gains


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


def _part_of_mask(mask: AnyArray, sequence: int, queries: int, keys: int) -> AnyArray:
    """What one of the packed sequences takes of a mask."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[sequence if len(mask) > 1 else 0, :, :queries, :keys]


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
    lookahead: int | None = None,
    top_left: bool = False,
    alibi_slopes: AnyArray = None,
    cu_seqlens_q: AnyArray = None,
    cu_seqlens_k: AnyArray = None,
    dropout: float = 0.0,
    seed: AnyArray = None,
) -> Any:
    """It drops the weights that the operator does, given the same seed or the same state of the generator."""
    xp = library_of(query)
    heads, size = query.shape[-2:]
    kv_head = [head * key.shape[-2] // heads for head in range(heads)]
    most_ahead = 0 if causal else math.inf if lookahead is None else lookahead
    seed = as_seed(query, seed) if dropout else None

    def attend(q: AnyArray, k: AnyArray, v: AnyArray, mask: AnyArray, slopes: AnyArray, start: int) -> Any:
        """Sequences [..., L, H, D] of one length, whose first query is the call's token number ``start``."""
        leading = xp.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        queries, keys = q.shape[-3], k.shape[-3]
        first_position = 0 if top_left else keys - queries
        behind = first_position + indices(q, range(queries))[:, None] - indices(q, range(keys))
        q = xp.broadcast_to(_f64(q), (*leading, queries, heads, size))
        scores = xp.einsum("...ihd,...jhd->...hij", q, _f64(k)[..., kv_head, :])
        scores = _edited(scores * (size**-0.5 if scale is None else scale), softcap, mask)
        if slopes is not None:
            scores = scores - _f64(slopes)[..., None, None] * abs(behind)
        scores = xp.where((-behind <= most_ahead) & (behind < (window or math.inf)), scores, -math.inf)
        if sinks is not None:
            sink_scores = xp.zeros_like(scores.sum(-1)) + _f64(sinks)[:, None]
            scores = xp.concatenate([scores, sink_scores[..., None]], -1)
        weights, lse = _softmax(scores)
        weights = weights[..., :keys]
        if dropout:
            rows = start * heads + np.arange(math.prod(q.shape[:-1])).reshape(q.shape[:-1])
            gains = dropout_gains(dropout, int(seed), rows.swapaxes(-1, -2), keys)
            weights = weights * (gains if xp is np else xp.asarray(gains, device=q.device))
        return xp.einsum("...hij,...jhd->...ihd", weights, _f64(v)[..., kv_head, :]), lse.swapaxes(-1, -2)

    if cu_seqlens_q is None:
        out, lse = attend(query, key, value, mask, alibi_slopes, 0)
    else:
        parts = [attend(query[:0], key[:0], value[:0], None, None, 0)]  # B may be 0
        starts = zip(cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), strict=True)
        for b, ((i, j), (next_i, next_j)) in enumerate(itertools.pairwise(starts)):
            operands = query[i:next_i], key[j:next_j], value[j:next_j]
            slopes = alibi_slopes[b] if getattr(alibi_slopes, "ndim", 0) == 2 else alibi_slopes
            parts.append(attend(*operands, _part_of_mask(mask, b, next_i - i, next_j - j), slopes, i))
        out, lse = (xp.concatenate(results) for results in zip(*parts, strict=True))
    return (out, lse) if return_lse else out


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
