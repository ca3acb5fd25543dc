"""FlashAttention's rotary tables, applied by the operator that rotates and writes in one pass."""

from typing import Any

import torch
from torch import Tensor

from attnkit._ops.serving import rope_quant_kvcache
from attnkit.flash_attn._arguments import check_range, check_shape


class Rotary:
    def __init__(self, cos: Any, sin: Any, interleaved: bool, head_size: int) -> None:
        if cos is None or sin is None:
            raise ValueError(
                "flash_attn: only one of rotary_cos and rotary_sin is given, but both are needed"
            )
        check_shape("rotary_cos", cos, "positions", "R / 2")
        check_shape("rotary_sin", sin, *cos.shape)
        if 2 * cos.shape[1] > head_size:
            raise ValueError(
                f"flash_attn: rotary_cos has {cos.shape[1]} pairs, but needs at most {head_size // 2}"
            )
        self._tables: tuple[Tensor, Tensor] = cos, sin
        self._interleaved = interleaved

    def rotate_and_write(
        self,
        query: Tensor,
        query_positions: Tensor | None,
        key_positions: Tensor,
        key: Tensor,
        value: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """Returns the rotated query. Without ``query_positions``, the queries stand where the keys do."""
        cos, sin = self._at(key_positions)
        write = key, value, cos, sin, k_cache, v_cache, slots
        if query_positions is None:
            return rope_quant_kvcache(query, *write, interleaved=self._interleaved)[0]
        # The operator takes a query and a key at each position. So each gets a call of its own, with a
        # stand-in for the other. The query's call has negative slots, which write nothing.
        cos, sin = self._at(query_positions)
        no_write = (
            query[:, : key.shape[1]],
            None,
            cos,
            sin,
            k_cache,
            None,
            slots.new_full(query.shape[:1], -1),
        )
        query, _ = rope_quant_kvcache(query, *no_write, interleaved=self._interleaved)
        rope_quant_kvcache(key[:, :1], *write, interleaved=self._interleaved)
        return query

    def _at(self, positions: Tensor) -> list[Tensor]:
        """cos and sin [T, R], with each pair's entry in both its channels."""
        positions = positions.flatten()
        check_range("a new token's position", positions, len(self._tables[0]) - 1, "rotary_cos's last row")
        rows = (table.index_select(0, positions) for table in self._tables)
        return [torch.stack([x, x], -1 if self._interleaved else -2).flatten(1) for x in rows]
