"""The workloads of DeepSeek Sparse Attention: the indexer, and the indexer with sparse MLA after it."""

import dataclasses
import functools

import torch

import attnkit
from attnkit import reference
from attnkit._tools.bench import baselines
from attnkit._tools.bench.paged import Call, contiguous, paged_call
from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance

_TOP_K = 2048
_CHUNK_SCORES = 1 << 24  # the baseline's products of query heads and keys at one time


def indexer_call(s: Shape) -> Call:
    call = paged_call(s, latent_size=1)
    del call["value_cache"]
    return call | {"weights": s.random(*call["query"].shape[:2]), "top_k": _TOP_K}


def _last_token(call: Call) -> Call:
    shortened = ("query", "weights", "indices", "block_tables", "context_lens")
    return {name: x[-1:] if name in shortened else x for name, x in call.items() if name != "query_lens"}


def indexer(s: Shape) -> Trial:
    call = indexer_call(s)
    keys = contiguous(call, "key_cache")
    query, weights = (
        call[n].view(s.batch, s.queries, s.kv_heads, s.heads // s.kv_heads, -1).transpose(1, 2)
        for n in ("query", "weights")
    )
    chunk = max(_CHUNK_SCORES // (s.batch * s.heads * s.length), 1)

    def baseline() -> object:
        best = []
        for first in range(0, s.queries, chunk):
            q, w = query[:, :, first : first + chunk], weights[:, :, first : first + chunk]
            positions = torch.arange(q.shape[2], device=q.device) + s.length - s.queries + first
            visible = s.length - s.queries + first + q.shape[2]
            dots = (q.flatten(2, 3) @ keys[:, :, :visible].mT).relu_().unflatten(2, q.shape[2:4])
            scores = (w.mT @ dots).squeeze(3)
            if len(positions) > 1:
                scores.masked_fill_(torch.arange(visible, device=q.device) > positions[:, None], -torch.inf)
            best.append(scores.topk(min(_TOP_K, visible)).indices)
        return best

    def error() -> float:
        wanted = reference.lightning_indexer(**_last_token(call))
        return float((attnkit.lightning_indexer(**call)[-1:] != wanted).float().mean())

    return Trial(
        ours=functools.partial(attnkit.lightning_indexer, **call),
        baseline=baseline,
        error=error,
        tolerance=0,
        operand=keys,
        bytes_read=keys.nbytes,
        operations=2 * s.batch * s.heads * s.visible_pairs * s.head_size,
        # Compiling unrolls the chunks, and takes minutes over many.
        libraries=baselines.compiled(baseline) if s.queries <= 4 * chunk else {},
    )


def indexed_latent(s: Shape) -> Trial:
    """An indexer of 64 heads of 128 channels and sparse MLA, beside our dense MLA."""
    index_call = indexer_call(dataclasses.replace(s, heads=64 * s.kv_heads, head_size=128))
    call = paged_call(s, s.latent_size)

    def ours() -> object:
        return attnkit.sparse_attention(indices=attnkit.lightning_indexer(**index_call), **call)

    def error() -> float:
        sparse_call = call | {"indices": attnkit.lightning_indexer(**index_call)}
        exact = reference.sparse_attention(**_last_token(sparse_call))
        return relative_error(attnkit.sparse_attention(**sparse_call)[-1:], exact)

    baseline = functools.partial(attnkit.paged_attention, **call)
    return Trial(ours, baseline, error, rounding_tolerance(call["query"].dtype))
