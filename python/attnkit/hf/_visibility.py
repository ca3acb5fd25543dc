"""What a call's queries see: from a mask, a module's attributes, a bias and packed documents."""

import sys
from typing import Any, NamedTuple

import torch

from attnkit.hf._lazy import computed, is_traced, source_of

PAST_ANY_SEQUENCE = 2**30


class Visibility(NamedTuple):
    """What the queries see, in the operators' terms. The queries are the last of the keys."""

    causal: bool = False
    window: int | None = None
    lookahead: int | None = None
    mask: torch.Tensor | None = None  # broadcasts to [B, H, Lq, Lk]
    # In a decode step where the mask only hides left padding: each row's first key, plus PAST_ANY_SEQUENCE.
    shifted_starts: torch.Tensor | None = None
    # Where each document starts among the tokens of all the rows, and then their number.
    document_starts: torch.Tensor | None = None
    lengths: tuple[int, int] | None = None  # of the queries and the keys, if it only holds for those

    def options(self) -> dict[str, Any]:
        return {"causal": self.causal, "window": self.window, "lookahead": self.lookahead}


def with_padding(visibility: Visibility, is_token: torch.Tensor | None, queries: int) -> Visibility:
    """``is_token`` [B, Lk] is False for padding."""
    if is_token is None:
        return visibility
    masked = visibility._replace(mask=is_token[:, None, None])
    # A decode step does not wait for a GPU to learn where the padding is.
    if is_traced() or (queries == 1 and not is_token.is_cpu):
        return masked
    if is_token.all():
        return visibility
    if queries > 1 or not visibility.causal or (is_token[:, :-1] > is_token[:, 1:]).any():
        return masked
    keys = is_token.shape[1]
    return masked._replace(
        shifted_starts=PAST_ANY_SEQUENCE + keys - is_token.sum(1).clamp(max=visibility.window or keys)
    )


def visibility_of(
    module: Any, mask: Any, queries: int, keys: int | None, others: dict[str, Any]
) -> Visibility:
    """A mask replaces the layer's causality and window, which otherwise apply."""
    if mask is None:
        causal = others.get("is_causal")
        if causal is None:
            causal = getattr(module, "is_causal", False) and _says_if_causal(type(module).__module__)
        return Visibility(bool(causal), others.get("sliding_window") if causal else None)
    visibility: Visibility | None = source_of(mask)
    if isinstance(visibility, Visibility) and visibility.lengths in (None, (queries, keys)):
        return visibility
    mask = computed(mask)
    return Visibility(mask=mask if mask.dtype == torch.bool or mask.is_floating_point() else mask.float())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _says_if_causal(source: str, known: dict[str, bool] = {}) -> bool:  # noqa: B006
    """Whether ``is_causal`` can be trusted in this Python module. Eager attention never reads it."""
    if source not in known:
        models = [x for x in vars(sys.modules[source]).values() if getattr(x, "__module__", None) == source]
        flags = [x._supports_sdpa or x._supports_flash_attn for x in models if hasattr(x, "_supports_sdpa")]
        known[source] = any(flags) or not flags
    return known[source]


def with_bias(visibility: Visibility, bias: torch.Tensor | None, hidden: float = -torch.inf) -> Visibility:
    if bias is None:
        return visibility
    mask = visibility.mask
    if mask is not None:
        bias = torch.where(mask, bias, hidden) if mask.dtype == torch.bool else bias + mask
    return visibility._replace(mask=bias, shifted_starts=None)


def documents_of(
    visibility: Visibility, query: torch.Tensor, key: torch.Tensor, others: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """The cumulative lengths that the caller gave for FlashAttention, or else those that the mask found."""
    starts = others.get("cu_seq_lens_q")
    if starts is None:
        starts = visibility.document_starts
        return None if starts is None else (starts, starts)
    key_starts = others.get("cu_seq_lens_k")
    documents = starts, starts if key_starts is None else key_starts
    for name, x, given in ("cu_seq_lens_q", query, documents[0]), ("cu_seq_lens_k", key, documents[1]):
        tokens = x.shape[0] * x.shape[-2]
        # On a GPU the kernel checks this, so that no layer waits.
        if given.is_cpu and not torch.compiler.is_compiling() and int(given[-1]) != tokens:
            raise ValueError(
                f"hf: {name} ends at {int(given[-1])}, but needs to end at the attention's {tokens} tokens"
            )
    return documents


def as_mask(
    visibility: Visibility, documents: tuple[torch.Tensor, ...] | None, query: torch.Tensor, key: torch.Tensor
) -> torch.Tensor | None:
    """All of it as one mask, which broadcasts to [B, H, Lq, Lk]."""
    batch, queries, keys = query.shape[0], query.shape[-2], key.shape[-2]
    conditions = []
    if documents is None:
        ahead = (
            torch.arange(keys, device=key.device)
            - torch.arange(keys - queries, keys, device=key.device)[:, None]
        )
    else:
        places = [
            torch.arange(batch * count, device=key.device).view(batch, 1, -1) for count in (queries, keys)
        ]
        owners = [
            torch.searchsorted(ends[1:].long(), x, right=True)
            for ends, x in zip(documents, places, strict=True)
        ]
        # Counted from their document's end, the queries are the last of the keys.
        from_end = [x - ends[owner + 1] for x, ends, owner in zip(places, documents, owners, strict=True)]
        ahead = from_end[1][:, :, None] - from_end[0][..., None]
        conditions.append(owners[1][:, :, None] == owners[0][..., None])
    if visibility.causal or visibility.lookahead is not None:
        conditions.append(ahead <= (visibility.lookahead or 0))
    if visibility.window is not None:
        conditions.append(ahead > -visibility.window)
    mask = visibility.mask
    for condition in conditions:
        if mask is None or mask.dtype == torch.bool:
            mask = condition if mask is None else mask & condition
        else:
            mask = torch.where(condition, mask, torch.finfo(mask.dtype).min)
    return mask
