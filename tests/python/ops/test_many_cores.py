"""Plans for many threads cut one request in ways that few threads never do, and have to give the same bits.

A plan is made for as many threads as PyTorch is set to, so these run all its items on any machine.
"""

import contextlib
import math

import pytest
import torch
from dense_cases import DENSE_OPERANDS, draw_dense, summary_of
from drawing import FLOATS, Draw, same_bits
from error_bounds import assert_within, paged_bounds
from training_cases import results_and_gradients

import attnkit
from attnkit import reference
from attnkit._ops import training_operators
from attnkit._ops.planning import native_plan

pytestmark = [pytest.mark.cpu_only, pytest.mark.usefixtures("isa", "nan_in_new_tensors")]

THREADS = 2, 5, 16, 64, 192


@contextlib.contextmanager
def on_threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def phases_of(function, call, threads):
    return dict(native_plan(function, (), call, threads).phases())


def one_request(draw, length, heads, kv_heads, size):
    dtype, page = draw.choice(FLOATS), draw.choice((1, 16, 100))
    pages, queries = -(-length // page), draw.choice((1, 1, 3))
    return {
        "query": torch.randn(queries, heads, size).to(dtype),
        "key_cache": torch.randn(pages, page, kv_heads, size).to(dtype),
        "block_tables": torch.randperm(pages)[None],
        "context_lens": torch.tensor([length]),
        "query_lens": torch.tensor([queries]),
    }


def test_one_long_request(seeds):
    for seed in seeds(16):
        draw = Draw(seed)
        kv_heads, group = draw.choice([(1, 40), (2, 16), (3, 7), (8, 4)])
        length = draw.randint(600, 5000)
        call = one_request(draw, length, kv_heads * group, kv_heads, draw.choice((24, 64)))
        call["value_cache"] = torch.randn_like(call["key_cache"])
        if seed % 3 == 0:
            call["window"] = length - 77
        hidden, page = draw.randrange(length), call["key_cache"].shape[1]
        if seed % 2:
            call["mask"] = torch.arange(length) != hidden
        exact, bounds = reference.paged_attention(**call, return_lse=True), paged_bounds(call)
        if seed % 2:
            # The split that holds the hidden NaN is run again, and the others are not.
            call["value_cache"][call["block_tables"][0, hidden // page], hidden % page] = math.nan
        with on_threads(1):
            wanted = attnkit.paged_attention(**call, return_lse=True)
        for parts in zip(wanted, exact, bounds, strict=True):
            assert_within(*parts, f"seed {seed}")
        assert "merge" in phases_of(attnkit.paged_attention, call, 64)
        for threads in THREADS:
            with on_threads(threads):
                results = attnkit.paged_attention(**call, return_lse=True)
            assert all(map(same_bits, results, wanted)), f"seed {seed} on {threads} threads"


SCORES = {
    "random": lambda keys: keys,
    "rising": lambda keys: keys.abs().cumsum(0) / 100,
    "falling": lambda keys: keys.abs().cumsum(0).flip(0) / 100,
    "all equal": lambda keys: keys[:1].expand_as(keys),
    "a few values": lambda keys: keys[torch.randint(5, (len(keys),))],
    "mostly NaN": lambda keys: keys.masked_fill(torch.rand(len(keys), 1, 1) < 0.9, math.nan),
}


@pytest.mark.parametrize("scores", SCORES)
def test_the_indexer_selects_in_parts(seeds, scores):
    for seed in seeds(6):
        draw = Draw(10 * seed + list(SCORES).index(scores))
        call = one_request(draw, draw.randint(3000, 12000), draw.choice((5, 32)), 1, 64)
        rows = call["key_cache"].flatten(0, 1).clone()
        call["key_cache"][call["block_tables"][0]] = (
            SCORES[scores](rows.float()).to(rows.dtype).reshape(call["key_cache"].shape)
        )
        call |= {
            "weights": torch.randn(call["query"].shape[:2]),
            "top_k": draw.choice((1, 9, 300, 2048, 20000)),
        }
        wanted, wanted_scores = reference.lightning_indexer(**call, return_scores=True)
        assert phases_of(attnkit.lightning_indexer, call, 64)["rank"] > 1
        for threads in THREADS:
            with on_threads(threads):
                indices, ours = attnkit.lightning_indexer(**call, return_scores=True)
            assert torch.equal(indices, wanted), f"seed {seed} on {threads} threads"
            torch.testing.assert_close(ours.double(), wanted_scores, rtol=2e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("token", [0, 150, 299])
def test_the_threads_find_any_bad_index(token, dtype):
    cache, out = torch.ones(5, 16, 1, 8), torch.full((300, 1, 8), 7.0)

    def attend(index, last_page=4):
        indices = torch.randint(-1, 64, (300, 1, 1000), dtype=dtype)
        indices[token, 0, 999] = index
        paging = torch.tensor([[0, 1, 2, 3, last_page]]), torch.tensor([70])
        with on_threads(5):
            attnkit.sparse_attention(
                torch.ones_like(out), cache, cache, indices, *paging, query_lens=torch.tensor([300]), out=out
            )

    for index in -2, 70, torch.iinfo(dtype).max, torch.iinfo(dtype).min:
        with pytest.raises(ValueError, match=rf"indices\[{token}, 0, 999\] is {index},"):
            attend(index)
    with pytest.raises(ValueError, match=r"block_tables\[0, 4\] is 5,"):
        attend(69, last_page=5)
    assert (out == 7).all()
    attend(63, last_page=5)
    assert (out == 1).all()


def assert_same_step(function, call, operands, label, threads=THREADS):
    def step(count):
        torch.manual_seed(0)
        with on_threads(count):
            return results_and_gradients(function, call, operands)

    wanted = step(1)
    for count in threads:
        for name, x in step(count).items():
            assert same_bits(x, wanted[name]), f"{label}, {name} on {count} threads"


def backward_phases(forward, backward, call, threads):
    results = forward(**call, in_float32=True)._asdict()
    saved = {name: results[name] for name in ("out", "softmax_max", "softmax_sum")}
    return phases_of(backward, call | saved | {"grad_out": results["out"].to(call["query"].dtype)}, threads)


# A mask's gradient keeps the backward pass in blocks.
BUT_THE_MASK = [name for name in DENSE_OPERANDS if name != "mask"]


def test_a_backward_pass_with_any_options(seeds):
    for seed in seeds(30):
        call = draw_dense(seed, True)
        assert_same_step(attnkit.attention, call, BUT_THE_MASK, f"seed {seed} ({summary_of(call)})", [64])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("hidden", ["none", "future", "window", "padding", "documents", "finite mask"])
def test_a_backward_pass_in_strips_of_keys(hidden, dtype):
    queries, keys = 530, 800
    call = {
        name: torch.randn(1, *sizes, 24).to(dtype)
        for name, sizes in (("query", (queries, 4)), ("key", (keys, 2)), ("value", (keys, 2)))
    }
    documents = torch.arange(queries)[:, None] // 90 == torch.arange(keys) // 150
    call |= {
        "none": {},
        "future": {"causal": True},
        "window": {"causal": True, "window": 100},
        "padding": {"mask": torch.arange(keys) < 675},
        "documents": {"mask": documents},
        "finite mask": {"mask": documents.float().log().clamp(min=-1e4)},
    }[hidden]
    if hidden == "padding":
        call["key"][:, 675:] = call["value"][:, 675:] = math.nan
    if "mask" not in call:
        phases = backward_phases(training_operators.attention, training_operators.attention_grad, call, 64)
        assert phases["add up the keys' gradients"] > 2 * math.ceil(keys / 64), "no tile is halved"
    assert_same_step(attnkit.attention, call, BUT_THE_MASK, hidden, [5, 64])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("n", "m", "k"), [(20, 30, 50), (40, 5, 70)])
def test_floyds_backward_pass_shares_its_tiles(n, m, k, dtype):
    axes = {"query": (n, m), "key1": (n, k), "value1": (n, k), "key2": (k, m), "value2": (k, m)}
    call = {name: torch.randn(1, 1, *sizes, 32).to(dtype) for name, sizes in axes.items()}
    operators = training_operators.floyd_attention, training_operators.floyd_attention_grad
    assert backward_phases(*operators, call, 16)["add up gradients"] > 4
    assert_same_step(attnkit.floyd_attention, call, list(call), "floyd", [3, 16])
