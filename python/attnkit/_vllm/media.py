"""The attention of the encoders that turn images and sound into tokens."""

from typing import Any

import torch

import attnkit


def attend_within_media(
    layer: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
) -> torch.Tensor:
    """The operands are [B, L, H, D] or [B, L, H * D]. ``cu_seqlens`` cuts each row into its images."""
    operands = layer.view_qkv_to_4d(query, key, value, len(query), query.shape[1], key.shape[1])
    if cu_seqlens is None:
        out: torch.Tensor = attnkit.attention(*operands, scale=layer.scale)
    else:
        packing: dict[str, Any] = {"cu_seqlens_q": cu_seqlens, "cu_seqlens_k": cu_seqlens}
        rows = zip(*operands, strict=True)
        out = torch.stack([attnkit.attention(*row, scale=layer.scale, **packing) for row in rows])
    return out.reshape(query.shape)
