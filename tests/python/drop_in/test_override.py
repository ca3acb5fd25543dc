"""Inside override_sdpa PyTorch's attention runs on attnkit, and nothing else changes."""

import concurrent.futures
import contextlib
import threading

import pytest
import torch
from drop_in_cases import attnkit_calls
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorchs
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import attnkit
from attnkit import override_sdpa

X = torch.randn(2, 4, 6, 8, generator=torch.Generator().manual_seed(0))


def is_overridden():
    return attnkit_calls(pytorchs, X, X, X)[1] == ["attention"]


def profiled(function, *arguments, **options):
    """The result, and how often attention ran on attnkit. Unlike a mode, this changes no code path."""
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        result = function(*arguments, **options)
    calls = [event.time_range for event in profile.function_events if event.name == "attnkit::attention"]
    return result, sum(not any(other.start < call.start < other.end for other in calls) for call in calls)


@pytest.mark.parametrize(
    "mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_every_name_of_the_function_gets_attnkits_result(mode):
    arguments, options = (X, X[:, :2], X[:, 2:], None, 0.0, True), {"scale": 0.3, "enable_gqa": True}
    with mode(), override_sdpa():
        wanted = attnkit.scaled_dot_product_attention(*arguments, **options)
        for function in pytorchs, torch.ops.aten.scaled_dot_product_attention:
            out, count = profiled(function, *arguments, **options)
            assert count == 1
            assert torch.equal(out, wanted)


def test_it_nests_and_ends_at_an_exception():
    @override_sdpa()
    def fail():
        assert is_overridden()
        raise KeyError

    tag = torch.compiler.config.cache_key_tag
    with override_sdpa():
        with pytest.raises(KeyError):
            fail()
        assert is_overridden()
    with pytest.raises(KeyError):
        fail()
    assert not is_overridden()
    assert torch.compiler.config.cache_key_tag == tag


def test_each_thread_has_its_own_state():
    entered, main_has_left = threading.Event(), threading.Event()

    def overlap():
        before = is_overridden()
        with override_sdpa():
            entered.set()
            main_has_left.wait()
            during = is_overridden()
        return before, during, is_overridden()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        with override_sdpa():
            seen = pool.submit(overlap)
            entered.wait(60)
        in_main = is_overridden()
        main_has_left.set()
        assert (in_main, seen.result()) == (False, (False, True, False))


def nested(layout):
    tokens = torch.nested.nested_tensor([X[0], X[1, :3]], layout=layout).transpose(1, 2)
    tokens = tokens.contiguous() if layout == torch.strided else tokens
    return torch.cat([x.flatten() for x in pytorchs(tokens, tokens, tokens).unbind()])


def second_derivative():
    with sdpa_kernel(SDPBackend.MATH):
        return torch.func.grad(
            lambda y: torch.func.grad(lambda x: pytorchs(x, x, x).sum())(y).square().sum()
        )(X)


ONLY_PYTORCH_CAN = {
    "fp64": lambda: pytorchs(*[X.double()] * 3),
    "a head past the limit": lambda: pytorchs(*[X.repeat(1, 1, 1, 129)] * 3),
    "meta": lambda: pytorchs(*[X.to("meta")] * 3).shape,
    "nested": lambda: nested(torch.strided),
    "jagged": lambda: nested(torch.jagged),
    "a subclass with its own operators": lambda: pytorchs(*[TwoTensor(X, -X)] * 3).b,
    "forward mode": lambda: torch.func.jvp(lambda x: pytorchs(x, X[:1], X[:1]), (X,), (X,)),
    "the math back end": second_derivative,
    "the weights": lambda: (
        nn.MultiheadAttention(8, 2, batch_first=True).eval().requires_grad_(False)(*[X[0]] * 3)
    ),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("name", ONLY_PYTORCH_CAN)
def test_what_attnkit_cannot_do_goes_to_pytorch(name):
    wanted = ONLY_PYTORCH_CAN[name]()
    torch.manual_seed(0)
    with override_sdpa():
        result, count = profiled(ONLY_PYTORCH_CAN[name])
        assert is_overridden()
    assert count == 0
    torch.testing.assert_close(result, wanted, rtol=0, atol=0)


def test_a_bad_call_gets_pytorchs_error():
    with override_sdpa(), pytest.raises(RuntimeError, match="same dtype"):
        pytorchs(X, X.half(), X)


def test_a_causal_bias_object_reaches_attnkit():
    arguments = X[:, :, :2], X, X, causal_lower_right(2, 6)
    with override_sdpa():
        out, count = profiled(pytorchs, *arguments)
    assert count == 1
    torch.testing.assert_close(out, pytorchs(*arguments))


TOKENS, PADDING = X.flatten(2)[..., :16], torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()
FUTURE = torch.ones(4, 4).triu(1).bool()


def layer():
    return nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)


def multi_head(**options):
    return nn.MultiheadAttention(16, 2, batch_first=True), (TOKENS,) * 3, options | {"need_weights": False}, 1


MODULES = {
    "attention": multi_head,
    "padded attention": lambda: multi_head(key_padding_mask=PADDING),
    "attention with two masks": lambda: multi_head(key_padding_mask=PADDING, attn_mask=FUTURE),
    "layer": lambda: (layer(), (TOKENS, FUTURE), {"is_causal": True}, 1),
    "padded layer": lambda: (layer(), (TOKENS, None, PADDING), {}, 1),
    "padded encoder": lambda: (nn.TransformerEncoder(layer(), 2), (TOKENS, None, PADDING), {}, 2),
    "transformer": lambda: (nn.Transformer(16, 2, 1, 1, 32, 0.0, batch_first=True), (TOKENS, -TOKENS), {}, 3),
}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("training", [True, False], ids=["training", "fused inference"])
@pytest.mark.parametrize("name", MODULES)
def test_the_modules_run_on_attnkit(name, training):
    module, arguments, options, attentions = MODULES[name]()
    with torch.no_grad():
        for parameter in module.train(training).parameters():
            parameter.normal_(std=0.3)

    def run():
        with torch.set_grad_enabled(training):
            out = module(*arguments, **options)
        out = out if torch.is_tensor(out) else out[0]
        return out, torch.autograd.grad(out, [*module.parameters()], TOKENS) if training else ()

    with override_sdpa():
        results, count = profiled(run)
    assert count == attentions
    torch.testing.assert_close(results, run())


def test_a_fused_layer_adds_a_float_mask_as_it_does_in_training():
    module, bias = layer(), torch.randn(4, 4)
    wanted = module(TOKENS, bias)
    with torch.no_grad(), override_sdpa():
        torch.testing.assert_close(module.eval()(TOKENS, bias), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("forward", "backward"), [(True, True), (True, False), (False, True)])
def test_a_checkpoint_is_recomputed_on_the_kernel_that_it_ran_on(reentrant, forward, backward):
    with override_sdpa():  # checkpoints record the switch from its first use on
        pass

    def gradient(run):
        x = X.clone().requires_grad_()
        torch.manual_seed(0)
        with override_sdpa() if forward else contextlib.nullcontext():
            out = run(lambda x: pytorchs(x, x, x, dropout_p=0.5).sin(), x)
        with override_sdpa() if backward else contextlib.nullcontext():
            out.backward(X)
        return x.grad

    recomputed = gradient(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    assert torch.equal(recomputed, gradient(lambda function, x: function(x)))


def test_a_compiled_function_follows_the_switch():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: pytorchs(x, x, x, is_causal=True), fullgraph=True)
    wanted = pytorchs(X, X, X, is_causal=True)
    for overrides in False, True, False, True:
        with override_sdpa() if overrides else contextlib.nullcontext():
            compiled(X)
            out, count = profiled(compiled, X)
        assert count == overrides
        torch.testing.assert_close(out, wanted)


def test_higher_order_operators_still_run():
    def step(x):
        out = checkpoint(lambda x: pytorchs(x, x, x).sin(), x, use_reentrant=False)
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (out,))

    def run(function):
        x = X.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, X)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    with override_sdpa():
        run(compiled)
        gradient, count = profiled(run, compiled)
    assert count == 2
    torch.testing.assert_close(gradient, run(torch.compile(step, backend="eager")))
