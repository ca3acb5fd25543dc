"""How a write chooses a scale and a zero point for each page and channel."""

import math

import pytest
import torch
from attention_cases import codes
from drawing import same_bits
from write_checks import page_values

import attnkit
from attnkit import reference

pytestmark = [pytest.mark.usefixtures("isa"), pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])]

SLOTS, SIZE = 32, 70


def written(keys, dtype, chunk, residuals=False, write=attnkit.write_kv_cache):
    """The arrays of one page that held nothing, once the keys have come to it `chunk` at a time."""
    torch.manual_seed(1)
    arrays = {"key_cache": codes((1, SLOTS, 2, SIZE // (2 if dtype == torch.uint8 else 1)), dtype)}
    arrays["key_scale"] = torch.zeros(1, 1, 2, 2, SIZE)
    if residuals:
        arrays |= {
            "key_residuals": torch.zeros(2, SLOTS, 2, SIZE).char(),
            "residual_pages": torch.tensor([1]),
        }
    for slots in torch.arange(len(keys)).split(chunk):
        write(keys[slots], None, value_cache=None, slots=slots, **arrays)
    return arrays


def read(arrays):
    return page_values(arrays, "key")[0][0]


@pytest.mark.parametrize(("chunk", "residuals"), [(SLOTS, False), (5, False), (5, True)])
def test_the_grids_and_codes_are_the_references(dtype, chunk, residuals):
    keys = torch.randn(SLOTS, 2, SIZE)
    (values, step), (exact, exact_step) = (
        page_values(written(keys, dtype, chunk, residuals, write), "key")
        for write in (attnkit.write_kv_cache, reference.write_kv_cache)
    )
    # A number within fp32's rounding of a tie may go either way, and with it a residual or a choice of grid.
    assert ((step - exact_step).abs() < 1e-4 * step).double().mean() > 0.98
    assert ((values - exact).abs() < 0.02 * step).double().mean() > 0.98


def test_a_whole_page_holds_its_first_row_exactly(dtype):
    keys = torch.randn(SLOTS, 2, SIZE)
    torch.testing.assert_close(read(written(keys, dtype, SLOTS))[0].float(), keys[0], rtol=0, atol=2e-6)


@pytest.mark.parametrize("chunk", [1, SLOTS])
def test_a_channels_range_and_offset_cost_the_others_nothing(dtype, chunk):
    keys = torch.randn(SLOTS, 2, SIZE)
    changed = keys.clone()
    changed[..., 0] *= 64
    changed[..., 1] += 100
    plain, result = (read(written(x, dtype, chunk, residuals=True)) for x in (keys, changed))
    assert torch.equal(result[..., 0], 64 * plain[..., 0])
    assert torch.equal(result[..., 2:], plain[..., 2:])
    assert (result - changed)[..., 1].norm() < 1.2 * (plain - keys)[..., 1].norm()


def test_residuals_make_single_tokens_as_exact_as_a_whole_page(dtype):
    keys = torch.randn(SLOTS, 2, SIZE)
    whole, kept, lost = (
        (read(written(keys, dtype, *how)) - keys).norm() for how in ((SLOTS,), (1, True), (1, False))
    )
    assert kept < 1.02 * whole
    assert lost > 1.2 * whole


def test_a_row_within_the_grids_changes_only_its_own_slot(dtype):
    keys = torch.randn(20, 2, SIZE)
    before, after = (written(x, dtype, 20, True) for x in (keys, torch.cat([keys, keys.mean(0, True)])))
    others = torch.arange(SLOTS) != 20
    assert same_bits(before["key_scale"], after["key_scale"])
    assert all(same_bits(before[x][:, others], after[x][:, others]) for x in ("key_cache", "key_residuals"))


@pytest.mark.parametrize("chunk", [3, SLOTS])
@pytest.mark.parametrize("spoiler", [math.nan, math.inf])
def test_a_value_that_is_not_finite_spoils_its_channel_and_no_other(dtype, chunk, spoiler):
    keys = torch.randn(SLOTS, 2, SIZE)
    clean = read(written(keys, dtype, chunk, True))
    keys[4, 1, 9], clean[:, 1, 9] = spoiler, math.nan
    torch.testing.assert_close(read(written(keys, dtype, chunk, True)), clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("chunk", [1, SLOTS])
@pytest.mark.parametrize("value", [0, 1e-20, -3, 1e30])
def test_a_constant_channel_reads_back(dtype, chunk, value):
    keys = torch.full((SLOTS, 2, SIZE), float(value))
    torch.testing.assert_close(read(written(keys, dtype, chunk)).float(), keys, rtol=2**-16, atol=2**-100)
