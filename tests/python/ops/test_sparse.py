"""lightning_indexer and sparse_attention."""

import functools
import math
import mmap

import pytest
import torch
from attention_cases import (
    QUERY_AND_KEYS,
    cached_rows,
    codes,
    draw_call,
    draw_sparse_call,
    largest_error,
    result_shape,
    slots_of,
    unfused,
)
from drawing import FLOATS, Draw, same_bits
from error_bounds import assert_typically_near_unfused, assert_within, expectations_of, sparse_bounds

import attnkit
from attnkit import reference

pytestmark = pytest.mark.usefixtures("isa")


def assert_exact(call, label=""):
    indices, scores = attnkit.lightning_indexer(**call, return_scores=True)
    wanted, wanted_scores = reference.lightning_indexer(**call, return_scores=True)
    assert (indices.dtype, scores.dtype) == (torch.int32, torch.float32)
    assert torch.equal(indices, wanted), label
    torch.testing.assert_close(scores.double(), wanted_scores, rtol=2e-7, atol=0, equal_nan=True, msg=label)
    return indices, scores


def one_sequence(keys, query, weights=None):
    """`keys` [L, D] in one page, and one token's `query` [H, D]."""
    return {
        "query": query[None],
        "key_cache": keys[None, :, None],
        "weights": torch.ones(1, len(query)) if weights is None else weights[None],
        "block_tables": torch.tensor([[0]]),
        "context_lens": torch.tensor([len(keys)]),
    }


def test_the_selection_is_exact_with_any_sizes_dtypes_and_layouts(seeds):
    for seed in seeds(120):
        draw = Draw.after(seed)
        call = {n: x for n, x in draw_call(seed).items() if n in (*QUERY_AND_KEYS, "causal", "key_scale")}
        call["weights"] = draw.parameter(torch.randn(call["query"].shape[:2]), call["query"].dtype)
        torch.set_num_threads(1 + seed % 3)
        assert_exact(call | {"top_k": draw.choice((1, 7, 64, 300, 2048))}, f"seed {seed}")


def test_scores_are_pytorchs():
    keys, query, weights = torch.randn(500, 24), torch.randn(5, 24), torch.randn(5)
    wanted = (weights.double() @ (query.double() @ keys.double().T).relu()).topk(40)
    indices, scores = assert_exact(one_sequence(keys, query, weights) | {"top_k": 40})
    assert indices.flatten().tolist() == wanted.indices.tolist()
    assert torch.equal(scores.flatten(), wanted.values.float())


def test_ties_go_to_the_lower_position():
    keys = torch.cat([torch.zeros(4086), torch.arange(10.0, 0, -1)])[:, None]
    indices, _ = assert_exact(one_sequence(keys, torch.ones(1, 1)))
    assert indices.flatten().tolist() == [*range(4086, 4096), *range(2038)]


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_near_ties_that_fp32_sums_would_get_wrong(dtype, threads):
    torch.set_num_threads(threads)
    # The heads all but cancel, so the scores are far smaller than the rounding of their terms.
    keys = (
        codes((9000, 64)) if dtype == torch.int8 else (torch.randn(64) + torch.randn(9000, 64) / 50).to(dtype)
    )
    query = torch.randn(8, 64).repeat(2, 1).to(torch.float32 if dtype == torch.int8 else dtype)
    weights = torch.cat([torch.ones(8), torch.randn(8) * 1e-6 - 1])
    assert_exact(
        one_sequence(keys, query, weights) | {"top_k": 200, "key_scale": 0.1 if dtype == torch.int8 else None}
    )


@pytest.mark.parametrize("top_k", [3, 1000, 3000])
@pytest.mark.parametrize("size", [1e-25, 1, 1e25])
def test_nan_ranks_last_and_extremes_are_exact(top_k, size):
    keys = torch.randn(2000, 8) * size
    keys[::3, 0], keys[1, 1], keys[4, 1] = math.nan, math.inf, -math.inf
    indices, scores = assert_exact(one_sequence(keys, torch.randn(1, 8), -torch.ones(1)) | {"top_k": top_k})
    if top_k == 3000:
        assert indices[0, 0, 1333:].tolist() == [*range(0, 2000, 3)] + [-1] * 1000
        assert (scores[0, 0, 2000:] == -math.inf).all()


@pytest.mark.large
def test_a_million_keys_in_ascending_order():
    indices, _ = assert_exact(one_sequence(torch.arange(2.0**20)[:, None], torch.ones(1, 1)))
    assert indices.flatten().tolist() == list(range(2**20 - 1, 2**20 - 2049, -1))


@pytest.mark.cpu_only
def test_offsets_past_32_bits():
    shape = (131073, 16, 8, 128)
    cache = torch.frombuffer(mmap.mmap(-1, 2 * math.prod(shape)), dtype=torch.float16).view(shape)
    cache[131072, 1] = 7
    paging = (torch.tensor([[131072]], dtype=torch.int32), torch.tensor([2]))
    query = torch.ones(1, 8, 128).half()
    indices, scores = attnkit.lightning_indexer(
        query, cache, torch.ones(1, 8), *paging, top_k=1, return_scores=True
    )
    assert (scores == 7 * 128).all()
    assert (attnkit.sparse_attention(query, cache, cache, indices, *paging) == 7).all()


def sparse_in_pytorch(call, owners, dtype):
    """Copies out each row's keys and values, as a contiguous KV sequence for each head."""
    tokens, kv_heads, count = call["indices"].shape
    lengths = (call["indices"] >= 0).sum(2)
    dense = {"query": call["query"], "context_lens": lengths, "causal": False}
    dense["block_tables"] = torch.arange(tokens * kv_heads).view(tokens, kv_heads, 1)
    for name, size in ("key", call["query"].shape[2]), ("value", result_shape(call)[2]):
        cache = torch.zeros(tokens * kv_heads, count + 1, 1, size, dtype=dtype)
        for page, listed in enumerate(call["indices"].flatten(0, 1)):
            sequence = (int(owners[page // kv_heads]), page % kv_heads)[: call["context_lens"].ndim]
            place = slots_of(
                call["block_tables"][sequence], call["context_lens"][sequence], call["key_cache"].shape[1]
            )
            rows = cached_rows(call, name, [x[listed[listed >= 0]] for x in place], page % kv_heads, kv_heads)
            cache[page, : len(rows), 0] = rows
        dense[f"{name}_cache"] = cache
    return unfused(dense | {name: call[name] for name in call.keys() & {"scale"}}, dtype)


@functools.lru_cache(100)  # the test's seeds, which its next instruction set uses again
def sparse_expectations(seed):
    call, owners = draw_sparse_call(seed)
    exact = reference.sparse_attention(**call, return_lse=True)
    if seed % 4 == 0:
        torch.testing.assert_close(exact, sparse_in_pytorch(call, owners, torch.float64), msg=f"seed {seed}")
    return expectations_of(exact, sparse_bounds(call), sparse_in_pytorch(call, owners, call["query"].dtype))


def test_sparse_attention_with_any_indices_dtypes_and_layouts(seeds):
    for seed in seeds(100):
        call, _ = draw_sparse_call(seed)
        results = attnkit.sparse_attention(**call, return_lse=True)
        for result, (exact, bound, allowed) in zip(results, sparse_expectations(seed), strict=True):
            assert_within(result, exact, bound, f"seed {seed}")
            assert largest_error(result, exact) <= allowed, f"seed {seed}"
        torch.set_num_threads(1 + seed % 3)
        assert same_bits(attnkit.sparse_attention(**call, out=torch.empty_like(results[0])), results[0])


def test_the_drawn_calls_have_long_lists_in_every_dtype():
    calls = (draw_sparse_call(seed)[0] for seed in range(40))
    assert {call["query"].dtype for call in calls if call["indices"].shape[2] >= 200} == {*FLOATS}


@functools.cache
def sparse_calls_in_fp32():
    """Each with PyTorch's output and the exact one."""
    return [
        (call, sparse_in_pytorch(call, owners, torch.float32)[0], reference.sparse_attention(**call))
        for call, owners in map(draw_sparse_call, range(130))
        if call["query"].dtype == torch.float32
    ]


def test_the_typical_error_in_fp32_is_near_unfused_pytorchs():
    assert_typically_near_unfused(attnkit.sparse_attention, sparse_calls_in_fp32())


@pytest.mark.parametrize("heads", [1, 32])
def test_sparse_attention_reads_only_what_is_listed(heads):
    keys, values = torch.full((2, 1, 4, 1, 8), math.nan)
    keys[0, 1:3], values[0, 1], values[0, 2] = 0, 3, 9
    indices = torch.tensor([[[-1] * 130 + [5, -1, 6, 6]], [[-1] * 134]])
    paging = (torch.tensor([[-7, 0, 99]]), torch.tensor([12]))
    out, lse = attnkit.sparse_attention(
        torch.zeros(2, heads, 8),
        keys,
        values,
        indices,
        *paging,
        query_lens=torch.tensor([2]),
        return_lse=True,
    )
    assert out[:, 0, 0].tolist() == [7, 0]
    assert lse[:, 0].tolist() == pytest.approx([math.log(3), -math.inf])
