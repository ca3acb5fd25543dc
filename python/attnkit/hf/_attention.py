"""The attention function that transformers calls. It computes what eager attention would."""

from typing import Any

import torch

from attnkit import _core
from attnkit._arrays import in_huge_pages
from attnkit._ops.training import dense_attention
from attnkit.hf._lazy import computed, dispatcher_is_idle
from attnkit.hf._pages import pages_of
from attnkit.hf._paths import record
from attnkit.hf._unfused import attend_unfused, obstacle_to_fusing, wants_weights
from attnkit.hf._visibility import Visibility, as_mask, documents_of, visibility_of, with_bias

IMPLEMENTATION = "attnkit"
# A model that passes one of these leaves to the attention function what it otherwise puts into the mask.
UNSERVED_ARGUMENTS = ("block_indices",)


def attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """From queries [B, H, L, D] to results [B, L, H, Dv].

    ``s_aux`` has a sink for each head, and ``sinks`` [B, H, L, 1] one for each row.
    """
    if not others.keys().isdisjoint(UNSERVED_ARGUMENTS):
        _refuse_unserved(others)
    dropout = dropout if dropout and module.training else 0.0
    needs_weights = wants_weights(others)
    pages = pages_of(key, value)
    if pages is None or pages.is_latent:
        reason = "its keys are tensors: there is no PagedCache, its context is short, or the model's code reads them"
    elif dropout or sinks is not None or needs_weights:
        reason = "paged attention has no dropout, and no sink for each token"
    elif pages.length is not None and others.get("cu_seq_lens_q") is not None:
        reason = "its rows pack several sequences"
    elif pages.length is not None and (query.shape[0], query.shape[2]) != pages.table.queries:
        reason = "its queries are not the step's tokens"
    else:
        visibility = visibility_of(module, attention_mask, query.shape[2], pages.length, others)
        if position_bias is not None:
            visibility = with_bias(visibility, position_bias)
        if visibility.document_starts is None and (visibility.mask is None or visibility.mask.ndim == 4):
            record(module, "paged")
            return pages.attend(query, visibility, scaling, softcap, s_aux), None
        reason = "its mask does not suit pages"

    key, value = (computed(key), computed(value)) if pages is None else pages.copies()
    # Under autocast the rotated query and key are still fp32, and the values already are not.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    visibility = visibility_of(module, attention_mask, query.shape[-2], key.shape[-2], others)
    documents = documents_of(visibility, query, key, others)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout": dropout}

    obstacle = "it was asked for the weights" if needs_weights else obstacle_to_fusing(query, key, value)
    if obstacle:
        record(module, "unfused", obstacle)
        mask = as_mask(visibility, documents, query, key)
        if position_bias is not None:
            mask = with_bias(Visibility(mask=mask), position_bias, torch.finfo(position_bias.dtype).min).mask
        sinks = sinks if s_aux is None else s_aux.view(-1, 1, 1)
        return attend_unfused(query, key, value, mask, sinks=sinks, **options)

    record(module, "dense", reason)
    if position_bias is not None:
        visibility = with_bias(visibility, position_bias)
    is_simple = documents is None and s_aux is None and sinks is None and not (dropout or softcap)
    if is_simple and _suits_direct_call(query, key, value, visibility.mask):
        batch, heads, tokens, _ = query.shape
        out = in_huge_pages(query.new_empty(batch, tokens, heads, value.shape[3]))
        _core.attend_heads_first(
            query,
            key,
            value,
            out,
            visibility.mask,
            scaling,
            visibility.causal,
            visibility.window,
            visibility.lookahead,
        )
        return out, None
    options |= {"sinks": s_aux, "return_lse": sinks is not None}
    result = attend_densely(query, key, value, visibility, documents, **options)
    if sinks is None:
        return result, None
    out, lse = result
    return (out * torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))).to(out.dtype), None


def attend_densely(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    visibility: Visibility,
    documents: tuple[torch.Tensor, torch.Tensor] | None = None,
    **options: Any,
) -> Any:
    """``documents`` are where each starts among all the rows' queries, and among their keys."""
    operands = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if documents is None:
        return dense_attention(*operands, mask=visibility.mask, **visibility.options(), **options)
    if visibility.mask is not None:
        return dense_attention(*operands, mask=as_mask(visibility, documents, query, key), **options)
    starts = {"cu_seqlens_q": documents[0], "cu_seqlens_k": documents[1]}
    result = dense_attention(
        *(x.flatten(0, 1) for x in operands), **starts, **visibility.options(), **options
    )
    rows = operands[0].shape[:2]
    return (
        tuple(x.unflatten(0, rows) for x in result)
        if isinstance(result, tuple)
        else result.unflatten(0, rows)
    )


def _suits_direct_call(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> bool:
    return (
        dispatcher_is_idle()
        and type(query) is type(key) is type(value) is torch.Tensor
        and (mask is None or type(mask) is torch.Tensor)
        and query.is_cpu
        and query.shape[0] == key.shape[0] == value.shape[0]
        and not (value.dtype == torch.float32 and torch.is_autocast_enabled("cpu"))
    )


def _refuse_unserved(arguments: dict[str, Any]) -> None:
    for name in UNSERVED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(f"hf: the attention has {name}, which attnkit does not apply: use SDPA")
