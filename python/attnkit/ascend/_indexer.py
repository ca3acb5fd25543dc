"""CANN's LightningIndexer, as torch_npu calls it."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import attnkit
from attnkit._arrays import AnyArray, cast, empty, indices, library_of
from attnkit.ascend._contracts import AscendError, check_cann, with_ascend_errors

_NO_LIMIT = 2**63 - 1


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
) -> list[tuple[Any, Any]]:
    """Makes a call for each sequence, whose keys are one page. Gives each call's query rows and results."""
    table = indices(query, [[0]])
    parts = []
    for own, seen in zip(queries, keys, strict=True):
        if own and seen:
            rows, page = slice(own.start, own.stop), key[None, seen.start : seen.stop]
            length, count = indices(query, [len(seen)]), indices(query, [len(own)])
            parts.append((rows, select(query[rows], page, weights[rows], table, length, query_lens=count)))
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
    pre_tokens: int = _NO_LIMIT,
    next_tokens: int = _NO_LIMIT,
    return_value: bool = False,
) -> tuple[AnyArray, AnyArray]:
    """Returns sparse_indices, and sparse_values, which is empty unless ``return_value``."""
    if pre_tokens != _NO_LIMIT or next_tokens != _NO_LIMIT:
        raise AscendError("npu_lightning_indexer: pre_tokens and next_tokens need to keep their defaults")
    inputs = {"query": query, "key": key, "weights": weights, "block_table": block_table}
    inputs |= {
        "actual_seq_lengths_query": actual_seq_lengths_query,
        "actual_seq_lengths_key": actual_seq_lengths_key,
    }
    shape = check_cann(
        "npu_lightning_indexer",
        inputs,
        layout_query=layout_query,
        layout_key=layout_key,
        sparse_count=sparse_count,
        sparse_mode=sparse_mode,
        return_value=return_value,
    )["sparse_indices"]

    select = functools.partial(
        attnkit.lightning_indexer,
        top_k=sparse_count,
        causal=sparse_mode == 3,
        return_scores=bool(return_value),
    )
    queries = _spans(query, actual_seq_lengths_query, layout_query)
    packed = (query.reshape(-1, *query.shape[-2:]), weights.reshape(-1, weights.shape[-1]), queries)
    if layout_key == "PA_BSND":
        parts = [_select_in_pages(select, *packed, key, block_table, actual_seq_lengths_key)]
    elif layout_key == "TND":
        parts = _select_in_packed_keys(select, *packed, key, _spans(key, actual_seq_lengths_key, "TND"))
    else:
        lengths = indices(query, [len(span) for span in _spans(key, actual_seq_lengths_key, "BSND")])
        parts = [_select_in_pages(select, *packed, key, indices(query, range(len(key)))[:, None], lengths)]

    int32 = library_of(query).int32
    if not return_value:
        return _placed(query, shape, parts, int32, -1), empty(query, (0,))
    positions, scores = ([(rows, results[index]) for rows, results in parts] for index in (0, 1))
    return _placed(query, shape, positions, int32, -1), _placed(query, shape, scores, query.dtype, -math.inf)
