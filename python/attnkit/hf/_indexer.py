"""DeepSeek Sparse Attention's choice of keys, on lightning_indexer."""

import sys
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit._ops.step_plans import StepPlans
from attnkit.hf._pages import run_planned, token_rows


@torch.no_grad()
def select_keys(
    indexer: Any,
    hidden: torch.Tensor,
    query_latent: torch.Tensor,
    rotate: Callable[[torch.Tensor, torch.Tensor], Any],
    counts: torch.Tensor,
    length: int,
    cache: Any,
    plans: StepPlans | None,
) -> torch.Tensor | None:
    """Stores the indexer's keys. Returns each query's positions [B, L, K], or None if all are selected.

    ``counts`` [B, Lk + 1] has the number of tokens before each position, not counting padding. The cache
    has ``length`` positions in use. A decode step reads no value from a GPU.
    """
    batch, tokens, _ = hidden.shape
    context_lens = counts[:, -1]
    is_token = (counts[:, -tokens - 1 :].diff() > 0).flatten()
    chooses = length > indexer.index_topk

    keys = indexer.k_norm(indexer.wk(hidden))[:, None]
    # If every key will be selected, the queries are not needed, and the keys stand in for them.
    queries = (
        indexer.wq_b(query_latent).unflatten(2, (indexer.n_heads, -1)).transpose(1, 2) if chooses else keys
    )
    rotated = rotate(queries[..., : indexer.qk_rope_head_dim], keys[..., : indexer.qk_rope_head_dim])
    queries, keys = (
        torch.cat([head, x[..., head.shape[3] :]], -1)
        for head, x in zip(rotated, (queries, keys), strict=True)
    )

    packed = sys.modules[type(indexer).__module__].prepare_indexer_keys(keys[:, 0], counts)
    if cache is not None:
        packed = cache.update_compressed_states(packed, indexer.layer_idx, counts, tokens)
    key_cache, tables = packed[:, :, None], torch.arange(batch, device=packed.device)[:, None]
    if not chooses:
        return None

    # The model's two positive scales are left out, as they do not change the order.
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).flatten(0, 1)
    # A sequence's queries are packed without its padding. A lone query can stay, and lose its choice later.
    padded = tokens > 1 and not is_token.all()
    taken = is_token if padded else slice(None)
    ranks = run_planned(
        plans,
        attnkit.lightning_indexer,
        token_rows(queries)[taken].to(key_cache.dtype),
        key_cache=key_cache,
        weights=weights[taken],
        block_tables=tables,
        context_lens=context_lens,
        query_lens=None if tokens == 1 else context_lens - counts[:, -tokens - 1],
        max_context_len=length,
        top_k=indexer.index_topk,
    )
    if ranks.is_cpu and (context_lens == length).all():
        return ranks.view(batch, tokens, -1)
    if padded:
        ranks = ranks.new_full((batch * tokens, *ranks.shape[1:]), -1).index_put_((is_token,), ranks)
    elif tokens == 1:
        ranks = ranks.where(is_token[:, None, None], -1)
    unused = counts.shape[1] - 1 - length
    positions = torch.searchsorted(counts, ranks.view(batch, -1), right=True, out_int32=True) - 1 - unused
    return positions.view(batch, tokens, -1)
