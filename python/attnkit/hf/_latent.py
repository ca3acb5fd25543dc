"""A shortcut for DeepSeek's attention modules that leaves the KV cache as latent rows.

transformers' forward pass expands every cached row to each head's key and value, in every step. With few
queries it is far cheaper to absorb that projection into the query and into attention's result.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from transformers import DynamicCache

import attnkit
from attnkit._arrays import with_values_in_keys
from attnkit._core import MAX_HEAD_SIZE
from attnkit._latent_costs import LatentSizes
from attnkit.hf._attention import attend_densely
from attnkit.hf._cache.store import KERNEL_DTYPES
from attnkit.hf._indexer import select_keys
from attnkit.hf._lazy import computed, is_traced
from attnkit.hf._pages import Pages, pages_of, rows_as_pages, run_planned, token_rows
from attnkit.hf._paths import record
from attnkit.hf._shortcuts import Shortcut, cache_among
from attnkit.hf._stock_code import StockCode
from attnkit.hf._visibility import Visibility, visibility_of, with_padding

# The queries in one call of sparse attention. An absorbed query takes half a megabyte at DeepSeek's size.
_SPARSE_CHUNK = 256


class _Variant(NamedTuple):
    rope: str  # "complex", "interleaved", or "configured" for the config's choice of interleaved or halves
    indexer_rope: str | None = None
    indexer: tuple[str, str] | None = None  # its class, and the fingerprint of its forward pass
    shares_indices: bool = False  # whether a layer may take the choice of the one before


class AbsorbedLatents(Shortcut):
    methods = ("forward", "expand_kv")
    variants: ClassVar[dict[str, _Variant]] = {  # type: ignore[misc]
        "e26319da8758": _Variant("complex"),  # DeepSeek-V2
        "4cff1d59480d": _Variant("configured"),  # DeepSeek-V3
        "bbf913064d9c": _Variant("interleaved", "halves", ("DeepseekV32Indexer", "038d5dfa4b82")),
        "75251c7bca75": _Variant("interleaved", "interleaved", ("GlmMoeDsaIndexer", "460e0fc6689b"), True),
    }

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__(module)
        self._source = sys.modules[inspect.unwrap(type(module).forward).__module__]
        if self.variant is not None and self.variant.indexer is not None:
            name, fingerprint = self.variant.indexer
            self._indexer_class: Any = getattr(self._source, name, None)
            self._indexer_code: Any = self._indexer_class and StockCode(self._indexer_class, "forward")
            if self._indexer_code is None or self._indexer_code.fingerprint != fingerprint:
                self.variant = None

    def obstacle(self, module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> str:
        projection = module.kv_b_proj
        is_plain = (
            _is_unchanged(projection, torch.nn.Linear) and type(projection.weight) is torch.nn.Parameter
        )
        if not is_plain or projection.bias is not None or "expand_kv" in vars(module):
            return "kv_b_proj is not a plain matrix, so it cannot be absorbed"
        if (
            hidden_states.dtype not in KERNEL_DTYPES
            or module.kv_lora_rank + module.qk_rope_head_dim > MAX_HEAD_SIZE
        ):
            return "no kernel takes its latent rows"
        is_packed = arguments.get("cu_seq_lens_q") is not None and not getattr(
            cache_among(arguments), "packs_rows", False
        )
        if is_packed:
            return "its rows pack several sequences"
        if self.variant.indexer is None:
            return ""
        if is_traced() or getattr(arguments.get("attention_mask"), "ndim", 0) != 2:
            return "the sparse path needs the values of create_compression_mask's result"
        if name := self._indexer_code.patched_since():
            return f"{name} is patched"
        if module.indexer is None:
            return "" if "prev_topk_indices" in arguments else "it has no indexer"
        return (
            ""
            if _is_unchanged(module.indexer, self._indexer_class)
            else "its indexer is patched or has hooks"
        )

    def run(self, module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> Any:
        mask, cache = arguments.get("attention_mask"), cache_among(arguments)
        batch, tokens, _ = hidden_states.shape
        embeddings, variant = arguments["position_embeddings"], self.variant

        if module.q_lora_rank is None:
            query = module.q_proj(hidden_states)
        else:
            query_latent = module.q_a_layernorm(module.q_a_proj(hidden_states))
            query = module.q_b_proj(query_latent)
        query = query.unflatten(2, (module.num_heads, -1)).transpose(1, 2)
        row = module.kv_a_proj_with_mqa(hidden_states)
        latent = module.kv_a_layernorm(row[..., : module.kv_lora_rank])[:, None]
        rotated_query, rotated_key = self._rotation(module, variant.rope, embeddings)(
            query[..., module.qk_nope_head_dim :], row[:, None, :, module.kv_lora_rank :]
        )
        if cache is not None:
            latent, rotated_key = cache.update(
                latent.to(query.dtype), rotated_key.to(query.dtype), module.layer_idx, kwargs=dict(arguments)
            )
        pages = pages_of(latent, rotated_key)
        kv = (
            pages
            if pages is not None and pages.is_latent
            else torch.cat([computed(latent), computed(rotated_key)], -1).to(query.dtype)
        )
        layer = _Layer(module, query[..., : module.qk_nope_head_dim], rotated_query.to(query.dtype))

        if variant.indexer is None:
            visibility = visibility_of(
                module, mask, tokens, kv.length if isinstance(kv, Pages) else kv.shape[2], arguments
            )
            return module.o_proj(layer.attend(kv, visibility).reshape(batch, tokens, -1)), None
        counts: Any = mask  # here the mask counts the tokens before each position
        # A static cache counts its unused slots down from zero, before the first token.
        unused = 0 if cache is None or isinstance(cache, DynamicCache) else -int(counts[0, 0])
        length = counts.shape[1] - 1 - unused
        if module.indexer is None:
            positions = arguments["prev_topk_indices"]
        else:
            rotate = self._rotation(module, variant.indexer_rope, embeddings)
            plans = kv.plans if isinstance(kv, Pages) else None
            positions = select_keys(
                module.indexer, hidden_states, query_latent, rotate, counts, length, cache, plans
            )
        kv = kv if isinstance(kv, Pages) else kv[:, :, :length]
        is_token = counts[:, -length - 1 :].diff() > 0
        # Every key is chosen until the rows are longer than the indexer takes.
        if positions is None or length <= module.config.index_topk:
            out = layer.attend(kv, with_padding(Visibility(True), is_token, tokens))
        else:
            out = layer.attend_sparsely(kv, positions, length)
        out = module.o_proj(out.reshape(batch, tokens, -1))
        if not variant.shares_indices:
            return out, None
        return out, None, _all_positions(is_token, tokens) if positions is None else positions

    def _rotation(
        self, module: Any, kind: str, embeddings: Any
    ) -> Callable[[torch.Tensor, torch.Tensor], Any]:
        """Returns the model's own RoPE function, so that a cache holds what it would without attnkit."""
        if kind == "complex":
            return lambda query, key: self._source.apply_rotary_emb(query, key, embeddings)
        is_interleaved = module.config.rope_interleave if kind == "configured" else kind == "interleaved"
        apply = (
            self._source.apply_rotary_pos_emb_interleave
            if is_interleaved
            else self._source.apply_rotary_pos_emb
        )
        return lambda query, key: apply(query, key, *embeddings)


def _all_positions(is_token: torch.Tensor, queries: int) -> torch.Tensor:
    """The choice [B, L, Lk] of every key that a query sees, for a later layer without the shortcut."""
    keys = torch.arange(is_token.shape[1], dtype=torch.int32, device=is_token.device)
    return torch.where(is_token[:, None] & (keys <= keys[-queries:, None]), keys, -1)


class _Layer:
    """One step's queries [B, H, L, D] in their two parts. ``kv`` is Pages, or rows [B, 1, Lk, D]."""

    def __init__(self, module: Any, plain_query: torch.Tensor, rotated_query: torch.Tensor) -> None:
        self._module, self._plain, self._rotated = module, plain_query, rotated_query
        self._rank: int = module.kv_lora_rank

    def attend(self, kv: Any, visibility: Visibility) -> torch.Tensor:
        module, is_paged = self._module, isinstance(kv, Pages)
        length = kv.length if is_paged else kv.shape[2]
        starts = visibility.document_starts
        documents = None if starts is None else (starts, starts)
        if length is not None and self._expanding_is_cheaper(length):
            record(
                module, "expanded", "with this many queries, expanding the latents is cheaper than absorbing"
            )
            latent, rotated = kv.copies() if is_paged else (kv[..., : self._rank], kv[..., self._rank :])
            keys, values = module.expand_kv(latent.contiguous(), rotated)
            query = torch.cat([self._plain, self._rotated], -1)
            out: torch.Tensor = attend_densely(
                query, keys, values, visibility, documents, scale=module.scaling
            )
            return out
        record(module, "absorbed")
        query = self._absorbed(slice(None))
        if is_paged:
            return self._to_values(kv.attend(query, visibility, module.scaling))
        return self._to_values(
            attend_densely(query, kv, kv[..., : self._rank], visibility, documents, scale=module.scaling)
        )

    def attend_sparsely(self, kv: Any, positions: torch.Tensor, length: int) -> torch.Tensor:
        batch, tokens, top_k = positions.shape
        paged = isinstance(kv, Pages)
        # sparse_attention has no gradient, so training uses dense attention under a mask.
        if self._expanding_is_cheaper(length, top_k) or (torch.is_grad_enabled() and not paged):
            chosen = positions.new_zeros(batch, tokens, length + 1, dtype=torch.bool).scatter_(
                2, positions + 1, True
            )
            visibility = Visibility(True, mask=chosen[:, None, :, 1:])
            return self.attend(kv, visibility)
        if paged:
            arrays, tables, plans = kv.arrays, kv.tables, kv.plans
        else:
            arrays = with_values_in_keys({"key_cache": kv.transpose(1, 2)}, self._rank)
            tables, plans = rows_as_pages(batch, length, kv.device), None
        record(self._module, "sparse")
        results = []
        for start in range(0, tokens, _SPARSE_CHUNK):
            chunk = slice(start, start + _SPARSE_CHUNK)
            indices = positions[:, chunk]
            out = run_planned(
                plans,
                attnkit.sparse_attention,
                token_rows(self._absorbed(chunk)).to(kv.dtype),
                indices=indices.reshape(-1, 1, top_k),
                scale=self._module.scaling,
                **arrays,
                block_tables=tables["block_tables"],
                context_lens=tables["context_lens"],
                query_lens=None if tokens == 1 else torch.full_like(tables["query_lens"], indices.shape[1]),
            )
            results.append(self._to_values(out.unflatten(0, (batch, -1))))
        out = torch.cat(results, 1)
        return kv.guarded(out) if paged else out

    def _expanding_is_cheaper(self, length: int, top_k: int | None = None) -> bool:
        module = self._module
        sizes = LatentSizes(self._rank, module.qk_nope_head_dim, module.qk_rope_head_dim, module.v_head_dim)
        return bool(sizes.saved_by_expanding(self._plain.shape[2], length, top_k) > 0)

    @property
    def _weights(self) -> tuple[torch.Tensor, ...]:
        """The projections of a latent to each head's key and to its value: [H, D, rank]."""
        per_head = self._module.kv_b_proj.weight.unflatten(0, (self._module.num_heads, -1))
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


def _is_unchanged(module: Any, cls: type) -> bool:
    """Whether calling the module would run its class's forward pass and nothing else."""
    everywhere = torch.nn.modules.module
    hooks = [
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    ]
    hooks += [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    return type(module) is cls and not any(hooks) and "forward" not in vars(module)
