"""Self-attention on the fused path that ``nn.MultiheadAttention`` and encoder layers take in inference."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnkit._core import MAX_HEAD_SIZE
from attnkit._ops.training import attention
from attnkit._sdpa.function import KERNEL_DTYPES

_KEY_PADDING_MASK = 1  # the `mask_type` of a mask [B, L]. The other types broadcast to [B, H, L, L].


class Call(NamedTuple):
    """The arguments of ``aten::_native_multi_head_attention``."""

    query: Tensor  # [B, L, embed_dim], or nested
    key: Tensor
    value: Tensor
    embed_dim: int
    heads: int
    qkv_weight: Tensor
    qkv_bias: Tensor
    proj_weight: Tensor
    proj_bias: Tensor
    mask: Tensor | None = None  # True hides; a float is added
    need_weights: bool = True
    average_attn_weights: bool = True
    mask_type: int | None = None

    @property
    def head_size(self) -> int:
        return self.embed_dim // max(self.heads, 1)

    def can_be_served(self) -> bool:
        query = self.query
        return (
            not self.need_weights
            and query is self.key is self.value
            and query.dtype in KERNEL_DTYPES
            and query.layout == torch.strided
            and query.ndim == 3
            and query.numel() > 0
            and query.size(2) == self.embed_dim == self.heads * self.head_size
            and self.head_size <= MAX_HEAD_SIZE
            and (self.mask is None or not query.is_nested)
        )


def attend(call: Call) -> Tensor:
    if not call.query.is_nested:
        return _attend_tokens(call, call.query, None)
    # nn.TransformerEncoder nests a padded batch itself, so that no layer spends time on the padding.
    sequences = call.query.unbind()
    lengths = [len(sequence) for sequence in sequences]
    starts = torch.tensor([0, *itertools.accumulate(lengths)], device=call.query.device)
    out = _attend_tokens(call, torch.cat(sequences), starts)
    return torch.nested.as_nested_tensor(list(out.split(lengths)))


def _attend_tokens(call: Call, tokens: Tensor, starts: Tensor | None) -> Tensor:
    mask = call.mask
    if mask is not None:
        mask = ~mask if mask.dtype == torch.bool else mask
        mask = mask[:, None, None] if call.mask_type == _KEY_PADDING_MASK else mask
    qkv = linear(tokens, call.qkv_weight, call.qkv_bias).unflatten(-1, (3, call.heads, call.head_size))
    out = attention(*qkv.unbind(-3), mask=mask, cu_seqlens_q=starts, cu_seqlens_k=starts)
    return linear(out.flatten(-2), call.proj_weight, call.proj_bias)
