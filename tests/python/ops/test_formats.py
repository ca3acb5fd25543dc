"""Every KV format that the kernels list is read and written by every operator that takes a cache."""

import inspect

import pytest
import torch
from drawing import Draw
from entry_points import OWN
from error_bounds import assert_within, paged_bounds

import attnkit
from attnkit import reference
from attnkit._kv_formats import KV_FORMATS, format_stored_as

TAKE_A_CACHE = [name for name in OWN if "key_cache" in inspect.signature(OWN[name].function).parameters]


@pytest.mark.parametrize("name", TAKE_A_CACHE)
def test_the_property_tests_draw_every_format(name):
    drawn = {format_stored_as(OWN[name].draw(Draw(seed))["key_cache"].dtype).name for seed in range(40)}
    assert drawn == KV_FORMATS.keys()


@pytest.mark.parametrize("queries", [1, 20], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", KV_FORMATS)
def test_a_format_holds_what_was_written_and_is_attended_over(isa, name, queries):
    kv_format, tokens, size = KV_FORMATS[name], 80, 64
    dtype = torch.bfloat16 if kv_format.quantized else getattr(torch, kv_format.storage)
    arrays = {}
    for part in "key", "value":
        arrays |= kv_format.empty_arrays(torch, part, (5, 16, 1), size)
    key, value = torch.randn(2, tokens, 1, size).to(dtype)
    attnkit.write_kv_cache(key, value, slots=torch.arange(tokens), **arrays)

    pages = torch.arange(5)
    for part, rows in ("key", key), ("value", value):
        stored = kv_format.read(arrays, part, pages).flatten(0, 1)
        # A code is off by at most half a step, and a row's largest magnitude takes 2^(bits - 1) - 1 steps.
        step = rows.float().abs().amax(-1, keepdim=True) / (2 ** (kv_format.bits - 1) - 1)
        assert ((stored - rows).abs() <= (0.5001 * step if kv_format.quantized else 0)).all()

    call = arrays | {"query": torch.randn(queries, 2, size).to(dtype), "block_tables": pages[None]}
    call |= {"context_lens": torch.tensor([tokens]), "query_lens": torch.tensor([queries])}
    assert_within(attnkit.paged_attention(**call), reference.paged_attention(**call), paged_bounds(call)[0])
