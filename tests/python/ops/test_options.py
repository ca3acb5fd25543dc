"""No fast path drops an option: each one, alone on an otherwise plain call, has its effect on every path."""

import functools
import inspect
import itertools
import math

import pytest
import torch
from attention_cases import codes, result_shape
from dense_cases import DENSE_OPERANDS, starts_of
from drawing import junk
from error_bounds import assert_within, dense_bounds, floyd_bounds, merge_bounds, paged_bounds, sparse_bounds
from training_cases import FLOYD_OPERANDS, assert_within_bounds
from write_checks import assert_rotated, assert_written, with_own_caches

import attnkit
from attnkit import reference

pytestmark = pytest.mark.usefixtures("isa")

DTYPES = (torch.float32, torch.bfloat16)
TILE, SIZE = 64, 32
LENGTH = 4 * TILE
# Queries a sequence, heads and KV heads. More than 16 rows a KV head take the prefill path, which many heads
# reach without even query_lens. All the tiles are then wholly visible, or all but a chunk's last.
PATHS = {"decode": (1, 4, 2), "prefill": (1, 32, 1), "prefill chunk": (TILE, 2, 1)}


def on_path(*parameters):
    """A test's parameters, which end in a path. On CUDA a chunk takes the same blocks as many heads do."""
    return pytest.param(*parameters, marks=[pytest.mark.large] * (parameters[-1] == "prefill chunk"))


# Plain calls


def plain_paged(path, dtype, length=LENGTH):
    queries, heads, kv_heads = PATHS.get(path, path)
    keys, values = torch.randn(2, 8, TILE, kv_heads, SIZE).to(dtype)
    call = {
        "query": torch.randn(2 * queries, heads, SIZE).to(dtype),
        "key_cache": keys,
        "value_cache": values,
    }
    call |= {"block_tables": torch.randperm(8).view(2, 4), "context_lens": torch.full((2,), length)}
    return call | ({"query_lens": torch.full((2,), queries)} if queries > 1 else {})


def plain_sparse(path, dtype):
    queries, heads, kv_heads = PATHS[path]
    call = plain_paged((min(queries, 5), heads, kv_heads), dtype)
    return call | {"indices": torch.rand(len(call["query"]), kv_heads, LENGTH).argsort()[..., : 2 * TILE]}


def plain_indexer(path, dtype):
    call = plain_paged((min(PATHS[path][0], 9), *PATHS[path][1:]), dtype)
    del call["value_cache"]
    return call | {"weights": torch.randn(call["query"].shape[:2])}


def plain_dense(path, dtype, length=LENGTH):
    queries, heads, kv_heads = PATHS.get(path, path)
    key, value = torch.randn(2, 1, length, kv_heads, SIZE).to(dtype)
    return {"query": torch.randn(1, max(queries, 2), heads, SIZE).to(dtype), "key": key, "value": value}


def plain_floyd(_, dtype):
    shapes = (16, 16), (16, TILE), (16, TILE), (TILE, 16), (TILE, 16)
    return {n: torch.randn(1, 1, *s, SIZE).to(dtype) for n, s in zip(FLOYD_OPERANDS, shapes, strict=True)}


def plain_merge(_, dtype):
    outs, lses = torch.randn(2, TILE, SIZE).to(dtype), torch.randn(2, TILE)
    return {"out_a": outs[0], "lse_a": lses[0], "out_b": outs[1], "lse_b": lses[1]}


def rows_and_caches(dtype):
    (key, value), (keys, values) = torch.randn(2, 16, 2, SIZE).to(dtype), junk((2, 2, 16, 2, SIZE), dtype)
    return {"key": key, "value": value, "key_cache": keys, "value_cache": values}


def plain_write(_, dtype):
    return rows_and_caches(dtype) | {"slots": torch.arange(16)}


def plain_rope(_, dtype):
    cos, sin = torch.randn(2, 16, SIZE)
    return plain_write(_, dtype) | {"query": torch.randn(16, 4, SIZE).to(dtype), "cos": cos, "sin": sin}


def plain_compress(_, dtype):
    indices = {"first_slots": [[0, 16]], "sequence_lens": [16], "windows": [[8, 9]]}
    return rows_and_caches(dtype) | {name: torch.tensor(x) for name, x in indices.items()}


# The cases. Each is an option's name, its value, and what else the call needs before it can take the option.


def int8_caches(call, names=("key", "value")):
    caches = {f"{name}_cache": codes(call[f"{name}_cache"].shape) for name in names}
    return caches | {f"{name}_scale": 1 / 64 for name in names}


def quantization_cases(call, reads=True):
    names = [name for name in ("key", "value") if f"{name}_cache" in call]
    *pool, size = call["key_cache"].shape
    for name, shape in itertools.product(names, [(pool[2], 1), (pool[2], size), (*pool, 1)]):
        scale = (torch.rand(shape) + 0.5) / 32
        yield f"{name}_scale", scale, int8_caches(call, names)
        yield f"{name}_scale", scale, int8_caches(call, [name])
        if reads or len(shape) == 2:  # a write chooses any zero point for each token
            # A zero point that all the keys share moves all of a row's scores alike, and so only its lse.
            lse = {"return_lse": True} if reads and name == "key" and len(shape) == 2 else {}
            yield f"{name}_zero", torch.rand(shape) * 40 + 20, int8_caches(call, names) | lse


def one_sequence_has_all_tokens(call):
    return {"query_lens": torch.tensor([len(call["query"]), 0])}


def cached_attention_cases(call):
    yield "query_lens", one_sequence_has_all_tokens(call)["query_lens"], {}
    yield "scale", 0.3, {}
    yield "return_lse", True, {}
    yield "out", junk(result_shape(call), call["query"].dtype), {}
    yield from quantization_cases(call)


def score_cases(*mask_shape):
    yield "scale", 0.3, {}
    yield "softcap", 1.5, {}
    for shape in mask_shape, mask_shape[-1:]:
        yield "mask", torch.rand(shape) < 0.7, {}
        yield "mask", torch.randn(shape), {}


def paged_cases(call):
    tokens, heads, _ = call["query"].shape
    yield from cached_attention_cases(call)
    yield from score_cases(tokens, heads, LENGTH)
    yield "query_positions", torch.full((tokens,), 2 * TILE - 1), {}
    yield "causal", False, one_sequence_has_all_tokens(call)
    yield "window", 2 * TILE, {}
    yield "lookahead", 0, one_sequence_has_all_tokens(call) | {"causal": False}
    yield "lookahead", TILE, {"query_positions": torch.full((tokens,), TILE - 1), "causal": False}
    yield "alibi_slopes", torch.rand(heads) / 20, {}
    yield "alibi_slopes", torch.tensor([[0.0], [0.05]]).expand(2, heads), {"alibi_slopes": torch.zeros(heads)}
    yield "sinks", torch.randn(heads) + 5, {}
    yield "sequence_scale", torch.tensor([0.5, 2.0]), {}
    yield "slot_bias", torch.randn(8, TILE) * 5, {}
    all_int8 = int8_caches(call) | {"query": codes(call["query"].shape), "query_scale": torch.tensor(1 / 64)}
    yield "query_scale", (torch.rand(tokens, heads) + 1) / 32, all_int8
    yield "out_dtype", torch.float16, all_int8
    yield "probability_scale", torch.full((heads,), 2.4), all_int8 | {"query": 0 * all_int8["query"]}


def indexer_cases(call):
    yield "query_lens", one_sequence_has_all_tokens(call)["query_lens"], {}
    yield "top_k", TILE, {}
    yield "causal", False, one_sequence_has_all_tokens(call)
    yield "return_scores", True, {}
    # A scale for a whole head changes only the scores, and not their order.
    for name, value, needs in quantization_cases(call):
        yield name, value, needs | {"return_scores": True}


def dense_cases(call):
    _, queries, heads, _ = call["query"].shape
    yield from score_cases(heads, queries, LENGTH)
    yield "causal", True, {}
    yield "window", 2 * TILE, {}
    yield "sinks", torch.randn(heads) + 5, {}
    yield "return_lse", True, {}
    yield "lookahead", 0, {}
    yield "lookahead", TILE, {"top_left": True}
    slopes = torch.rand(heads) / 20
    for needs in {"causal": True}, {"window": TILE}, {"alibi_slopes": slopes}:
        yield "top_left", True, needs
    yield "alibi_slopes", slopes, {}
    two_sequences = {name: x.repeat(2, 1, 1, 1) for name, x in call.items()}
    yield "alibi_slopes", torch.stack([slopes, -slopes]), two_sequences | {"alibi_slopes": slopes}
    packed = {name: x[0] for name, x in call.items()}
    packed |= {"cu_seqlens_q": starts_of([queries, 0]), "cu_seqlens_k": starts_of([TILE, LENGTH - TILE])}
    yield "cu_seqlens_q", starts_of([1, queries - 1]), packed
    yield "cu_seqlens_k", starts_of([LENGTH - TILE, TILE]), packed
    yield "dropout", 0.25, {"seed": torch.tensor(1)}
    yield "seed", torch.tensor(1 + 2**32), {"dropout": 0.25, "seed": torch.tensor(1)}


def write_cases(call):
    yield from quantization_cases(call, reads=False)
    yield "interleaved", True, {}
    yield "merge_starts", torch.tensor([[2, 0]]), {}


# The checks. Each calls `function`, and asserts that it does what the call asks.


def check_cached_attention(exact_function, bounds_of, function, call):
    out = {"out": call["out"].clone()} if "out" in call else {}
    results = function(**call | out)
    assert isinstance(results, tuple) == ("return_lse" in call)
    results = results if "return_lse" in call else [results]
    assert results[0] is out.get("out", results[0])
    dtype = call["query"].dtype if call["query"].is_floating_point() else torch.float32
    assert results[0].dtype == call.get("out_dtype", dtype)
    exact = list(exact_function(**call | {"out": None, "return_lse": True}))
    if "probability_scale" in call:  # its case has flat scores, so every probability is 1 before rounding
        exact[0] *= (call["probability_scale"].round() / call["probability_scale"])[:, None]
    for result, wanted, bound in zip(results, exact, bounds_of(call), strict=False):
        assert_within(result, wanted, bound)


def check_indexer(function, call):
    results, exact = (f(**call) for f in (function, reference.lightning_indexer))
    assert isinstance(results, tuple) == ("return_scores" in call)
    torch.testing.assert_close(results, exact, rtol=0, atol=0, check_dtype=False)


def check_gradients(exact_function, bounds_of, operands, function, call):
    assert_within_bounds(function, exact_function, bounds_of, call, operands, "")


def check_merge(function, call):
    out = call["out"].clone()
    results = function(**call | {"out": out})
    exact = reference.merge_attention(**call | {"out": None})
    bounds = merge_bounds(call, *map(torch.zeros_like, exact))
    assert results[0] is out
    assert_within(out, exact[0], bounds["out"])
    assert_within(results[1], exact[1], bounds["lse"])


def check_write(function, call):
    after = with_own_caches(call)
    function(**after)
    assert_written(call, after)


def check_rope(function, call):
    after = with_own_caches(call)
    query, key = function(**after)
    for result, name in (query, "query"), (key, "key"):
        assert_rotated(result, call[name], call["cos"], call["sin"], call.get("interleaved", False))
    assert_written(call | {"key": key}, after)


check_paged = functools.partial(check_cached_attention, reference.paged_attention, paged_bounds)
check_sparse = functools.partial(check_cached_attention, reference.sparse_attention, sparse_bounds)
check_dense = functools.partial(check_gradients, reference.attention, dense_bounds, DENSE_OPERANDS)
check_floyd = functools.partial(
    check_gradients, reference.floyd_attention, floyd_bounds, (*FLOYD_OPERANDS, "mask")
)

ONE_PATH = ["plain"]
OPERATORS = {
    "paged_attention": (PATHS, plain_paged, paged_cases, check_paged),
    "sparse_attention": (PATHS, plain_sparse, cached_attention_cases, check_sparse),
    "lightning_indexer": (PATHS, plain_indexer, indexer_cases, check_indexer),
    "attention": (PATHS, plain_dense, dense_cases, check_dense),
    "floyd_attention": (ONE_PATH, plain_floyd, lambda _: score_cases(16, 16, TILE), check_floyd),
    "merge_attention": (ONE_PATH, plain_merge, lambda c: [("out", math.nan * c["out_a"], {})], check_merge),
    "write_kv_cache": (ONE_PATH, plain_write, write_cases, check_write),
    "rope_quant_kvcache": (ONE_PATH, plain_rope, write_cases, check_rope),
    "compress_kv_cache": (ONE_PATH, plain_compress, write_cases, check_write),
}
# These change a result by its rounding at most, and have tests of their own.
NEUTRAL = ("plan", "max_context_len", "share_prefixes", "key_residuals", "residual_pages")
OPTIONS = [
    on_path(operator, name, path)
    for operator in reference.__all__
    for name, parameter in inspect.signature(getattr(attnkit, operator)).parameters.items()
    if parameter.default is not parameter.empty and name not in NEUTRAL
    for path in OPERATORS[operator][0]
]


def dropping(function, option, without, **call):
    del call[option]
    return function(**call | ({option: without[option]} if option in without else {}))


@pytest.mark.parametrize(("operator", "option", "path"), OPTIONS)
def test_an_option_alone_has_its_effect(isa, operator, option, path):
    _, plain_call, cases_of, check = OPERATORS[operator]
    function = getattr(attnkit, operator)
    for dtype in DTYPES:
        plain = plain_call(path, dtype)
        cases = [(value, plain | needs) for name, value, needs in cases_of(plain) if name == option]
        assert cases, f"{operator}'s {option} needs a case in this file"
        for value, without in cases:
            print(dtype, getattr(value, "shape", value))  # shown if the case fails
            call = without | {option: value}
            check(function, call)
            # The call without the option has to fail, or the case proves nothing. The bounds are the same on
            # every instruction set, so one shows that for all.
            if isa == "portable":
                with pytest.raises(AssertionError):
                    check(functools.partial(dropping, function, option, without), call)


@pytest.mark.parametrize("operator", ["paged_attention", "lightning_indexer"])
@pytest.mark.parametrize("promised", [LENGTH - 5, LENGTH, 2**40])
def test_a_promised_length_that_holds_changes_no_bit(operator, promised):
    call = OPERATORS[operator][1]("decode", torch.bfloat16) | {"context_lens": torch.tensor([9, LENGTH - 5])}
    function = getattr(attnkit, operator)
    assert torch.equal(function(**call, max_context_len=promised), function(**call))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", [on_path(path) for path in PATHS])
@pytest.mark.parametrize(
    "outweighed_by", ["ALiBi", "negative ALiBi", "slot_bias", "key_scale", "sequence_scale"]
)
def test_a_tile_under_a_large_finite_mask_is_not_skipped_if_an_option_outweighs_it(
    path, dtype, outweighed_by
):
    call = plain_paged(path, dtype) | {"mask": torch.where(torch.arange(LENGTH) < TILE, 0.0, -10000.0)}
    tokens, heads, kv_heads = *call["query"].shape[:2], call["key_cache"].shape[2]
    in_third_tile = torch.zeros(8, TILE).index_fill(0, call["block_tables"][:, 2], 1)
    at_the_start = {"query_positions": torch.zeros(tokens, dtype=torch.int32), "causal": False}
    if outweighed_by == "sequence_scale":
        call["key_cache"] *= in_third_tile[..., None, None].to(dtype)
    options = {
        "ALiBi": {"alibi_slopes": torch.full((heads,), 100.0)},
        "negative ALiBi": {"alibi_slopes": torch.full((heads,), -100.0)} | at_the_start,
        "slot_bias": {"slot_bias": in_third_tile * 10001 * math.sqrt(SIZE)},
        "key_scale": int8_caches(call, ["key"])
        | {"key_scale": (in_third_tile * 256 + 1 / 64)[..., None, None].expand(-1, -1, kv_heads, 1)},
        "sequence_scale": {"sequence_scale": torch.full((2,), 20000.0)},
    }[outweighed_by]
    call |= options | {"return_lse": True}
    check_paged(attnkit.paged_attention, call)
    with pytest.raises(AssertionError):
        check_paged(lambda mask, **others: attnkit.paged_attention(**others, mask=mask == 0), call)


@pytest.mark.parametrize("window", [None, TILE - 1, TILE, TILE + 1, 2 * TILE])
@pytest.mark.parametrize("length", [3 * TILE - 1, 3 * TILE, 3 * TILE + 1])
@pytest.mark.parametrize("path", [*map(on_path, PATHS), (TILE + 1, 1, 1)], ids=str)
def test_causality_and_windows_at_the_edges_of_tiles(path, length, window):
    options = {"causal": True} | ({"window": window} if window else {})
    check_paged(attnkit.paged_attention, plain_paged(path, torch.float32, length) | options)
    check_dense(attnkit.attention, plain_dense(path, torch.float32, length) | options)


@pytest.mark.parametrize("lookahead", [TILE - 2, TILE - 1, TILE])
@pytest.mark.parametrize("path", [*map(on_path, PATHS), (TILE + 1, 1, 1)], ids=str)
def test_a_lookahead_at_the_edges_of_tiles(path, lookahead):
    paged, options = plain_paged(path, torch.float32), {"causal": False, "lookahead": lookahead}
    positions = torch.arange(len(paged["query"]))
    check_paged(attnkit.paged_attention, paged | options | {"query_positions": positions})
    check_dense(attnkit.attention, plain_dense(path, torch.float32) | options | {"top_left": True})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("path", [on_path(path) for path in PATHS])
@pytest.mark.parametrize(
    ("slope", "top_left"), [(100.0, False), (-100.0, True)], ids=["ALiBi", "negative ALiBi"]
)
def test_dense_attention_keeps_a_masked_key_if_alibi_outweighs_the_mask(path, dtype, slope, top_left):
    call = plain_dense(path, dtype) | {"mask": torch.where(torch.arange(LENGTH) < TILE, 0.0, -10000.0)}
    call |= {"alibi_slopes": torch.full(call["query"].shape[2:3], slope), "top_left": top_left}
    check = functools.partial(check_gradients, reference.attention, dense_bounds, ("query", "key", "value"))
    check(attnkit.attention, call)
    with pytest.raises(AssertionError):
        check(lambda mask, **others: attnkit.attention(**others, mask=mask == 0), call)
