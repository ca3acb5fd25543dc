"""A forward pass for DeepSeek's attention modules that leaves the KV cache as latent rows.

transformers' forward pass expands every cached row to each head's key and value, in every step. With few
queries it is far cheaper to absorb that projection into the query and into attention's result.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit._arrays import with_values_in_keys
from attnkit.hf._attention import IMPLEMENTATION, attend, refuse_inexact
from attnkit.hf._cache import PagedCache
from attnkit.hf._indexer import select_keys
from attnkit.hf._masks import Visibility, causal_visibility
from attnkit.hf._pages import Pages, rows_as_pages, token_rows, without_silent_gradient

# The queries in one call of sparse attention. An absorbed query takes half a megabyte at DeepSeek's size.
_SPARSE_CHUNK = 256


def _rotation(module: Any, embeddings: Any, interleaved: bool) -> Callable[[torch.Tensor, torch.Tensor], Any]:
    """Returns the model's own RoPE function, so that a cache holds what it would without attnkit."""
    source = sys.modules[type(module).__module__]
    if module.config.model_type == "deepseek_v2":
        return lambda query, key: source.apply_rotary_emb(query, key, embeddings)
    apply = source.apply_rotary_pos_emb_interleave if interleaved else source.apply_rotary_pos_emb
    return lambda query, key: apply(query, key, *embeddings)


def latent_forward(module: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    mask, cache = kwargs.get("attention_mask"), kwargs.get("cache", kwargs.get("past_key_values"))
    sparse = hasattr(module, "indexer")
    packed = sparse and getattr(mask, "ndim", 0) == 1
    if packed and isinstance(cache, PagedCache):
        raise ValueError("hf: cu_seq_lens_q packs several sequences, but a PagedCache needs one in each row")
    if args or packed or module.config._attn_implementation != IMPLEMENTATION:
        return type(module).forward(module, hidden_states, *args, **kwargs)
    refuse_inexact(module.attention_dropout if module.training else 0, kwargs)
    batch, tokens, _ = hidden_states.shape
    embeddings, is_glm = kwargs["position_embeddings"], module.config.model_type == "glm_moe_dsa"

    if module.q_lora_rank is None:
        query = module.q_proj(hidden_states)
    else:
        query_latent = module.q_a_layernorm(module.q_a_proj(hidden_states))
        query = module.q_b_proj(query_latent)
    query = query.unflatten(2, (module.num_heads, -1)).transpose(1, 2)
    row = module.kv_a_proj_with_mqa(hidden_states)[:, None]
    latent = module.kv_a_layernorm(row[..., : module.kv_lora_rank])
    rotate = _rotation(module, embeddings, getattr(module.config, "rope_interleave", True))
    rotated_query, rotated_key = rotate(
        query[..., module.qk_nope_head_dim :], row[..., module.kv_lora_rank :]
    )
    if cache is not None:
        latent, rotated_key = cache.update(latent, rotated_key, module.layer_idx, kwargs=kwargs)
    kv = latent if isinstance(latent, Pages) else torch.cat([latent, rotated_key], -1).to(query.dtype)
    layer = _Layer(module, query[..., : module.qk_nope_head_dim], rotated_query.to(query.dtype))

    if not sparse:
        return module.o_proj(layer.attend(kv, mask).reshape(batch, tokens, -1)), None
    counts = mask  # here the mask counts the tokens before each position
    if counts is None:
        raise ValueError("hf: a sparse attention layer needs the attention_mask of create_compression_mask")
    if module.indexer is None:
        positions = kwargs.get("prev_topk_indices")
    else:
        rotate = _rotation(module, embeddings, interleaved=is_glm)
        positions = select_keys(module.indexer, hidden_states, query_latent, rotate, counts, cache)
    length = counts.shape[1] - 1 + int(counts[0, 0])  # less a static cache's unused slots
    kv = kv if isinstance(kv, Pages) else kv[:, :, :length]
    if positions is None:
        out = layer.attend(kv, causal_visibility(counts[:, -length - 1 :].diff() > 0, tokens))
    else:
        out = layer.attend_sparsely(kv, positions, length)
    out = module.o_proj(out.reshape(batch, tokens, -1))
    return (out, None, positions) if is_glm else (out, None)


class _Layer:
    """One step's queries [B, H, L, D] in their two parts. ``kv`` is Pages, or rows [B, 1, Lk, D]."""

    def __init__(self, module: Any, plain_query: torch.Tensor, rotated_query: torch.Tensor) -> None:
        self._module, self._plain, self._rotated = module, plain_query, rotated_query
        self._rank: int = module.kv_lora_rank

    def attend(self, kv: Any, mask: Any) -> torch.Tensor:
        length = kv.length if isinstance(kv, Pages) else kv.shape[2]
        if length is not None and self._expanding_is_cheaper(length):
            return self._attend_expanded(kv, mask)
        values = kv if isinstance(kv, Pages) else kv[..., : self._rank]
        out, _ = attend(
            self._module, self._absorbed(slice(None)), kv, values, mask, scaling=self._module.scaling
        )
        return self._to_values(out)

    def attend_sparsely(self, kv: Any, positions: torch.Tensor, length: int) -> torch.Tensor:
        batch, tokens, top_k = positions.shape
        paged = isinstance(kv, Pages)
        # sparse_attention has no gradient, so training uses dense attention under a mask.
        if self._expanding_is_cheaper(length, top_k) or (torch.is_grad_enabled() and not paged):
            chosen = torch.zeros(batch, tokens, length + 1, dtype=torch.bool).scatter_(2, positions + 1, True)
            visibility = Visibility(True, mask=chosen[:, None, :, 1:])
            return self.attend(kv, visibility)
        if paged:
            arrays, tables = kv.arrays, kv.tables
        else:
            arrays = with_values_in_keys({"key_cache": kv.transpose(1, 2)}, self._rank)
            tables = rows_as_pages(batch, length)
        results = []
        for start in range(0, tokens, _SPARSE_CHUNK):
            chunk = slice(start, start + _SPARSE_CHUNK)
            indices = positions[:, chunk]
            out = attnkit.sparse_attention(
                token_rows(self._absorbed(chunk)).to(kv.dtype),
                indices=indices.reshape(-1, 1, top_k),
                scale=self._module.scaling,
                **arrays,
                **tables | {"query_lens": torch.full((batch,), indices.shape[1])},
            )
            results.append(self._to_values(out.unflatten(0, (batch, -1))))
        return without_silent_gradient(torch.cat(results, 1), *(kv.written if paged else ()))

    def _expanding_is_cheaper(self, length: int, top_k: int | None = None) -> bool:
        """Compares the multiplications that one head needs, expanded and absorbed."""
        module, tokens = self._module, self._plain.shape[2]
        seen = length - tokens / 2
        projection = self._rank * (module.qk_nope_head_dim + module.v_head_dim)
        expanded = length * projection + tokens * seen * (module.qk_head_dim + module.v_head_dim)
        absorbed = tokens * (
            projection + min(seen, top_k or seen) * (2 * self._rank + module.qk_rope_head_dim)
        )
        return bool(expanded < absorbed)

    def _attend_expanded(self, kv: Any, mask: Any) -> torch.Tensor:
        rows = kv.gathered_keys().transpose(1, 2) if isinstance(kv, Pages) else kv
        keys, values = self._module.expand_kv(rows[..., : self._rank].contiguous(), rows[..., self._rank :])
        query = torch.cat([self._plain, self._rotated], -1)
        return attend(self._module, query, keys, values, mask, scaling=self._module.scaling)[0]

    @functools.cached_property
    def _weights(self) -> tuple[torch.Tensor, ...]:
        """The projections of a latent to each head's key and to its value: [H, D, rank]."""
        projection = self._module.kv_b_proj
        if _is_plain_linear(projection):
            weight = projection.weight
        else:  # an adapter or a quantised layer computes more than its `weight` says
            weight = projection(torch.eye(self._rank, dtype=self._plain.dtype)).T
        per_head = weight.unflatten(0, (self._module.num_heads, -1))
        return tuple(per_head.split([self._module.qk_nope_head_dim, self._module.v_head_dim], 1))

    def _absorbed(self, tokens: slice) -> torch.Tensor:
        plain = self._plain[:, :, tokens].transpose(0, 1)
        latent = torch.bmm(plain.flatten(1, 2), self._weights[0]).unflatten(1, plain.shape[1:3])
        return torch.cat(
            [latent.permute(1, 2, 0, 3), self._rotated[:, :, tokens].transpose(1, 2)], -1
        ).transpose(1, 2)

    def _to_values(self, out: torch.Tensor) -> torch.Tensor:
        """From latent results [B, L, H, rank] to [B, L, H, Dv]."""
        values = torch.bmm(out.flatten(0, 1).transpose(0, 1), self._weights[1].mT)
        return values.transpose(0, 1).view(*out.shape[:3], -1)


def _is_plain_linear(module: Any) -> bool:
    changed = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is torch.nn.Linear and type(module.weight) is torch.nn.Parameter and not changed
