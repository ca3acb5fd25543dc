import functools
import math

import pytest
import torch
from attention_cases import codes, draw_call, largest_error, unfused
from drawing import FLOATS, Draw, junk, same_bits
from error_bounds import assert_typically_near_unfused, assert_within, expectations_of, paged_bounds

import attnkit
from attnkit import reference
from attnkit._arrays import indexable


def expectations(call):
    exact = reference.paged_attention(**call, return_lse=True)
    return expectations_of(exact, paged_bounds(call), unfused(call, call["query"].dtype))


@functools.lru_cache(400)  # one test's seeds, which its next instruction set uses again
def drawn_expectations(seed, options):
    return expectations(draw_call(seed, options))


def assert_accurate(call, expected=None, label=""):
    results = attnkit.paged_attention(**call, return_lse=True)
    assert [result.dtype for result in results] == [call["query"].dtype, torch.float32]
    for result, (exact, bound, allowed) in zip(results, expected or expectations(call), strict=True):
        assert_within(result, exact, bound, label)
        assert largest_error(result, exact) <= allowed, label


def test_the_reference_agrees_with_pytorch_in_fp64(seeds):
    for seed in seeds(150):
        call = draw_call(seed, integer_query=seed % 5 == 0)
        exact = reference.paged_attention(**call, return_lse=True)
        torch.testing.assert_close(
            exact, unfused(call, torch.float64), rtol=1e-9, atol=1e-9, msg=f"seed {seed}"
        )


def test_any_sizes_dtypes_and_layouts(isa, seeds):
    for seed in seeds(120):
        assert_accurate(draw_call(seed, options=False), drawn_expectations(seed, False), f"seed {seed}")


def test_any_combination_of_options(isa, seeds):
    for seed in seeds(400):
        assert_accurate(draw_call(seed), drawn_expectations(seed, True), f"seed {seed}")


@pytest.mark.parametrize("seed", [1764, 3374])
def test_few_rows_on_which_pytorch_is_lucky(isa, seed):
    assert_accurate(draw_call(seed))


@functools.cache
def short_calls_in_fp32():
    """Each with PyTorch's output and the exact one."""
    calls = (draw_call(seed, longest=100) for seed in range(90))
    calls = [call for call in calls if call["query"].dtype == torch.float32]
    return [(call, unfused(call, torch.float32)[0], reference.paged_attention(**call)) for call in calls]


def test_the_typical_error_in_fp32_is_near_unfused_pytorchs(isa):
    assert_typically_near_unfused(attnkit.paged_attention, short_calls_in_fp32())


def test_an_int8_query_with_any_options(isa, seeds):
    for seed in seeds(120):
        call = draw_call(seed, integer_query=True)
        out, lse = attnkit.paged_attention(**call, return_lse=True)
        exact_out, exact_lse = reference.paged_attention(**call, return_lse=True)
        out_bound, lse_bound = paged_bounds(call)
        assert_within(out, exact_out, out_bound, f"seed {seed}")
        assert_within(lse, exact_lse, lse_bound, f"seed {seed}")
        torch.testing.assert_close(lse.double(), exact_lse, rtol=2e-5, atol=2e-5, msg=f"seed {seed}")
        # Each probability is off by at most 1/254 of its tile's largest, and values reach 3.5.
        assert largest_error(out, exact_out) < 0.15, f"seed {seed}"
        assert (out - exact_out).norm() <= 0.03 * exact_out.norm(), f"seed {seed}"


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("group", [2, 16])
def test_int8_probabilities_are_rounded_as_defined(isa, offline, group):
    heads, keys = 2 * group, 30  # one tile
    query, key_cache, value_cache = codes((1, heads, 64)), codes((1, keys, 2, 64)), codes((1, keys, 2, 48))
    query_scale, value_scale = (torch.rand(heads) + 1) / 5000, torch.rand(heads, 1) + 1
    levels = torch.rand(heads) * 100 + 20 if offline else torch.full((heads,), 127.0)
    out = attnkit.paged_attention(
        *(query, key_cache, value_cache, torch.tensor([[0]]), torch.tensor([keys])),
        query_scale=query_scale,
        key_scale=1.0,
        value_scale=value_scale,
        probability_scale=levels if offline else None,
    )
    k, v = (cache[0].double().repeat_interleave(group, 1) for cache in (key_cache, value_cache))
    scores = torch.einsum("hd,jhd->hj", query[0].double(), k) * query_scale[:, None] / 8
    e = (scores - scores.amax(1, keepdim=True)).exp()
    p = (e * levels[:, None]).half().round().double() / levels[:, None]
    wanted = torch.einsum("hj,jhd->hd", p, v) * value_scale / e.sum(1, keepdim=True)
    torch.testing.assert_close(out[0].double(), wanted, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_size", "value_size"),
    [
        (28, 4, 40, 40),
        (10, 2, 72, 72),
        (6, 1, 80, 80),
        (64, 1, 128, 128),
        (128, 1, 576, 512),
        (2, 2, 1024, 1023),
    ],
)
def test_sizes_that_closed_lists_leave_out(isa, dtype, heads, kv_heads, key_size, value_size):
    call = {
        "query": (torch.randn(4, heads, key_size) * 3).to(dtype),
        "key_cache": torch.randn(24, 64, kv_heads, key_size).to(dtype),
        "value_cache": torch.randn(24, 64, kv_heads, value_size).to(dtype),
        "block_tables": torch.stack([torch.randperm(24)] * 2),
        "context_lens": torch.tensor([1500, 67]),
        "query_lens": torch.tensor([1, 3]),
        "causal": True,
    }
    assert_accurate(call)


@pytest.mark.parametrize("dtype", FLOATS)
def test_an_outlier_query_channel_over_an_int8_cache(isa, dtype):
    query, keys = torch.randn(1, 8, 128) * 2, codes((1, 300, 2, 128))
    query[..., 0], keys[..., 0] = 1000, 0
    call = {"query": query.to(dtype), "key_cache": keys, "value_cache": codes(keys.shape), "causal": True}
    call |= {"block_tables": torch.tensor([[0]]), "context_lens": torch.tensor([300])}
    assert_accurate(
        call | {name: (torch.rand(1, 300, 2, 1) + 1) / 70 for name in ("key_scale", "value_scale")}
    )


def test_an_int8_query_gives_the_dtype_asked_for(isa):
    call = draw_call(1, integer_query=True)
    assert same_bits(
        attnkit.paged_attention(**call, out_dtype=torch.float16), attnkit.paged_attention(**call).half()
    )


def test_out_may_be_any_view_and_nothing_beside_it_is_written(isa, seeds):
    for seed in seeds(40):
        call = draw_call(seed)
        wanted = attnkit.paged_attention(**call)
        draw = Draw.after(seed)
        draw.sometimes = lambda: True
        out = draw.view(junk(wanted.shape, wanted.dtype))
        assert attnkit.paged_attention(**call, out=out) is out
        assert same_bits(out, wanted), f"seed {seed}"
        assert (~out._base.isnan()).sum() == out.numel(), f"seed {seed}"


def test_a_sequence_has_the_same_bits_alone_in_other_pages_on_other_threads(isa, seeds):
    for seed in seeds(100):
        call = draw_call(seed, integer_query=seed % 5 == 0)
        together = attnkit.paged_attention(**call, return_lse=True)
        tokens, heads, _ = call["query"].shape
        b = seed % len(call["block_tables"])
        query_lens = call["query_lens"].tolist() if "query_lens" in call else [1] * tokens
        rows = torch.arange(tokens).split(query_lens)[b]
        alone = dict(call)
        for name, x in call.items():
            if name in ("block_tables", "context_lens", "query_lens", "sequence_scale"):
                alone[name] = x[b : b + 1]
            elif name == "alibi_slopes":
                alone[name] = x.expand(len(query_lens), heads)[b]
            elif name in ("query", "query_positions"):
                alone[name] = x[rows]
            elif name == "mask":
                alone[name] = x.expand(tokens, heads, x.shape[-1])[rows]
            elif name == "query_scale":
                alone[name] = x.expand(tokens, heads)[rows]
            elif name == "slot_bias" or getattr(x, "ndim", 0) >= 4:
                alone[name] = indexable(x).flip(0).contiguous().view(x.dtype)
        alone["block_tables"] = len(call["key_cache"]) - 1 - alone["block_tables"]
        torch.set_num_threads(1 + seed % 3)
        for part, whole in zip(attnkit.paged_attention(**alone, return_lse=True), together, strict=True):
            assert same_bits(part, whole[rows]), f"seed {seed}"


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int8])
@pytest.mark.parametrize("queries", [2, 50])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("hidden_by", ["causality", "window", "bool mask", "float mask"])
def test_a_hidden_key_changes_no_bit_whatever_it_holds(isa, dtype, queries, poison, hidden_by):
    length = 1200
    query = torch.randn(queries, 2, 40).to(torch.float16 if dtype == torch.int8 else dtype)
    caches = list(
        codes((2, 1, length, 1, 40)) if dtype == torch.int8 else torch.randn(2, 1, length, 1, 40).to(dtype)
    )
    options = {"query_lens": torch.tensor([queries])}
    poisoned = caches
    if dtype == torch.int8:
        poisoned = list(torch.rand(2, 1, length, 1, 1) / 50)
        options |= {"key_scale": poisoned[0], "value_scale": poisoned[1]}
    key, seen_by = length - 1, queries - 1
    if hidden_by == "window":
        options["window"] = 1100
        key, seen_by = length - queries - 1099, 0
    elif "mask" in hidden_by:
        key, mask = 70, torch.ones(queries, 1, length, dtype=torch.bool)
        mask[:-1, :, key] = False
        options["mask"] = mask if hidden_by == "bool mask" else mask.float().log()

    def attend():
        return attnkit.paged_attention(query, *caches, torch.tensor([[0]]), torch.tensor([length]), **options)

    clean = attend()
    others = torch.arange(queries) != seen_by
    for tensor in reversed(poisoned):
        tensor[0, key] = poison
        out = attend()
        assert same_bits(out[others], clean[others])
        assert not out[seen_by].isfinite().all() or poison == math.inf
