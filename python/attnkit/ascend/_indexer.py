"""CANN's LightningIndexer, its quantised form and its gradient, as torch_npu calls them."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import attnkit
from attnkit._arrays import AnyArray, cast, empty, indices, library_of
from attnkit._ops.indexer_gradient import indexer_backward
from attnkit.ascend._contracts import (
    AscendError,
    check_cann,
    refuse_given,
    require,
    require_mode,
    require_shape,
    require_tensors,
    with_ascend_errors,
)
from attnkit.ascend._sequences import NO_LIMIT_64


def _spans(tensor: AnyArray, lengths: AnyArray, layout: str) -> list[range]:
    """Each sequence's tokens, among all those of a TND or BSND tensor."""
    if layout == "TND":
        return [range(*ends) for ends in itertools.pairwise([0, *lengths.tolist()])]
    sequences, room = tensor.shape[:2]
    counts = [room] * sequences if lengths is None else lengths.tolist()
    return [range(b * room, b * room + count) for b, count in enumerate(counts)]


def _select_in_pages(
    select: Callable[..., Any],
    query: AnyArray,
    weights: AnyArray,
    queries: list[range],
    key: AnyArray,
    block_tables: AnyArray,
    context_lens: AnyArray,
) -> tuple[Any, Any]:
    """Gives the query rows in use, and their results."""
    counts = [len(span) for span in queries]
    rows: Any = slice(None)
    if sum(counts) < query.shape[0]:
        rows = indices(query, list(itertools.chain(*queries)))
        query, weights = query[rows], weights[rows]
    return rows, select(query, key, weights, block_tables, context_lens, query_lens=indices(query, counts))


def _select_in_packed_keys(
    select: Callable[..., Any],
    query: AnyArray,
    weights: AnyArray,
    queries: list[range],
    key: AnyArray,
    keys: list[range],
    key_scale: AnyArray,
) -> list[tuple[Any, Any]]:
    """Makes a call for each sequence, whose keys are one page. Gives each call's query rows and results."""
    table = indices(query, [[0]])
    parts = []
    for own, seen in zip(queries, keys, strict=True):
        if own and seen:
            rows, page = slice(own.start, own.stop), key[None, seen.start : seen.stop]
            length, count = indices(query, [len(seen)]), indices(query, [len(own)])
            scale = None if key_scale is None else key_scale[None, seen.start : seen.stop]
            arrays = query[rows], page, weights[rows], table, length
            parts.append((rows, select(*arrays, query_lens=count, key_scale=scale)))
    return parts


def _placed(
    like: AnyArray, shape: list[int], parts: list[tuple[Any, AnyArray]], dtype: Any, blank: float
) -> AnyArray:
    rows = math.prod(shape[:-2])
    if len(parts) == 1 and parts[0][1].shape[0] == rows:
        return cast(parts[0][1], dtype).reshape(shape)
    result = empty(like, (rows, *shape[-2:]), dtype)
    result[:] = blank
    for where, part in parts:
        result[where] = cast(part, dtype)
    return result.reshape(shape)


class _Call(NamedTuple):
    lengths: tuple[AnyArray, AnyArray]  # of the queries and of the keys
    block_table: AnyArray
    layout_query: str
    layout_key: str
    sparse_count: int
    sparse_mode: int
    return_value: bool

    def check(
        self, op: str, query: AnyArray, key: AnyArray, weights: AnyArray, limits: tuple[int, int]
    ) -> list[int]:
        """Returns the shape of sparse_indices."""
        if limits != (NO_LIMIT_64, NO_LIMIT_64):
            raise AscendError(f"{op}: pre_tokens and next_tokens need to keep their defaults")
        inputs = {"query": query, "key": key, "weights": weights, "block_table": self.block_table}
        inputs |= {"actual_seq_lengths_query": self.lengths[0], "actual_seq_lengths_key": self.lengths[1]}
        attributes = dict(zip(self._fields[2:], self[2:], strict=True))
        return check_cann("npu_lightning_indexer", inputs, **attributes)["sparse_indices"]

    def select(
        self, query: AnyArray, key: AnyArray, weights: AnyArray, key_scale: AnyArray = None
    ) -> list[tuple[Any, Any]]:
        select = functools.partial(
            attnkit.lightning_indexer,
            top_k=self.sparse_count,
            causal=self.sparse_mode == 3,
            key_scale=key_scale,
            return_scores=bool(self.return_value),
        )
        queries = _spans(query, self.lengths[0], self.layout_query)
        packed = (query.reshape(-1, *query.shape[-2:]), weights.reshape(-1, weights.shape[-1]), queries)
        if self.layout_key == "PA_BSND":
            return [_select_in_pages(select, *packed, key, self.block_table, self.lengths[1])]
        keys = _spans(key, self.lengths[1], self.layout_key)
        if self.layout_key == "TND":
            return _select_in_packed_keys(select, *packed, key, keys, key_scale)
        tables, lengths = indices(query, range(len(key)))[:, None], indices(query, list(map(len, keys)))
        return [_select_in_pages(select, *packed, key, tables, lengths)]


@with_ascend_errors
def npu_lightning_indexer(
    query: AnyArray,
    key: AnyArray,
    weights: AnyArray,
    *,
    actual_seq_lengths_query: AnyArray = None,
    actual_seq_lengths_key: AnyArray = None,
    block_table: AnyArray = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = NO_LIMIT_64,
    next_tokens: int = NO_LIMIT_64,
    return_value: bool = False,
) -> tuple[AnyArray, AnyArray]:
    """Returns sparse_indices, and sparse_values, which is empty unless ``return_value``."""
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    call = _Call(lengths, block_table, layout_query, layout_key, sparse_count, sparse_mode, return_value)
    shape = call.check("npu_lightning_indexer", query, key, weights, (pre_tokens, next_tokens))
    parts, int32 = call.select(query, key, weights), library_of(query).int32
    if not return_value:
        return _placed(query, shape, parts, int32, -1), empty(query, (0,))
    positions, scores = ([(rows, results[index]) for rows, results in parts] for index in (0, 1))
    return _placed(query, shape, positions, int32, -1), _placed(query, shape, scores, query.dtype, -math.inf)


@with_ascend_errors
def npu_quant_lightning_indexer(
    query: AnyArray,
    key: AnyArray,
    weights: AnyArray,
    query_dequant_scale: AnyArray,
    key_dequant_scale: AnyArray,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: AnyArray = None,
    actual_seq_lengths_key: AnyArray = None,
    block_table: AnyArray = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = NO_LIMIT_64,
    next_tokens: int = NO_LIMIT_64,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
) -> AnyArray:
    """The indexer on int8 or fp8 codes, with a scale for each token and head. Returns sparse_indices."""
    op, library = "npu_quant_lightning_indexer", library_of(query)
    refuse_given(op, query_dtype=query_dtype, key_dtype=key_dtype)
    require_tensors(op, query=query, key=key, weights=weights)
    require_tensors(op, query_dequant_scale=query_dequant_scale, key_dequant_scale=key_dequant_scale)
    require_mode(op, "query_quant_mode", query_quant_mode, 0)
    require_mode(op, "key_quant_mode", key_quant_mode, 0)
    require_mode(op, "query's dtype", query.dtype, library.int8, library.float8_e4m3fn)
    require(key.dtype == query.dtype, f"{op}: key has dtype {key.dtype}, but needs {query.dtype}")
    require_shape(op, "query_dequant_scale", query_dequant_scale, *query.shape[:-1])
    require_shape(op, "key_dequant_scale", key_dequant_scale, *key.shape[:-1])
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    call = _Call(lengths, block_table, layout_query, layout_key, sparse_count, sparse_mode, False)
    # The rules are those of the indexer on floats.
    as_floats = (weights.new_empty((), dtype=library.bfloat16).expand(x.shape) for x in (query, key, weights))
    shape = call.check(op, *as_floats, (pre_tokens, next_tokens))  # type: ignore[call-arg]
    # The codes are exact in bfloat16, and ReLU lets a scale's size through to the weight.
    codes = query.to(library.bfloat16) * query_dequant_scale.sign().to(library.bfloat16)[..., None]
    parts = call.select(codes, key, weights.float() * query_dequant_scale.abs(), key_dequant_scale[..., None])
    return _placed(query, shape, parts, library.int32, -1)


@with_ascend_errors
def npu_lightning_indexer_grad(
    query: AnyArray,
    key: AnyArray,
    dy: AnyArray,
    sparse_indices: AnyArray,
    weights: AnyArray,
    actual_seq_lengths_query: AnyArray = None,
    actual_seq_lengths_key: AnyArray = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = NO_LIMIT_64,
    next_tokens: int = NO_LIMIT_64,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The gradients of the query, key and weights, given ``dy`` for the scores at ``sparse_indices``."""
    op, library = "npu_lightning_indexer_grad", library_of(query)
    require_tensors(op, query=query, key=key, dy=dy, sparse_indices=sparse_indices, weights=weights)
    require(
        sparse_indices.ndim > 0 and not sparse_indices.is_floating_point(),
        f"{op}: the indices are not integers",
    )
    for name, x in ("query", query), ("key", key), ("dy", dy), ("weights", weights):
        require_mode(op, f"{name}'s dtype", x.dtype, library.float16, library.bfloat16, library.float32)
    lengths, top_k = (actual_seq_lengths_query, actual_seq_lengths_key), sparse_indices.shape[-1]
    shape = _Call(lengths, None, layout, layout, top_k, sparse_mode, True).check(
        op, query, key, weights, (pre_tokens, next_tokens)
    )
    require(
        dy.numel() == sparse_indices.numel() == math.prod(shape), f"{op}: dy and the indices need {shape}"
    )
    # All the keys become one page, in which a query finds its own by where its sequence starts.
    chosen = sparse_indices.reshape(-1, *shape[-2:]).long()
    places = library.full_like(chosen, -1)
    for own, seen in zip(_spans(query, lengths[0], layout), _spans(key, lengths[1], layout), strict=True):
        rows = chosen[own.start : own.stop]
        require((rows < len(seen)).all(), f"{op}: an index is past the {len(seen)} keys of its sequence")
        places[own.start : own.stop] = library.where(rows < 0, -1, rows + seen.start)
    saved = {"query": query.flatten(0, -3), "key_cache": key.flatten(0, -3)[None], "key_scale": None}
    saved |= {"weights": weights.flatten(0, -2), "indices": places, "block_tables": indices(query, [[0]])}
    saved["query_lens"] = indices(query, [len(places)])
    found = indexer_backward(saved, {"scores": dy.reshape(places.shape).float()}, ["key_cache"])
    return tuple(
        found[f"grad_{n}"].view_as(x) for n, x in (("query", query), ("key_cache", key), ("weights", weights))
    )
