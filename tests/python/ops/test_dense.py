"""Dense attention on calls whose results are known, and on those too large for the property tests."""

import itertools
import math

import pytest
import torch
from dense_cases import DENSE_OPERANDS, starts_of
from drawing import FLOATS, same_bits
from error_bounds import dense_bounds
from training_cases import assert_accurate, assert_within_bounds, results_and_gradients, unfused_dense

import attnkit
from attnkit import reference

pytestmark = pytest.mark.usefixtures("nan_in_new_tensors")

OPERANDS = ("query", "key", "value")


def operands(batch=2, queries=5, keys=7, heads=4, kv_heads=2, size=8, dtype=torch.float32):
    key, value = torch.randn(2, batch, keys, kv_heads, size).to(dtype)
    return {"query": torch.randn(batch, queries, heads, size).to(dtype), "key": key, "value": value}


def check(call, operands=DENSE_OPERANDS, label=""):
    return assert_within_bounds(attnkit.attention, reference.attention, dense_bounds, call, operands, label)[
        0
    ]


def step(call, operands=OPERANDS):
    return results_and_gradients(attnkit.attention, call, operands)


def ramp(queries, keys, dtype=torch.float32):
    """q = 0, K = 0 and V[j] = j, so a row gives the mean position of the keys that it sees."""
    value = torch.arange(keys).view(1, keys, 1, 1).repeat(1, 1, 1, 8).to(dtype)
    return {"query": torch.zeros(1, queries, 1, 8, dtype=dtype), "key": 0 * value, "value": value}


@pytest.mark.parametrize("function", [attnkit.attention, reference.attention], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    ("queries", "keys", "options", "rows"),
    [
        (2, 5, {"causal": True}, [1.5, 2]),
        (2, 5, {"causal": True, "top_left": True}, [0, 0.5]),
        (4, 2, {"causal": True, "top_left": True}, [0, 0.5, 0.5, 0.5]),
        (5, 5, {"lookahead": 1}, [0.5, 1, 1.5, 2, 2]),
        (5, 5, {"window": 2, "lookahead": 2}, [1, 1.5, 2.5, 3, 3.5]),
        (4, 2, {"window": 2, "top_left": True}, [0.5, 0.5, 1, 0]),
        (1, 3, {"alibi_slopes": torch.tensor([math.log(2)])}, [10 / 7]),
        (2, 3, {"alibi_slopes": torch.tensor([[math.log(2)]]), "top_left": True}, [4 / 7, 1]),
        (2, 3, {"dropout": 1.0, "seed": torch.tensor(0)}, [0, 0]),
    ],
)
def test_what_each_option_means(isa, function, queries, keys, options, rows):
    assert function(**ramp(queries, keys), **options)[0, :, 0, 0].tolist() == pytest.approx(rows, abs=1e-5)


@pytest.mark.parametrize("function", [attnkit.attention, reference.attention], ids=["kernel", "reference"])
def test_packed_sequences_count_positions_and_the_mask_from_their_own_start(isa, function):
    call = {name: x[0] for name, x in ramp(5, 9).items()}
    call |= {"cu_seqlens_q": starts_of([2, 0, 1, 2]), "cu_seqlens_k": starts_of([3, 2, 0, 4])}
    for options, rows in (
        ({}, [1, 1, 0, 6.5, 6.5]),
        ({"causal": True}, [0.5, 1, 0, 6, 6.5]),
        ({"causal": True, "top_left": True}, [0, 0.5, 0, 5, 5.5]),
        ({"mask": torch.tensor([[0, 1, 0, 0], [0, 0, 1, 1]]).bool()}, [1, 2, 0, 6, 7.5]),
    ):
        assert function(**call, **options)[:, 0, 0].tolist() == pytest.approx(rows, abs=1e-5)


@pytest.mark.parametrize(
    ("queries", "keys", "window"), [(1100, 1100, None), (520, 1300, 200), (1300, 600, None), (1, 2500, None)]
)
def test_many_tiles(isa, queries, keys, window):
    call = operands(1, queries, keys, 2, 1, 32) | {"causal": True, "window": window, "return_lse": True}
    assert_accurate(attnkit.attention, reference.attention, unfused_dense, dense_bounds, call, OPERANDS, "")


@pytest.mark.large
def test_one_long_sequence_among_many_short_ones(isa):
    lengths = [*[1, 0, 2, 7] * 5, 700, 3, 3, 65]
    call = {name: x[0] for name, x in operands(1, sum(lengths), sum(lengths), 2, 1, 26).items()}
    call |= {"cu_seqlens_q": starts_of(lengths), "cu_seqlens_k": starts_of(lengths), "causal": True}
    check(call | {"mask": torch.randn(2, 1, 700), "dropout": 0.1, "seed": torch.tensor(3)})


@pytest.mark.parametrize("packed", [False, True], ids=["batched", "packed"])
def test_a_bias_of_every_shape_gets_its_gradient(isa, packed):
    call = operands(2, 18, 67, dtype=torch.bfloat16) | {"causal": True, "return_lse": True}
    if packed:
        call |= {"query": call["query"][0], "key": call["key"][0], "value": call["value"][0]}
        call |= {"cu_seqlens_q": starts_of([1, 17]), "cu_seqlens_k": starts_of([2, 65])}
    for shape in (*itertools.product((1, 2), (1, 4), (1, 18), (1, 67)), (18, 1), (67,), ()):
        bias = torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -math.inf)
        gradient = check(call | {"mask": bias}, ["mask"], f"a bias {shape}")["mask"]
        assert not gradient[bias.isneginf()].any()


@pytest.mark.parametrize("hidden", [False, -math.inf, -1e4, -1e9, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_visible_key_is_found_wherever_it_lies(isa, dtype, hidden):
    """Neighbouring rows see neighbouring keys in one head, and keys far apart in the other."""
    call = operands(1, 195, 195, 2, 2, dtype=dtype)
    chosen = torch.stack([torch.arange(195).roll(-31), torch.randperm(195)])
    visible = chosen[..., None] == torch.arange(195)
    mask = visible if hidden is False else torch.where(visible, 0.0, hidden)
    grad_out, own = torch.randn_like(call["query"]), (0, chosen.T, torch.arange(2))
    results = results_and_gradients(attnkit.attention, call | {"mask": mask}, OPERANDS, upstream=[grad_out])
    torch.testing.assert_close(results["out"][0], call["value"][own])
    torch.testing.assert_close(results["value"][own], grad_out[0])


@pytest.mark.parametrize(("queries", "keys"), [(70, 70), (30, 70), (70, 30)])
def test_it_agrees_with_pytorchs_attention(queries, keys):
    call = operands(queries=queries, keys=keys)

    def sdpa(mask=None, **operands):
        head_major = (x.transpose(1, 2) for x in operands.values())
        return torch.nn.functional.scaled_dot_product_attention(
            *head_major, attn_mask=mask, is_causal=mask is None, enable_gqa=True
        ).transpose(1, 2)

    causal = step(call | {"causal": True, "top_left": True})
    torch.testing.assert_close(causal, results_and_gradients(sdpa, call, OPERANDS))
    call["mask"] = torch.randn(4, queries, keys)
    torch.testing.assert_close(step(call, DENSE_OPERANDS), results_and_gradients(sdpa, call, DENSE_OPERANDS))


@pytest.mark.parametrize("axis", ["batch", "queries", "keys"])
def test_an_empty_axis_gives_zeros(isa, axis):
    call = operands(**{axis: 0}) | {"mask": torch.ones(4, 1, 1), "dropout": 0.5, "seed": torch.tensor(0)}
    packed = {name: call[name].flatten(0, 1) for name in OPERANDS}
    for name, starts in ("query", "cu_seqlens_q"), ("key", "cu_seqlens_k"):
        packed[starts] = starts_of([call[name].shape[1]] * len(call[name]))
    for function, changes in itertools.product((attnkit.attention, reference.attention), ({}, packed)):
        results = results_and_gradients(function, call | changes | {"return_lse": True}, DENSE_OPERANDS)
        assert results.pop("lse").isneginf().all()
        assert not any(x.any() for x in results.values())


def test_rows_that_see_no_key(isa):
    call = operands(1, 3, 1) | {"value": torch.full((1, 1, 2, 8), 7.0), "causal": True, "scale": 0.0}
    results = step(call | {"return_lse": True})
    assert results["out"][0, :, 0, 0].tolist() == [0, 0, 7]
    assert results["lse"][0, :, 0].tolist() == [-math.inf, -math.inf, 0]
    assert all(results[name].isfinite().all() for name in OPERANDS)


def test_a_huge_finite_mask_keeps_the_sum(isa):
    call = operands(keys=100)
    results = step(call | {"mask": torch.tensor(torch.finfo(torch.float32).min)})
    flat = step(call | {"scale": 0.0})
    for name in "out", "value":
        torch.testing.assert_close(results[name], flat[name])


@pytest.mark.parametrize("dtype", FLOATS)
def test_padded_rows_under_a_mask_of_minus_1e9_stay_finite_and_spoil_no_other(isa, dtype):
    """With causality, a row in the padding on the left sees only keys that are masked alike."""
    call = operands(1, 150, 150, dtype=dtype) | {"causal": True}
    is_token = torch.arange(150) >= 70
    ours, wanted = (step(call | {"mask": mask}) for mask in (torch.where(is_token, 0, -1e9), is_token))
    for name, result in ours.items():
        assert result.isfinite().all(), name
        torch.testing.assert_close(result[:, 70:], wanted[name][:, 70:], msg=name)
    torch.testing.assert_close(ours["out"][0, 0, ::2], call["value"][0, 0])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("hidden", "huge"), [(-1e4, 2.0**7), (-1e9, 2.0**15)])
@pytest.mark.parametrize(("row", "key"), [(0, 199), (64, 5), (69, 128)])
def test_one_score_that_outweighs_a_finite_mask_counts_in_both_passes(
    isa, dtype, sign, hidden, huge, row, key
):
    call = ramp(70, 200, dtype) | {
        "scale": float(sign),
        "mask": torch.where(torch.arange(200) < 5, 0, hidden),
    }
    call["query"][0, row, 0, 7], call["key"][0, key, 0, 7] = huge, sign * huge
    grad_out = torch.zeros_like(call["query"]).index_fill(1, torch.tensor(row), 1)
    results = results_and_gradients(attnkit.attention, call, ["value"], upstream=[grad_out])
    assert results["out"][0, :, 0, 0].tolist() == pytest.approx([key if i == row else 2 for i in range(70)])
    assert results["value"][0, :, 0, 0].tolist() == pytest.approx([float(j == key) for j in range(200)])


@pytest.mark.large
@pytest.mark.parametrize(("queries", "keys"), [(600, 800), (2000, 20), (3, 5000)])
def test_a_long_sequences_bits_depend_on_neither_the_batch_nor_the_threads(isa, queries, keys):
    """Few sequences and heads leave the threads to share each one."""
    call = operands(3, queries, keys, 2, 1, dtype=torch.bfloat16) | {"mask": torch.randn(3, 1, 1, keys)}
    grad_out = torch.randn_like(call["query"])

    def run(threads, rows, operands):
        torch.set_num_threads(threads)
        own = {name: x[rows] for name, x in call.items()} | {"lookahead": queries // 2}
        results = results_and_gradients(attnkit.attention, own, operands, upstream=[grad_out[rows]])
        return [x[-1] for x in results.values()]

    for names in OPERANDS, DENSE_OPERANDS:
        wanted = run(1, slice(None), names)
        for threads, rows in (2, slice(None)), (3, slice(2, 3)):
            assert all(map(same_bits, run(threads, rows, names), wanted))
