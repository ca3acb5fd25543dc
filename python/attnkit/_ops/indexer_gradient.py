"""The gradient of the indexer's scores. The choice of keys is held fixed, as in ``torch.topk``.

Nearly all its work is three batched matrix products over the chosen keys, which PyTorch runs.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from attnkit._arrays import HAVE_TORCH, AnyArray, picked
from attnkit._kv_formats import format_of
from attnkit._ops.tables import Named

if TYPE_CHECKING or HAVE_TORCH:
    import torch

# Tokens take turns, so that their keys and products stay near this many numbers, which a CPU's cache holds.
_NUMBERS_AT_ONCE = 1 << 22


def indexer_backward(saved: Named, gradients: Named, wanted: Collection[str]) -> Named:
    query, cache, weights, chosen = (saved[name] for name in ("query", "key_cache", "weights", "indices"))
    (tokens, heads, size), (_, kv_heads, top_k) = query.shape, chosen.shape
    (pages, slots, cache_heads), tables = cache.shape[:3], saved["block_tables"]
    incoming = gradients["scores"]
    incoming = query.new_zeros(chosen.shape, dtype=torch.float32) if incoming is None else incoming
    tables = tables if tables.ndim == 3 else tables[:, None].expand(-1, kv_heads, -1)
    sequences = torch.arange(len(tables), device=query.device)
    if saved["query_lens"] is not None:
        sequences = sequences.repeat_interleave(saved["query_lens"], output_size=tokens)
    head = torch.arange(kv_heads, device=query.device)[:, None] % cache_heads

    grad_query, grad_weights = incoming.new_zeros(query.shape), incoming.new_zeros(weights.shape)
    trains_cache = "key_cache" in wanted and cache.itemsize > 1
    grad_rows = incoming.new_zeros(pages * slots * cache_heads if trains_cache else 0, size)
    step = max(1, _NUMBERS_AT_ONCE // (top_k * (kv_heads * size + heads)))
    for first in range(0, tokens if pages and tables.shape[2] else 0, step):
        turn = slice(first, first + step)
        is_chosen, positions = chosen[turn] >= 0, chosen[turn].long().clamp(min=0)
        place = (
            tables[sequences[turn]].gather(2, positions // slots).long() * is_chosen,
            positions % slots,
            head,
        )
        # A -1 reads a slot that may hold anything.
        keys = torch.where(
            is_chosen[..., None], _keys_at(cache, saved["key_scale"], place, kv_heads, size), 0
        )
        pull = torch.where(is_chosen, incoming[turn], 0)[:, :, None]
        rows = query[turn].float().unflatten(1, (kv_heads, -1))
        active = (rows @ keys.mT).relu()
        grad_weights[turn] = (active @ pull.mT).flatten(1)
        grad_products = active.sign() * pull * weights[turn].float().unflatten(1, (kv_heads, -1, 1))
        grad_query[turn] = (grad_products @ keys).flatten(1, 2)
        if trains_cache:
            row_numbers = (place[0] * slots + place[1]) * cache_heads + head
            grad_rows.index_add_(0, row_numbers.flatten(), (grad_products.mT @ rows).flatten(0, 2))

    found = {"grad_query": grad_query.to(query.dtype), "grad_weights": grad_weights.to(weights.dtype)}
    if trains_cache:
        found["grad_key_cache"] = grad_rows.view(cache.shape).to(cache.dtype)
    for name in {"key_cache", "key_scale"} & {*wanted}:
        if f"grad_{name}" not in found:
            subject = "lightning_indexer's quantised cache"
            found[f"grad_{name}"] = torch.ops.attnkit._refuse_gradient(
                incoming, saved[name].detach(), subject
            )
    return found


def _keys_at(cache: AnyArray, scale: AnyArray, place: tuple[Any, ...], kv_heads: int, size: int) -> AnyArray:
    """The keys [T, Hkv, K, D] in fp32, for each one's page, slot and head."""
    codes = format_of(cache).codes_as_floats(picked(cache, place).flatten(3))
    if scale is None:
        return codes
    if scale.ndim == 5:
        both = scale[place[0], 0, place[2]]
        return (codes - both[..., 1, :]) * both[..., 0, :]
    return codes * (scale[place] if scale.ndim == 4 else scale.expand(kv_heads, size)[:, None])
