"""The attention function that transformers calls. It computes what eager attention would."""

from typing import Any

import torch

from attnkit._ops.training import dense_attention
from attnkit.hf._lazy import computed
from attnkit.hf._pages import Pages, pages_of, token_rows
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
    for name in UNSERVED_ARGUMENTS:
        if others.get(name) is not None:
            raise ValueError(f"hf: the attention has {name}, which attnkit does not apply: use SDPA")
    dropout = dropout if dropout and module.training else 0.0
    pages = pages_of(key, value)
    reason = _obstacle_to_pages(pages, dropout, sinks, others)
    if pages is not None and not reason:
        visibility = visibility_of(module, attention_mask, query.shape[2], pages.length, others)
        if position_bias is not None:
            visibility = with_bias(visibility, position_bias)
        if visibility.document_starts is None and (visibility.mask is None or visibility.mask.ndim == 4):
            record(module, "paged")
            return attend_in_pages(
                pages, query, visibility, scale=scaling, softcap=softcap, sinks=s_aux
            ), None
        reason = "its mask does not suit pages"

    key, value = (computed(key), computed(value)) if pages is None else pages.copies()
    # Under autocast the rotated query and key are still fp32, and the values already are not.
    if query.dtype != value.dtype or key.dtype != value.dtype:
        query, key = query.to(value.dtype), key.to(value.dtype)
    visibility = visibility_of(module, attention_mask, query.shape[-2], key.shape[-2], others)
    documents = documents_of(visibility, query, key, others)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout": dropout}

    if (
        obstacle := "it was asked for the weights"
        if wants_weights(others)
        else obstacle_to_fusing(query, key, value)
    ):
        record(module, "unfused", obstacle)
        mask = as_mask(visibility, documents, query, key)
        if position_bias is not None:
            mask = with_bias(Visibility(mask=mask), position_bias, torch.finfo(position_bias.dtype).min).mask
        sinks = sinks if s_aux is None else s_aux.view(-1, 1, 1)
        return attend_unfused(query, key, value, mask, sinks=sinks, **options)

    record(module, "dense", reason)
    if position_bias is not None:
        visibility = with_bias(visibility, position_bias)
    options |= {"sinks": s_aux, "return_lse": sinks is not None}
    result = attend_densely(query, key, value, visibility, documents, **options)
    if sinks is None:
        return result, None
    out, lse = result
    return (out * torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))).to(out.dtype), None


def attend_in_pages(
    pages: Pages, query: torch.Tensor, visibility: Visibility, **options: Any
) -> torch.Tensor:
    query = query if query.dtype == pages.dtype else query.to(pages.dtype)
    out = pages.attend(token_rows(query), visibility, **options)
    return out.view(query.shape[0], -1, *out.shape[1:])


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


def _obstacle_to_pages(pages: Pages | None, dropout: float, sinks: Any, others: dict[str, Any]) -> str:
    if pages is None or pages.is_latent:
        return "its keys are tensors, and not a PagedCache's pages"
    if dropout or sinks is not None:
        return "paged attention has no dropout" if dropout else "paged attention has no sinks for each token"
    if pages.length is not None and others.get("cu_seq_lens_q") is not None:
        return "its rows pack several sequences"
    return "it was asked for the weights" if wants_weights(others) else ""
