"""The KV formats' definitions, and that every operator which takes a cache is tested on each of them."""

import inspect
import math

import fresh_process
import pytest
import torch
from attention_cases import allowed_error, codes, largest_error, page_scales, unfused, unit_scale
from drawing import FLOATS, FP8, Draw, as_numpy, junk, same_bits, unpacked
from entry_points import OWN
from error_bounds import assert_within, paged_bounds

import attnkit
from attnkit import _core, reference

TAKE_A_CACHE = [name for name in OWN if "key_cache" in inspect.signature(OWN[name].function).parameters]


@pytest.mark.parametrize("name", TAKE_A_CACHE)
def test_the_property_tests_draw_every_format(name):
    missing = {getattr(torch, kv_format["storage"]) for kv_format in _core.kv_formats()}
    for seed in range(120):
        missing.discard(OWN[name].draw(Draw(seed))["key_cache"].dtype)
        if not missing:
            break
    assert not missing


def stored(row, dtype, **options):
    cache = junk((1, 1, 1, len(row) // (2 if dtype == torch.uint8 else 1)), dtype)
    attnkit.write_kv_cache(row[None, None], None, cache, None, torch.tensor([0]), **options)
    return cache.flatten()


@pytest.mark.parametrize("dtype", FP8)
def test_an_fp8_write_rounds_as_pytorch_does_and_saturates(isa, dtype):
    numbers = torch.arange(128).char().view(dtype).float()
    numbers = numbers[numbers.isfinite()]
    ties = (numbers[1:] + numbers[:-1]) / 2
    beyond = torch.tensor([1.04, 1.08, 2, 1e30, math.inf]) * numbers[-1]
    row = torch.cat([numbers, ties, ties.nextafter(numbers[1:]), ties.nextafter(numbers[:-1]), beyond])
    for x in row, -row:
        assert same_bits(stored(x, dtype), x.clamp(-numbers[-1], numbers[-1]).to(dtype))
    assert stored(torch.tensor([math.nan, -math.nan]), dtype).float().isnan().all()


@pytest.mark.parametrize("query_dtype", FLOATS)
@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_code_is_read_as_pytorch_reads_it(isa, dtype, query_dtype):
    """Each sequence has one key, so its output is its value."""
    values = torch.arange(256).byte().view(dtype)[:, None, None, None].expand(-1, 1, 1, 72).contiguous()
    paging = torch.arange(256)[:, None], torch.ones(256).int()
    out = attnkit.paged_attention(
        torch.ones(256, 1, 8).to(query_dtype), codes((256, 1, 1, 8), dtype), values, *paging
    )
    wanted = values[:, 0].to(query_dtype)
    finite = wanted.isfinite()
    assert torch.equal(out[finite], wanted[finite])
    assert not out[~finite].isfinite().any()


def test_a_4_bit_write_packs_neighbours_rounds_half_to_even_and_saturates(isa):
    row = torch.tensor([0.5, 1.5, -8, 7, -2.5, 1e30, -math.inf, math.nan])
    assert stored(row, torch.uint8, key_scale=1.0).tolist() == [0xA8, 0xF0, 0xF6, 0x80]


def test_a_rows_own_zero_point_takes_its_ends_to_the_ends_of_the_codes(isa):
    scale, zero = junk((2, 1, 1, 1, 1), torch.float32)
    row = torch.tensor([100, 130, 104, 110.0])
    assert unpacked(stored(row, torch.uint8, key_scale=scale, key_zero=zero)).tolist() == [-8, 7, -6, -3]
    assert (scale.item(), zero.item()) == (2, -58)
    for value in 0, 3:
        code = unpacked(stored(torch.full((2,), float(value)), torch.uint8, key_scale=scale, key_zero=zero))
        assert ((code - zero) * scale).flatten().tolist() == [value] * 2
    stored(torch.tensor([1, math.inf]), torch.uint8, key_scale=scale, key_zero=zero)
    assert scale.isnan()


@pytest.mark.parametrize("page_size", [16, 32, 64, 192])
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (3, 80), (4, 128), (7, 2), (16, 1024)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_decode_over_keys_with_scales_for_each_page(isa, dtype, heads, size, page_size):
    """One channel has a large offset, and one a large range that the query makes up for."""
    pages, length = 384 // page_size, 300
    shape = (pages, page_size, 2, size // (2 if dtype == torch.uint8 else 1))
    query, key_scale = torch.randn(1, 2 * heads, size), page_scales((*shape[:3], size), dtype)
    key_scale[..., 1, 0] -= 100 / key_scale[..., 0, 0]
    key_scale[..., 0, 1] *= 64
    query[..., 1] /= 64
    call = {"query": query.bfloat16(), "key_cache": codes(shape, dtype), "value_cache": codes(shape, dtype)}
    call |= {"key_scale": key_scale, "value_scale": (torch.rand(*shape[:3], 1) + 0.5) * unit_scale(dtype)}
    call |= {
        "block_tables": torch.randperm(pages)[None],
        "context_lens": torch.tensor([length]),
        "window": 277,
    }
    out, exact = attnkit.paged_attention(**call), reference.paged_attention(**call)
    assert_within(out, exact, paged_bounds(call)[0])
    assert largest_error(out, exact) <= allowed_error(unfused(call, torch.bfloat16)[0], exact)


@pytest.mark.parametrize("byte", [0x00, 0xFF])
def test_the_largest_products_with_4_bit_codes_do_not_overflow(isa, byte):
    cache = torch.full((1, 64, 1, 512), byte, dtype=torch.uint8)
    query = torch.tensor([1, -1.0]).bfloat16()[None, :, None].expand(1, 2, 1024)
    call = query, cache, cache, torch.tensor([[0]]), torch.tensor([64])
    options = {"key_scale": 2**-10, "value_scale": 1.0, "scale": 1.0, "return_lse": True}
    for channels in 256, 512:
        narrowed = (query[..., : 2 * channels], cache[..., :channels], *call[2:])
        results, exact = (
            f(*narrowed, **options) for f in (attnkit.paged_attention, reference.paged_attention)
        )
        torch.testing.assert_close(results, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", FP8)
def test_numpy_holds_fp8_through_ml_dtypes(dtype):
    key, cache = torch.randn(5, 1, 8), junk((1, 5, 1, 8), dtype)
    attnkit.write_kv_cache(key.numpy(), None, as_numpy(cache), None, torch.arange(5).numpy())
    assert same_bits(cache[0], key.to(dtype))
    call = key[:1], cache, cache, torch.tensor([[0]]), torch.tensor([5])
    assert (attnkit.paged_attention(*map(as_numpy, call)) == attnkit.paged_attention(*call).numpy()).all()


def write_fp8_as_under_pytorch_2_6():
    export = torch.utils.dlpack.to_dlpack

    def refusing_fp8(x):
        if x.dtype in FP8:
            raise RuntimeError("float8 types are not supported by dlpack")
        return export(x)

    torch.utils.dlpack.to_dlpack = refusing_fp8
    row = torch.randn(8)
    assert all(same_bits(stored(row, dtype), row.to(dtype)) for dtype in FP8)


def test_fp8_works_where_pytorch_cannot_export_it():
    fresh_process.run(write_fp8_as_under_pytorch_2_6)
