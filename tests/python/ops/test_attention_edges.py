"""Kinds of fault that attention libraries have shipped, each with its right value."""

import math
import mmap
import threading

import numpy as np
import pytest
import torch
from drawing import FLOATS, junk, same_bits

import attnkit

pytestmark = pytest.mark.usefixtures("isa")


def ramp(lengths, query_lens, page_size=4, dtype=torch.float32, heads=2):
    """q = 0, K = 0 and V[j] = j, so n visible keys give (n - 1) / 2 and lse ln n. Unused slots hold NaN."""
    width = max(lengths) // page_size + 1
    keys, values = junk((2, len(lengths), width * page_size, 1, 8), dtype)
    for b, length in enumerate(lengths):
        keys[b, :length] = 0
        values[b, :length] = torch.arange(length)[:, None, None]
    return {
        "query": torch.zeros(sum(query_lens), heads, 8, dtype=dtype),
        "key_cache": keys.view(-1, page_size, 1, 8),
        "value_cache": values.view(-1, page_size, 1, 8),
        "block_tables": torch.arange(len(lengths) * width).view(-1, width),
        "context_lens": torch.tensor(lengths),
        "query_lens": torch.tensor(query_lens),
    }


def assert_rows(call, outs, lses=None, **options):
    results = attnkit.paged_attention(**call, **options, return_lse=True)
    for result, wanted in zip(results, (outs, lses), strict=True):
        if wanted is not None:
            rows = result.flatten(1).float()
            torch.testing.assert_close(
                rows, torch.tensor(wanted).float()[:, None].expand_as(rows), rtol=0, atol=1e-4
            )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("heads", [2, 16])
def test_unused_slots_do_not_leak(dtype, heads):
    call = ramp([13], [1], dtype=dtype, heads=heads)
    assert_rows(call, [6], [math.log(13)])
    call["key_cache"][:2] = call["value_cache"][:2] = math.nan
    assert_rows(call, [10.5], [math.log(4)], window=4)


def test_pages_outside_the_window_may_be_gone():
    call = ramp([13], [1])
    call["block_tables"][0, :2] = torch.tensor([-1, 2**40])
    assert_rows(call, [10.5], window=4)


def test_a_row_with_no_visible_key_gives_zero():
    call = ramp([1], [3])
    call["value_cache"][0, 0] = 7
    assert_rows(call, [0, 0, 7], [-math.inf, -math.inf, 0])
    assert_rows(ramp([2000], [1]), [0], [-math.inf], mask=torch.tensor(False))


def test_a_sink_takes_weight_and_gives_no_value():
    assert_rows(
        ramp([3, 0], [1, 1]), [0.5, 0], [math.log(6), math.log(3)], sinks=torch.full((2,), math.log(3))
    )


def test_very_low_logits_are_not_taken_for_hidden():
    assert_rows(ramp([2], [1]), [0.7311], mask=torch.tensor([-60000.0, -59999.0]))
    call = ramp([2], [1])
    call["query"][..., 0] = 1
    call["key_cache"][0, :2, 0, 0] = torch.tensor([-60000, -59999])
    assert_rows(call, [0.7311], scale=1.0)


@pytest.mark.parametrize(
    "bias", [torch.finfo(torch.float32).min, -1e30, 1e30, torch.finfo(torch.float32).max]
)
def test_a_huge_finite_mask_keeps_the_mean(bias):
    assert_rows(ramp([1500], [1]), [749.5], mask=torch.tensor(bias))


def test_empty_sequences():
    assert_rows(ramp([0, 3, 0, 5], [0, 1, 0, 1]), [1, 2])
    call = ramp([0, 3], [0, 0])
    assert attnkit.paged_attention(**call).shape == (0, 2, 8)
    assert attnkit.paged_attention(**{name: x[:0] for name, x in call.items()}).shape == (0, 2, 8)


@pytest.mark.parametrize("dtype", FLOATS)
def test_three_draft_tokens(dtype):
    assert_rows(ramp([10], [3], dtype=dtype), [3.5, 4, 4.5])


def test_a_tree_of_draft_tokens():
    # Tokens 4 and 5 are both children of token 3.
    mask = torch.tensor([[1, 1, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 0, 1]]).bool()[:, None]
    assert_rows(ramp([6], [3]), [1.5, 2, 2.2], mask=mask)


@pytest.mark.cpu_only
def test_offsets_past_32_bits():
    shape = (131073, 16, 8, 128)
    keys, values = (
        torch.frombuffer(mmap.mmap(-1, 2 * math.prod(shape)), dtype=torch.float16) for _ in range(2)
    )
    caches = keys.view(shape), values.view(shape)
    row = torch.full((1, 8, 128), 7.0).half()
    attnkit.write_kv_cache(row, row, *caches, torch.tensor([131072 * 16], dtype=torch.int32))
    assert (caches[1][131072, 0] == 7).all()
    out = attnkit.paged_attention(
        row, *caches, torch.tensor([[131072]], dtype=torch.int32), torch.tensor([1])
    )
    assert (out == 7).all()


def test_views_are_not_read_as_if_dense():
    query = torch.randn(5, 8, 64)[:, 2:6]  # of a fused projection
    padded = junk((2, 6, 20, 2, 64), torch.float32)
    padded[:, :, :16] = torch.randn(2, 6, 16, 2, 64)
    views = (query, *padded[:, :, :16])
    others = (torch.randperm(6)[None], torch.tensor([90]))
    dense = attnkit.paged_attention(*[x.contiguous() for x in views], *others, query_lens=torch.tensor([5]))
    for _ in range(2):
        assert same_bits(attnkit.paged_attention(*views, *others, query_lens=torch.tensor([5])), dense)


@pytest.mark.cpu_only
def test_numpy_views_with_negative_strides():
    random = np.random.default_rng(0)
    query = random.standard_normal((2, 4, 32), np.float32)[::-1, ::-1, ::-1]
    keys, values = random.standard_normal((2, 9, 16, 2, 32), np.float32)[::-1, ::-1, ::-1, ::-1, ::-1]
    arguments = (query, keys, values, np.arange(8).reshape(2, 4)[:, ::-1], np.array([64, 37])[::-1])
    dense = attnkit.paged_attention(*map(np.ascontiguousarray, arguments))
    np.testing.assert_array_equal(attnkit.paged_attention(*arguments), dense)


@pytest.mark.parametrize("queries", [1, 200])
def test_results_do_not_depend_on_the_batch(queries):
    keys, values = torch.randn(2, 300, 16, 1, 32).bfloat16()
    tables = torch.stack([torch.randperm(300) for _ in range(32)])
    lengths, query_lens = torch.randint(0, 4800, (32,)), torch.randint(0, 9, (32,))
    lengths[0], query_lens[0] = 4097, queries
    query = torch.randn(int(query_lens.sum()), 2, 32).bfloat16()
    alone = attnkit.paged_attention(
        query[:queries], keys, values, tables[:1], lengths[:1], query_lens=query_lens[:1]
    )
    for threads in 1, 2, 3:
        torch.set_num_threads(threads)
        among = attnkit.paged_attention(query, keys, values, tables, lengths, query_lens=query_lens)
        assert same_bits(among[:queries], alone)


@pytest.mark.large
def test_calls_from_several_python_threads():
    calls = [ramp([length], [1], page_size=16) for length in (3001, 4001, 5001, 6001)]
    seen = [set() for _ in calls]

    def repeat(call, results):
        for _ in range(50):
            results.update(attnkit.paged_attention(**call).unique().tolist())

    threads = [threading.Thread(target=repeat, args=pair) for pair in zip(calls, seen, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == [{1500}, {2000}, {2500}, {3000}]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_finite_mask_hides_a_tile_only_if_no_score_makes_up_for_it(dtype):
    call = ramp([200], [1], dtype=dtype, heads=32) | {"scale": 1.0}
    call["query"][..., 0] = 128
    mask = torch.where(torch.arange(200) < 5, 0.0, -10000.0)
    assert_rows(call, [2], [math.log(5)], mask=mask)
    call["key_cache"].view(-1, 8)[150, 0] = 128
    assert_rows(call, [150], [128 * 128 - 10000], mask=mask)
    call["key_cache"].view(-1, 8)[150, 0] = 0
    mask[100] = math.nan
    assert attnkit.paged_attention(**call, mask=mask).isnan().all()


@pytest.mark.parametrize("hidden", [False, -math.inf, -10000.0])
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_causal_mask_gives_causalitys_bits(dtype, hidden):
    query, keys, values = torch.randn(3, 1, 256, 2, 32).to(dtype)
    visible = torch.ones(256, 256, dtype=torch.bool).tril()
    mask = visible if hidden is False else torch.where(visible, 0.0, hidden)
    causal = attnkit.attention(query, keys, values, causal=True, mask=mask)
    assert same_bits(attnkit.attention(query, keys, values, mask=mask), causal)
    torch.testing.assert_close(causal, attnkit.attention(query, keys, values, causal=True))


def over_one_sequence(operator, query, key, value):
    """Any attention over tokens, as a function of [L, H, D]. Every row sees every key."""
    if operator == "attention":
        return attnkit.attention(query, key, value, return_lse=True)
    paging = (torch.tensor([[0]]), torch.tensor([len(key)]))
    options = {"query_lens": torch.tensor([len(query)]), "return_lse": True}
    if operator == "paged_attention":
        return attnkit.paged_attention(query, key[None], value[None], *paging, causal=False, **options)
    indices = torch.arange(len(key)).expand(len(query), key.shape[1], -1)
    return attnkit.sparse_attention(query, key[None], value[None], indices, *paging, **options)


def assert_spoils_only(result, clean, spoiled):
    """`spoiled` indexes the elements that may not be finite."""
    wanted = torch.zeros(result.shape, dtype=torch.bool)
    wanted[spoiled] = True
    assert torch.equal(~result.isfinite(), wanted)
    # A kernel may take a path that rounds otherwise once it has met such a value.
    torch.testing.assert_close(
        result[~wanted], clean[~wanted], rtol=0, atol=8 * torch.finfo(result.dtype).eps
    )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(("queries", "keys"), [(1, 70), (1, 2500), (20, 150)])
@pytest.mark.parametrize("operator", ["attention", "paged_attention", "sparse_attention"])
def test_a_visible_nan_in_one_value_channel_spoils_that_channel_alone(operator, queries, keys, poison, dtype):
    query, (key, value) = torch.randn(queries, 4, 32).to(dtype), torch.randn(2, keys, 2, 32).to(dtype)
    clean_out, clean_lse = over_one_sequence(operator, query, key, value)
    value[keys // 2, 1, 17] = poison
    out, lse = over_one_sequence(operator, query, key, value)
    assert_spoils_only(out, clean_out, (slice(None), slice(2, 4), 17))
    torch.testing.assert_close(lse, clean_lse)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_the_same_in_floyd_attention_and_in_a_merge(dtype, poison):
    for edges, pairs in (2, (3, slice(None))), (4, (slice(None), 5)):
        operands = torch.randn(5, 1, 1, 20, 20, 32).to(dtype)
        clean = attnkit.floyd_attention(*operands)
        operands[edges, 0, 0, 3, 5, 17] = poison
        assert_spoils_only(attnkit.floyd_attention(*operands), clean, (0, 0, *pairs, 17))
    outs, lses = torch.randn(2, 9, 32).to(dtype), torch.randn(2, 9)
    clean_out, clean_lse = attnkit.merge_attention(outs[0], lses[0], outs[1], lses[1])
    outs[1, 3, 17] = poison
    out, lse = attnkit.merge_attention(outs[0], lses[0], outs[1], lses[1])
    assert_spoils_only(out, clean_out, (3, 17))
    assert same_bits(lse, clean_lse)
