"""DeepSeek Sparse Attention's choice of keys, on lightning_indexer."""

import sys
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit.hf._pages import token_rows


@torch.no_grad()
def select_keys(
    indexer: Any,
    hidden: torch.Tensor,
    query_latent: torch.Tensor,
    rotate: Callable[[torch.Tensor, torch.Tensor], Any],
    counts: torch.Tensor,
    cache: Any,
) -> torch.Tensor | None:
    """Stores the indexer's keys. Returns each query's positions [B, L, K], or None if all are selected.

    ``counts`` [B, Lk + 1] has the number of tokens before each position, not counting padding.
    """
    batch, tokens, _ = hidden.shape
    context_lens = counts[:, -1]
    query_lens = context_lens - counts[:, -tokens - 1]
    is_token = (counts[:, -tokens - 1 :].diff() > 0).flatten()
    chooses = bool(context_lens.max() > indexer.index_topk)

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
    key_cache, tables = packed[:, :, None], torch.arange(batch)[:, None]
    if not chooses:
        return None

    # The model's two positive scales are left out, as they do not change the order.
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype)).flatten(0, 1)
    padded = not is_token.all()
    taken = is_token if padded else slice(None)
    ranks: torch.Tensor = attnkit.lightning_indexer(
        token_rows(queries)[taken].to(key_cache.dtype),
        key_cache,
        weights[taken],
        tables,
        context_lens,
        query_lens=query_lens,
        top_k=indexer.index_topk,
    )
    if padded:
        ranks = ranks.new_full((batch * tokens, *ranks.shape[1:]), -1).index_put_((is_token,), ranks)
    # A static cache counts its unused slots down from zero, before the first token.
    unused = -int(counts[0, 0])
    if (context_lens == counts.shape[1] - 1 - unused).all():
        return ranks.view(batch, tokens, -1)
    positions = torch.searchsorted(counts, ranks.view(batch, -1), right=True, out_int32=True) - 1 - unused
    return positions.view(batch, tokens, -1)
