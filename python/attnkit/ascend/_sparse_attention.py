"""CANN's SparseFlashAttention for DeepSeek-V3.2, on a float cache or a quantised one.

Neither holds a key as the one row of floats that our kernel takes, so the chosen rows are copied once each.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import attnkit
from attnkit._arrays import HAVE_TORCH, AnyArray, indexable, indices
from attnkit.ascend import _layouts
from attnkit.ascend._contracts import (
    integer,
    refuse_given,
    require,
    require_indices,
    require_mode,
    require_of_chip,
    require_shape,
    require_tensors,
    with_ascend_errors,
)
from attnkit.ascend._sequences import NO_LIMIT_64, Batch

if TYPE_CHECKING or HAVE_TORCH:
    import torch

_ABSORBED_MLA, _BY_TILE = 2, 2
# Scores this many times as large have their maximum for a log-sum-exp, to fp32's precision.
_SHARPENING = 2.0**30


class _Choice(NamedTuple):
    """The keys that the queries chose. ``place`` indexes a cache's first two axes, with each row once."""

    query_rows: Any
    place: tuple[AnyArray, AnyArray]
    numbers: AnyArray  # [T, 1, K], into ``place``, or -1


class _Call(NamedTuple):
    op: str
    layout_query: str
    layout_kv: str
    sparse_mode: int
    block_size: int
    limits: tuple[int, int]
    attention_mode: int

    def cache(self, name: str, x: AnyArray) -> AnyArray:
        """Views keys as [P, S, D]."""
        require_tensors(self.op, **{name: x})
        require_shape(self.op, name, x, *[None] * (1 if self.layout_kv == "TND" else 2), 1, None)
        return x[None, :, 0] if x.ndim == 3 else x[:, :, 0]

    def choice(
        self, query: AnyArray, key: AnyArray, chosen: AnyArray, table: AnyArray, *lengths: Any
    ) -> _Choice:
        op = self.op
        require_mode(op, "layout_query", self.layout_query, "BSND", "TND")
        require_mode(op, "layout_kv", self.layout_kv, "PA_BSND", self.layout_query)
        require_mode(op, "sparse_mode", self.sparse_mode, 0, 3)
        require_mode(op, "attention_mode", self.attention_mode, _ABSORBED_MLA)
        require_mode(op, "(pre_tokens, next_tokens)", self.limits, (NO_LIMIT_64, NO_LIMIT_64))
        size = integer(f"{op}: sparse_block_size", self.block_size)
        require(size in [2**n for n in range(8)], f"{op}: sparse_block_size needs to be 1, 2, 4, ... or 128")
        require_tensors(op, sparse_indices=chosen)
        _layouts.from_layout(op, "query", query, self.layout_query, None)
        require_of_chip(
            query.dtype in (torch.float16, torch.bfloat16), f"{op}: query needs to be 16-bit floats"
        )
        require_shape(op, "sparse_indices", chosen, *query.shape[:-2], 1, None)
        require(not chosen.is_floating_point(), f"{op}: sparse_indices needs to hold integers")
        batch, table = self._batch(query, key, table, *lengths)

        sequences, numbers = batch.places(query)
        rows = slice(len(numbers)) if query.ndim == 3 else (sequences, numbers)
        blocks, ends = chosen[rows][:, 0].long(), indices(query, batch.keys)[sequences]
        if self.sparse_mode == 3:
            ends = ends - indices(query, batch.queries)[sequences] + numbers + 1
        positions = (blocks[:, :, None] * size + indices(query, range(size))).flatten(1)
        is_seen = (positions >= 0) & (positions < ends[:, None])
        sequences, positions, slots = (
            sequences[:, None].expand_as(is_seen)[is_seen],
            positions[is_seen],
            key.shape[1],
        )
        if table is None:  # packed keys are one page
            places = indices(query, [0, *batch.keys]).cumsum(0)[sequences] + positions
        else:
            pages = table[sequences, positions // slots].long()
            require(
                ((pages >= 0) & (pages < len(key))).all(),
                f"{op}: block_table names a block outside the cache",
            )
            places = pages * slots + positions % slots
        places, numbers = places.unique(return_inverse=True)
        numbers = torch.full_like(is_seen, -1, dtype=numbers.dtype).masked_scatter_(is_seen, numbers)
        return _Choice(rows, (places // slots, places % slots), numbers[:, None])

    def _batch(
        self, query: AnyArray, key: AnyArray, table: AnyArray, *lengths: Any
    ) -> tuple[Batch, AnyArray]:
        op, names = self.op, ("actual_seq_lengths_query", "actual_seq_lengths_kv")
        queries = _layouts.query_lengths(op, names[0], lengths[0], query)
        count = len(queries)
        require((table is not None) == (self.layout_kv == "PA_BSND"), f"{op}: block_table goes with PA_BSND")
        if self.layout_kv == "TND":
            keys = _layouts.packed_lengths(op, names[1], lengths[1], key.shape[1])
            require(len(keys) == count, f"{op}: {' and '.join(names)} differ in length")
            return Batch(queries, keys), None
        require(table is None or lengths[1] is not None, f"{op}: block_table needs {names[1]}")
        table = indices(query, range(len(key)))[:, None] if table is None else table
        require_indices(op, "block_table", table)
        require(table.ndim == 2 and len(table) >= count, f"{op}: the keys have fewer than {count} sequences")
        keys = _layouts.padded_lengths(op, names[1], lengths[1], count, table.shape[1] * key.shape[1])
        return Batch(queries, keys), table


def _attention(query: AnyArray, choice: _Choice, keys: AnyArray, values: AnyArray) -> Callable[[float], Any]:
    """The attention of all the query's rows for a given scale. Unused rows get 0 and -inf."""
    rows = query[choice.query_rows]
    tables = indices(query, [[0]]), indices(query, [len(keys)])
    # A page has at least one slot.
    caches = [x[None, :, None] if len(x) else x.new_zeros(1, 1, 1, x.shape[1]) for x in (keys, values)]

    def attend(scale: float) -> tuple[AnyArray, AnyArray]:
        out = query.new_zeros(*query.shape[:-1], values.shape[1])
        lse = query.new_full(query.shape[:-1], -torch.inf, dtype=torch.float32)
        out[choice.query_rows], lse[choice.query_rows] = attnkit.sparse_attention(
            *(rows, *caches, choice.numbers, *tables),
            query_lens=indices(query, [len(rows)]),
            scale=scale,
            return_lse=True,
        )
        return out, lse

    return attend


def _with_sinks(op: str, results: tuple[AnyArray, AnyArray], sinks: AnyArray) -> tuple[AnyArray, AnyArray]:
    out, lse = results
    if sinks is None:
        return out, lse
    require_tensors(op, sinks=sinks)
    require_shape(op, "sinks", sinks, out.shape[-2])
    return (out * torch.sigmoid(lse - sinks)[..., None]).to(out.dtype), torch.logaddexp(lse, sinks.float())


@with_ascend_errors
def npu_sparse_flash_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    sparse_indices: AnyArray,
    scale_value: float,
    *,
    block_table: AnyArray = None,
    actual_seq_lengths_query: AnyArray = None,
    actual_seq_lengths_kv: AnyArray = None,
    query_rope: AnyArray = None,
    key_rope: AnyArray = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = NO_LIMIT_64,
    next_tokens: int = NO_LIMIT_64,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: AnyArray = None,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Returns the output, softmax_max and softmax_sum. Those two are empty unless ``return_softmax_lse``."""
    op = "npu_sparse_flash_attention"
    call = _Call(
        op, layout_query, layout_kv, sparse_mode, sparse_block_size, (pre_tokens, next_tokens), attention_mode
    )
    require_tensors(op, query=query, query_rope=query_rope)
    key, value, key_rope = (
        call.cache("key", key),
        call.cache("value", value),
        call.cache("key_rope", key_rope),
    )
    require(key.shape[:2] == value.shape[:2] == key_rope.shape[:2], f"{op}: the caches differ in their slots")
    is_alike = all(x.dtype == query.dtype for x in (key, value, query_rope, key_rope))
    require(is_alike, f"{op}: the query, the caches and their rotary parts need one dtype")
    require_shape(op, "query_rope", query_rope, *query.shape[:-1], key_rope.shape[-1])
    choice = call.choice(
        query, key, sparse_indices, block_table, actual_seq_lengths_query, actual_seq_lengths_kv
    )
    keys = torch.cat([key[choice.place], key_rope[choice.place]], -1)
    values = keys[:, : key.shape[-1]] if _layouts.is_same_view(key, value) else value[choice.place]
    attend = _attention(torch.cat([query, query_rope], -1), choice, keys, values)
    out, lse = _with_sinks(op, attend(scale_value), sinks)
    if not return_softmax_lse:
        return out, lse.new_empty(0), lse.new_empty(0)
    largest = attend(scale_value * _SHARPENING)[1] / _SHARPENING
    largest = largest if sinks is None else largest.maximum(sinks)
    total = (lse - largest).exp().masked_fill(largest.isneginf(), 0)
    return out, largest.unsqueeze(-3), total.unsqueeze(-3)


@with_ascend_errors
def npu_kv_quant_sparse_flash_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    sparse_indices: AnyArray,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: AnyArray = None,
    value_dequant_scale: AnyArray = None,
    block_table: AnyArray = None,
    actual_seq_lengths_query: AnyArray = None,
    actual_seq_lengths_kv: AnyArray = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = NO_LIMIT_64,
    next_tokens: int = NO_LIMIT_64,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = 128,
    rope_head_dim: int = 64,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
    sinks: AnyArray = None,
) -> AnyArray:
    """A row of ``key`` holds the latent's codes, the rotary part in the query's dtype, and each tile's scale.

    The values are those latents. As in CANN, ``value`` is not read.
    """
    op = "npu_kv_quant_sparse_flash_attention"
    refuse_given(op, key_dequant_scale=key_dequant_scale, value_dequant_scale=value_dequant_scale)
    refuse_given(op, key_dtype=key_dtype, value_dtype=value_dtype)
    require_mode(op, "key_quant_mode", key_quant_mode, _BY_TILE)
    require_mode(op, "value_quant_mode", value_quant_mode, _BY_TILE)
    require_mode(op, "quant_scale_repo_mode", quant_scale_repo_mode, 1)
    call = _Call(
        op, layout_query, layout_kv, sparse_mode, sparse_block_size, (pre_tokens, next_tokens), attention_mode
    )
    require_tensors(op, query=query)
    key, value = call.cache("key", key), call.cache("value", value)
    require_mode(op, "key's dtype", key.dtype, torch.int8, torch.float8_e4m3fn)
    choice = call.choice(
        query, key, sparse_indices, block_table, actual_seq_lengths_query, actual_seq_lengths_kv
    )
    rank = query.shape[-1] - integer(f"{op}: rope_head_dim", rope_head_dim)
    is_tiled = (
        integer(f"{op}: tile_size", tile_size) > 0 and 0 < rank <= query.shape[-1] and rank % tile_size == 0
    )
    require(is_tiled, f"{op}: the query's {rank} latent channels are not whole tiles of {tile_size}")
    widths = [rank, rope_head_dim * query.itemsize, rank // tile_size * 4]
    require_shape(op, "key, by block and slot,", key, None, None, sum(widths))
    codes, rotary, scales = (x[choice.place] for x in indexable(key).split(widths, -1))
    tiles = (
        codes.view(key.dtype).float().unflatten(1, (-1, tile_size)) * scales.view(torch.float32)[:, :, None]
    )
    keys = torch.cat([tiles.flatten(1).to(query.dtype), rotary.view(query.dtype)], -1)
    return _with_sinks(op, _attention(query, choice, keys, keys[:, :rank])(scale_value), sinks)[0]
