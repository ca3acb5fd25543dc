"""write_kv_cache, rope_quant_kvcache and compress_kv_cache."""

import math

import pytest
import torch
from attention_cases import allowed_error, codes, largest_error
from drawing import CODE_RANGES, FLOATS, Draw, junk, same_bits
from write_cases import draw_compress, draw_rope, draw_write
from write_checks import assert_rotated, assert_written, rope_terms, with_own_caches

import attnkit
from attnkit import reference

pytestmark = pytest.mark.usefixtures("isa")


def test_write_with_any_layouts_and_scales(seeds):
    for seed in seeds(150):
        call = draw_write(Draw(seed))
        before = with_own_caches(call)
        attnkit.write_kv_cache(**call)
        assert_written(before, call, f"seed {seed}")


@pytest.mark.parametrize(
    ("name", "draw"), [("write_kv_cache", draw_write), ("compress_kv_cache", draw_compress)]
)
@pytest.mark.cpu_only
def test_the_reference_quantizes_by_the_same_rule(seeds, name, draw):
    for seed in seeds(15):
        call = draw(Draw(seed))
        before = with_own_caches(call)
        getattr(reference, name)(**call)
        assert_written(before, call, f"seed {seed}")


@pytest.mark.parametrize("dtype", [*FLOATS, *CODE_RANGES])
def test_rows_of_the_caches_dtype_keep_their_bits(dtype):
    key = codes((3, 2, 40 * dtype.itemsize)).view(dtype)
    cache = junk((1, 3, 2, 40), dtype)
    attnkit.write_kv_cache(key, None, cache, None, torch.arange(3))
    assert same_bits(cache[0], key)


def test_codes_round_half_to_even_and_saturate():
    key = torch.tensor([[[0.25, 0.75, 1.25, -0.25, -0.75, 63.75, 1e30, -1e30, math.inf, math.nan]]])
    cache = junk((1, 1, 1, 10), torch.int8)
    attnkit.write_kv_cache(key, None, cache, None, torch.tensor([0]), key_scale=0.5)
    assert cache.flatten().tolist() == [0, 2, 2, 0, -2, 127, 127, -128, 127, 0]
    attnkit.write_kv_cache(key, None, cache, None, torch.tensor([0]), key_scale=0.5, key_zero=1)
    assert cache.flatten()[:5].tolist() == [2, 2, 4, 0, 0]


def test_a_row_of_zeros_reads_back_as_zeros_and_a_nan_as_nan():
    key = torch.tensor([[[0.0, 0.0]], [[-254.0, 100.0]], [[1.0, math.nan]]])
    cache, scale = junk((1, 3, 1, 2), torch.int8), junk((1, 3, 1, 1), torch.float32)
    attnkit.write_kv_cache(key, None, cache, None, torch.arange(3), key_scale=scale)
    assert (cache * scale)[0, :2].flatten().tolist() == [0, 0, -254, 100]
    assert scale[0, 2].isnan()


def test_the_last_of_equal_slots_wins_on_any_thread():
    key = torch.arange(4000.0)[:, None, None].expand(-1, 8, 128)
    cache = torch.zeros(1, 4, 8, 128)
    attnkit.write_kv_cache(key, None, cache, None, torch.arange(4000) % 4)
    assert torch.equal(cache[0], key[-4:])


def test_rope_with_any_rotation_layouts_and_scales(seeds):
    for seed in seeds(150):
        write = draw_rope(Draw(seed))
        query, rotation = (
            write.pop("query"),
            {name: write.pop(name) for name in ("cos", "sin", "interleaved")},
        )
        before = with_own_caches(write)
        exact = reference.rope_quant_kvcache(query, **with_own_caches(write), **rotation)
        results = attnkit.rope_quant_kvcache(query, **write, **rotation)
        for x, result, wanted in zip((query, write["key"]), results, exact, strict=True):
            torch.testing.assert_close(sum(rope_terms(x.double(), **rotation)), wanted)
            assert_rotated(result, x, **rotation, label=f"seed {seed}")
            assert largest_error(result, wanted) <= allowed_error(sum(rope_terms(x, **rotation)), wanted), (
                seed
            )
        assert_written(before | {"key": results[1]}, write, f"seed {seed}")


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("interleaved", "wanted"), [(False, [-3, -4, 1, 2, 5, 6, 7, 8]), (True, [-2, 1, -4, 3, 5, 6, 7, 8])]
)
def test_a_partial_rotation_stays_in_its_head(dtype, interleaved, wanted):
    query, key, value = torch.arange(1, 9).repeat(1, 12, 1).to(dtype).chunk(3, 1)
    caches = junk((2, 1, 1, 4, 8), dtype)
    results = attnkit.rope_quant_kvcache(
        query,
        key,
        value,
        torch.zeros(1, 4),
        torch.ones(1, 4),
        *caches,
        torch.tensor([0]),
        interleaved=interleaved,
    )
    for rotated in (*results, caches[0, 0]):
        assert rotated.tolist() == [[wanted] * 4]
    assert torch.equal(caches[1, 0], value)


def test_compress_with_any_windows_layouts_and_scales(seeds):
    for seed in seeds(80):
        call = draw_compress(Draw(seed))
        before, lengths = with_own_caches(call), reference.compress_kv_cache(**with_own_caches(call))
        assert torch.equal(attnkit.compress_kv_cache(**call), lengths), seed
        assert_written(before, call, f"seed {seed}")


@pytest.mark.cpu_only
def test_a_long_windows_mean_is_exact_on_any_threads():
    tokens, heads = 20000, 3
    rows = torch.randn(tokens, heads, 32) + 1000
    first_slots, lengths = torch.arange(heads)[None] * 8, torch.tensor([tokens])
    windows, starts = torch.full((1, heads), tokens - 3), torch.tensor([[0, 1, 3]])
    caches = torch.zeros(2, 2, heads, 8, 1, 32)
    for threads, cache in zip((1, 5), caches, strict=True):
        torch.set_num_threads(threads)
        attnkit.compress_kv_cache(rows, rows, *cache, first_slots, lengths, windows, merge_starts=starts)
    assert same_bits(*caches)
    for head, start in enumerate(starts[0]):
        wanted = rows[start : start + tokens - 3, head].double().mean(0)
        torch.testing.assert_close(caches[0, 1, head, start, 0].double(), wanted, rtol=2e-7, atol=0)


def test_a_merged_token_stands_for_its_window_with_the_razor_offset():
    value = torch.arange(10.0)[:, None, None].expand(10, 2, 4)
    keys, values = junk((2, 2, 16, 1, 4), torch.float32)
    first_slots, windows, starts = torch.tensor([[[0, 16]], [[6, 0]], [[2, -1]]])
    lengths = attnkit.compress_kv_cache(
        value * 0, value, keys, values, first_slots, torch.tensor([10]), windows, merge_starts=starts
    )
    assert lengths.tolist() == [[5, 10]]
    assert values[0, :5, 0, 0].tolist() == [0, 1, 4.5, 8, 9]
    bias = torch.zeros(2, 16)
    bias[0, 2] = math.log(6)
    tables = torch.tensor([[[0], [1]]])
    out = attnkit.paged_attention(
        torch.zeros(1, 2, 4), keys, values, tables, lengths, slot_bias=bias, scale=1.0
    )
    torch.testing.assert_close(out, torch.full((1, 2, 4), 4.5))
