"""attnkit.scaled_dot_product_attention against the formula in fp64, and against PyTorch's own."""

import math

import pytest
import torch
from drawing import FLOATS, Draw
from drop_in_cases import Plain, assert_drops_its_share, assert_matches
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as pytorchs

from attnkit import scaled_dot_product_attention as sdpa


def draw_call(seed):
    """Gives the operands, the options, and the result's leading axes."""
    draw = Draw(seed)
    dtype, rank = draw.choice(FLOATS), draw.choice((2, 3, 3, 4, 4, 4, 4, 5, 6))
    leading = [*(draw.randint(1, 3) for _ in range(3)), draw.choice((1, 2, 4, 6))][6 - rank :]
    queries, keys = (draw.randint(1, draw.choice((4, 20, 70))) for _ in range(2))
    size = draw.choice((1, 8, 26, 40))
    value_size = draw.choice((3, 32)) if draw.sometimes() else size
    grouped, broadcasts = rank > 2 and draw.sometimes(), draw.sometimes(0.5)
    divisors = [n for n in (1, 2, 3, 4, 6) if grouped and leading[-1] % n == 0]
    kv_heads = draw.choices(divisors or [None], k=2)

    def shrunk(shape, least_rank):
        shape = [1 if draw.sometimes() else size for size in shape]
        return shape[draw.choice((0, 0, draw.randint(0, len(shape) - least_rank))) :]

    def operand(heads, *row):
        axes = shrunk(leading, int(grouped)) if broadcasts else leading
        x = torch.randn(*([*axes[:-1], heads] if grouped else axes), *row).to(dtype)
        return draw.view(x).requires_grad_()

    operands = [
        operand(leading[-1] if grouped else None, queries, size),
        operand(kv_heads[0], keys, size),
        operand(kv_heads[draw.sometimes()], keys, value_size),
    ]
    own_axes = [(*x.shape[:-3], leading[-1]) if grouped else x.shape[:-2] for x in operands]
    leading = torch.broadcast_shapes(*own_axes)
    options = {"enable_gqa": grouped}
    if draw.sometimes(0.6):
        visible = torch.rand(shrunk([*leading, queries, keys], 0)) < draw.choice((0.2, 0.8))
        bias = torch.randn(visible.shape).masked_fill(~visible, -math.inf)
        learned = draw.parameter(bias, dtype).requires_grad_(draw.sometimes(0.7))
        options["attn_mask"] = draw.view(visible) if draw.sometimes() else learned
    else:
        options["is_causal"] = draw.sometimes(0.6)
    if draw.sometimes():
        options["scale"] = draw.choice((-0.2, 0.0, 0.5))
    if draw.sometimes():
        options["dropout_p"] = draw.choice((0.1, 0.6))
    return operands, options, leading


def kept_weights(query, key, value, seed, dropout_p, enable_gqa, **others):
    """With equal scores and one-hot values, the result is 0 just where a weight was dropped."""
    one_hot = torch.eye(key.shape[-2]).expand(*value.shape[:-1], -1)
    torch.manual_seed(seed)
    zeros = torch.zeros(query.shape), torch.zeros(key.shape)
    return sdpa(*zeros, one_hot, dropout_p=dropout_p, enable_gqa=enable_gqa) != 0


def check_seed(seed):
    operands, options, leading = draw_call(seed)
    mask, gains = options.get("attn_mask", torch.tensor(True)), 1.0
    (queries, size), keys = operands[0].shape[-2:], operands[1].shape[-2]

    def flat(x, *row):
        return x.expand(*leading, *row).reshape(1, -1, *row)

    if chance := options.get("dropout_p"):
        kept = kept_weights(*operands, seed, **options)
        assert_drops_its_share(kept, chance, seed)
        gains = flat(kept, queries, keys).double() / (1 - chance)

    def make_plain(query, key, value, bias=mask):
        if options["enable_gqa"]:
            key, value = (x.repeat_interleave(leading[-1] // x.shape[-3], -3) for x in (key, value))
        bias = bias & torch.ones(queries, keys).tril().bool() if options.get("is_causal") else bias
        bias = bias.double().log() if bias.dtype == torch.bool else bias.double()
        operands = (flat(x, *x.shape[-2:]) for x in (query, key, value))
        return Plain(*operands, flat(bias, queries, keys), options.get("scale", size**-0.5), gains=gains)

    torch.manual_seed(seed)
    out = sdpa(*operands, **options)
    assert out.dtype == operands[0].dtype
    leaves = [*operands, mask] if mask.requires_grad else operands
    assert_matches(out, leaves, make_plain, lambda x: x.view(*leading, queries, -1), f"seed {seed}")
    # The formula above has to be PyTorch's too. That takes no mask with more rows than the scores.
    if not chance:
        query, key, value = (x.detach().double() for x in operands)
        own = {} if options.get("is_causal") else {"attn_mask": make_plain(query, key, value).bias.detach()}
        own = {name: x.view(*leading, queries, keys) for name, x in own.items()}
        with sdpa_kernel(SDPBackend.MATH):
            wanted = pytorchs(query.expand(*leading, -1, -1), key, value, **options | own)
        torch.testing.assert_close(make_plain(query, key, value).out().detach().view(out.shape), wanted)


def test_results_and_gradients_match_fp64(seeds):
    for seed in seeds(200):
        check_seed(seed)


@pytest.mark.parametrize(
    "shapes",
    [
        ((0, 2, 3, 4), (0, 2, 5, 4), (0, 2, 5, 4)),
        ((2, 0, 3, 4), (2, 0, 5, 4), (2, 0, 5, 4)),
        ((2, 2, 0, 4), (2, 2, 5, 4), (2, 2, 5, 4)),
        ((2, 2, 3, 4), (2, 2, 0, 4), (2, 2, 0, 4)),
        ((2, 2, 3, 0), (2, 2, 5, 0), (2, 2, 5, 4)),
        ((2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 0)),
        ((3, 4), (0, 4), (0, 6)),
        ((2, 0, 2, 3, 4), (1, 5, 4), (1, 5, 4)),
    ],
)
def test_an_empty_axis_gives_what_the_formula_does(shapes):
    query, key, value = (torch.randn(shape, requires_grad=True) for shape in shapes)
    bias = torch.randn(query.shape[-2], key.shape[-2], requires_grad=True)
    ours, wanted = sdpa(query, key, value, bias), (query @ key.mT / 2 + bias).softmax(-1) @ value
    leaves = query, key, value, bias
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.sum(), leaves)] for x in (ours, wanted)))


def test_three_axes_may_hold_more_sequences_than_there_can_be_heads():
    query, key, value = torch.randn(3, 65537, 2, 1)
    torch.testing.assert_close(sdpa(query, key, value), pytorchs(query, key, value))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make_bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (5, 5)])
def test_a_causal_bias_object_has_its_diagonal(make_bias, queries, keys):
    query, (key, value) = torch.randn(2, 2, queries, 8), torch.randn(2, 2, 2, keys, 8)
    bias = make_bias(queries, keys)
    torch.testing.assert_close(sdpa(query, key, value, bias), pytorchs(query, key, value, bias))


@pytest.mark.parametrize("hidden", [-math.inf, torch.finfo(torch.float32).min])
def test_a_wholly_masked_row_is_pytorchs(hidden):
    """-inf gives 0, and the least finite number the values' mean."""
    operands, mask = torch.randn(3, 1, 2, 4, 8), torch.zeros(4, 4)
    mask[1] = hidden
    torch.testing.assert_close(sdpa(*operands, mask), pytorchs(*operands, mask))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(2, 3, 5, 8),
        lambda: torch.randn(2, 5, 3, 8).transpose(1, 2),
        lambda: torch.randn(5, 2, 3, 24).permute(1, 2, 0, 3)[..., :8],
        lambda: torch.randn(2, 3, 8, 5).mT,
        lambda: torch.randn(1, 5, 3, 8).transpose(1, 2).expand(2, -1, -1, -1),
        lambda: torch.randn(5, 3, 8).transpose(0, 1),
        lambda: torch.randn(2, 2, 5, 3, 8).transpose(2, 3),
    ],
)
def test_the_result_has_pytorchs_strides(make):
    x = make()
    one_head, mask = x[..., :1, :, :], torch.zeros(5, 5)
    calls = [
        (x, x, x[..., :4]),
        (x, x[:1], x[:1]),
        (x, one_head, one_head),
        (x, one_head, x),
        (one_head, x, x),
    ]
    calls += [(x, x, x, m) for m in (None, mask, mask[None], mask.clone().requires_grad_())]
    for index, arguments in enumerate([*calls, (x, x.mT.contiguous().mT, x), (x, x, x, None, 0.5)]):
        assert sdpa(*arguments).stride() == pytorchs(*arguments).stride(), index


def test_autocast_casts_each_tensor_as_pytorch_does():
    query, key, value = torch.randn(3, 1, 2, 5, 8)
    mask = torch.randn(5, 5)
    with torch.autocast("cpu", torch.bfloat16):
        out = sdpa(query, key.half(), value.bfloat16(), mask)
    assert torch.equal(out, sdpa(query.bfloat16(), key.half().bfloat16(), value.bfloat16(), mask.bfloat16()))


def test_dropout_follows_pytorchs_generator():
    operands = torch.randn(3, 1, 2, 9, 8)
    state = torch.get_rng_state()
    sdpa(*operands)
    assert torch.equal(torch.get_rng_state(), state)
    first, second = (sdpa(*operands, dropout_p=0.5) for _ in range(2))
    torch.set_rng_state(state)
    assert torch.equal(sdpa(*operands, dropout_p=0.5), first)
    assert not torch.equal(first, second)
    assert not sdpa(*operands, dropout_p=1.0).any()


X = torch.ones(2, 4, 3, 8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict.fromkeys(("query", "key", "value"), X.double()), ValueError, "query has dtype torch.float64"),
        ({"key": X.half()}, ValueError, "key has dtype"),
        ({"value": X.to("meta")}, ValueError, "value is on meta"),
        ({"query": X.numpy()}, TypeError, "query has type ndarray"),
        ({"key": X.to_sparse()}, TypeError, "key is nested or sparse"),
        ({"query": X[0, 0, 0]}, ValueError, r"query has shape \[8\]"),
        ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "key has shape .* need enable_gqa"),
        ({"key": X[:, :3], "enable_gqa": True}, ValueError, "key has 3 heads"),
        ({"key": X[0, 0], "enable_gqa": True}, ValueError, "needs 3 axes with enable_gqa"),
        ({"key": X[..., :4]}, ValueError, "key has head size 4"),
        ({"value": X[:, :, :2]}, ValueError, "value has 2 tokens"),
        ({"value": torch.ones(3, 1025)}, ValueError, "value has head size 1025"),
        ({"attn_mask": torch.ones(3, 3), "is_causal": True}, ValueError, "needs is_causal to be false"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.int64)}, ValueError, "attn_mask has dtype"),
        ({"attn_mask": torch.ones(2, 3, 3)}, ValueError, r"attn_mask has shape \[2, 3, 3\]"),
        ({"attn_mask": torch.ones(1, 1, 1, 1, 1)}, ValueError, "attn_mask has shape"),
        ({"attn_mask": causal_lower_right(2, 3)}, ValueError, "attn_mask is for 2 queries"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
        ({"scale": "1"}, TypeError, "scale has type str"),
        ({"scale": math.nan}, ValueError, "scale is nan"),
        ({"scale": torch.ones((), requires_grad=True)}, ValueError, "scale requires grad"),
    ],
)
def test_a_bad_argument_is_refused_by_name(change, error, message):
    with pytest.raises(error, match=message) as raised:
        sdpa(**{"query": X, "key": X, "value": X} | change)
    assert error is TypeError or isinstance(raised.value, RuntimeError)  # as PyTorch's is
