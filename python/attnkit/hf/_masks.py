"""The mask function: it tells the attention function what a query sees, without a quadratic mask."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from transformers.masking_utils import prepare_padding_mask, sdpa_mask

PAST_ANY_SEQUENCE = 2**30


@dataclass(frozen=True)
class Visibility:
    """What transformers carries to each layer in place of a mask. The queries are the last of the keys."""

    causal: bool
    window: int | None = None
    mask: torch.Tensor | None = None  # broadcasts to [B, H, Lq, Lk]
    # In a decode step where the mask only hides left padding: each row's first key, plus PAST_ANY_SEQUENCE.
    shifted_starts: torch.Tensor | None = None
    ndim: ClassVar[int] = 4  # transformers passes a mask with four axes on unchanged


def visibility_of(mask: Visibility | torch.Tensor | None, causal: bool, window: int | None) -> Visibility:
    """A mask from the caller replaces the layer's ``causal`` and ``window``, which otherwise apply."""
    if isinstance(mask, Visibility):
        return mask
    return Visibility(causal, window if causal else None) if mask is None else Visibility(False, mask=mask)


def causal_visibility(is_token: torch.Tensor | None, queries: int, window: int | None = None) -> Visibility:
    """``is_token`` [B, Lk] is False for padding."""
    if is_token is None:
        return Visibility(True, window)
    mask = is_token[:, None, None]
    # Neither a traced graph nor vmap can branch on the mask's values.
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return Visibility(True, window, mask)
    if is_token.all():
        return Visibility(True, window)
    if queries > 1 or (is_token[:, :-1] > is_token[:, 1:]).any():
        return Visibility(True, window, mask)
    keys = is_token.shape[1]
    return Visibility(
        True, window, mask, PAST_ANY_SEQUENCE + keys - is_token.sum(1).clamp(max=window or keys)
    )


def make_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: Any = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    config: Any = None,
    **others: Any,
) -> Visibility:
    if isinstance(attention_mask, Visibility):
        return attention_mask
    # transformers allows the skip only if the mask is no more than causality, `local_size` and padding.
    plain = allow_is_causal_skip and getattr(config, "attention_chunk_size", None) is None
    # A static cache has unused slots after the queries, and its offset is a tensor.
    if plain and isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length:
        is_token = prepare_padding_mask(attention_mask, kv_length, kv_offset)
        is_token = None if is_token is None else is_token[:, kv_offset : kv_offset + kv_length]
        return causal_visibility(is_token, q_length, local_size)
    mask = sdpa_mask(
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        attention_mask=attention_mask,
        local_size=local_size,
        allow_is_causal_skip=False,
        **others,
    )
    return Visibility(False, mask=mask)
