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

# A model that passes one of these leaves to the attention function what it otherwise puts into the mask.
UNSERVED_ARGUMENTS = ("block_indices",)
_NO_PAGES = (
    "its keys are tensors: there is no PagedCache, the context is short, or the model's code reads them"
)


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
    if attention_mask is not None and "write_index" in others:
        raise ValueError(
            f"hf: {type(module).__name__} builds a mask of its own, "
            "but continuous batching on attnkit needs none: call attnkit.hf.disable(model) for it"
        )
    dropout = dropout if dropout and module.training else 0.0
    needs_weights = wants_weights(others)
    pages = None if type(key) is torch.Tensor else pages_of(key, value)
    is_packed = others.get("cu_seq_lens_q") is not None and (pages is None or pages.length is not None)
    needs_tensors = dropout or needs_weights or is_packed or sinks is not None
    queries = query.shape[-2]
    if pages is None or pages.is_latent:
        reason = _NO_PAGES
    elif needs_tensors:
        reason = "paged attention has no dropout, packed documents or sinks for each token"
    elif pages.length is not None and (query.shape[0], queries) != pages.table.queries:
        reason = "its queries are not the step's tokens"
    else:
        visibility = with_bias(
            visibility_of(module, attention_mask, queries, pages.length, others), position_bias
        )
        if visibility.document_starts is None and (visibility.mask is None or visibility.mask.ndim == 4):
            record(module, "paged")
            return pages.attend(query, visibility, scaling, softcap, s_aux), None
        reason = "its mask does not suit pages"

    if pages is not None:
        key, value = pages.copies()
    visibility = visibility_of(module, attention_mask, queries, key.shape[-2], others)
    if not (needs_tensors or softcap) and s_aux is None and visibility.document_starts is None:
        if position_bias is not None:
            visibility, position_bias = with_bias(visibility, position_bias), None
        if (out := _attend_directly(query, key, value, visibility, scaling)) is not None:
            record(module, "dense", reason)
            return out, None

    # Under autocast the rotated query and key are still fp32, and the values already are not.
    query, key, value = (computed(x).to(value.dtype) for x in (query, key, value))
    documents = documents_of(visibility, query, key, others)
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "dropout": dropout}
    obstacle = "it was asked for the weights" if needs_weights else obstacle_to_fusing(query, key, value)
    if obstacle:
        record(module, "unfused", obstacle)
        mask = Visibility(mask=as_mask(visibility, documents, query, key))
        mask = with_bias(mask, position_bias, torch.finfo(value.dtype).min)
        sinks = sinks if s_aux is None else s_aux.view(-1, 1, 1)
        return attend_unfused(query, key, value, mask.mask, sinks=sinks, **options)

    record(module, "dense", reason)
    options |= {"sinks": s_aux, "return_lse": sinks is not None}
    result = attend_densely(query, key, value, with_bias(visibility, position_bias), documents, **options)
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
    if documents is not None and visibility.mask is not None:
        visibility, documents = Visibility(mask=as_mask(visibility, documents, query, key)), None
    options |= visibility.options()
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if documents is None:
        return dense_attention(query, key, value, mask=visibility.mask, **options)
    options |= {"cu_seqlens_q": documents[0], "cu_seqlens_k": documents[1]}
    result = dense_attention(query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1), **options)
    rows = query.shape[:2]
    return [x.unflatten(0, rows) for x in result] if isinstance(result, tuple) else result.unflatten(0, rows)


def _attend_directly(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, visibility: Visibility, scale: float | None
) -> torch.Tensor | None:
    """Gives None unless the kernel takes the call as it is, without the dispatcher."""
    causal, window, lookahead, mask, *_ = visibility
    is_plain = type(query) is type(key) is type(value) is torch.Tensor and type(mask) in (
        torch.Tensor,
        type(None),
    )
    if not (is_plain and dispatcher_is_idle() and query.is_cpu):
        return None
    if torch.is_autocast_enabled("cpu") and value.dtype == torch.float32:
        return None
    try:
        batch, heads, tokens, _ = query.shape
        out: torch.Tensor = in_huge_pages(query.new_empty(batch, tokens, heads, value.shape[-1]))
        _core.attend_heads_first(query, key, value, out, mask, scale, causal, window, lookahead)
    except ValueError:  # the general way may yet convert or broadcast them, or else says what is wrong
        return None
    return out


def _refuse_unserved(arguments: dict[str, Any]) -> None:
    for name in UNSERVED_ARGUMENTS:
        if arguments.get(name) is not None:
            raise ValueError(f"hf: the attention has {name}, which attnkit does not apply: use SDPA")
