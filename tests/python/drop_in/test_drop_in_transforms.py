"""torch.func, torch.export and torch.compile give the eager results through both interfaces."""

import subprocess
import sys

import pytest
import torch
from dense_cases import starts_of
from torch.nn.attention.bias import causal_lower_right

import attnkit
from attnkit import flash_attn
from attnkit import scaled_dot_product_attention as sdpa

STARTS, SLOPES = starts_of([1, 4, 2]), torch.tensor([[0.0, 0.2], [0.4, 0.6], [0.8, 1.0]])
LOWER_RIGHT = causal_lower_right(2, 4)

# Each takes x [B, L, 2, 8] and a bias [2, 2].
FUNCTIONS = {
    "sdpa": lambda x, bias: sdpa(x, x[:, :1].sin(), x[:, :1].cos(), bias, enable_gqa=True),
    "sdpa, broadcast": lambda x, bias: sdpa(x[:, None], x.sin(), x[0].cos(), bias),
    "sdpa, three axes": lambda x, bias: sdpa(x[0], x[1], x[0] * bias[0, 0], is_causal=True),
    "flash_attn": lambda x, bias: flash_attn.flash_attn_func(x, bias @ x, x.cos(), window_size=(1, 1)),
    "flash_attn, varlen": lambda x, bias: flash_attn.flash_attn_varlen_qkvpacked_func(
        torch.stack([x, bias @ x, x.cos()], 2).flatten(0, 1), STARTS, 4, causal=True, alibi_slopes=SLOPES
    ),
}


def operands(*outer, batch=2, length=4):
    return torch.randn(*outer, batch, length, 2, 8), torch.randn(2, 2)


def with_gradients(function, *arguments):
    leaves = [x.clone().requires_grad_() for x in arguments]
    out = function(*leaves)
    return out, torch.autograd.grad(out.square().sum(), leaves)


def as_module(function):
    return type("Call", (torch.nn.Module,), {"forward": lambda self, *arguments: function(*arguments)})()


def assert_per_sample_gradients_match(function, eager):
    samples, bias = operands(3)
    found = torch.vmap(torch.func.grad(lambda *a: function(*a).square().sum(), (0, 1)), (0, None))(
        samples, bias
    )
    wanted = zip(*(with_gradients(eager, x, bias)[1] for x in samples), strict=True)
    torch.testing.assert_close(found, [torch.stack(x) for x in wanted], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_vmap_over_grad(name):
    assert_per_sample_gradients_match(FUNCTIONS[name], FUNCTIONS[name])


def test_vmap_over_grad_inside_the_override():
    def pytorchs(x, bias):
        return torch.nn.functional.scaled_dot_product_attention(x, x.sin(), x.cos(), bias)

    assert_per_sample_gradients_match(attnkit.override_sdpa()(pytorchs), pytorchs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_forward_derivative_raises(name):
    arguments = operands()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(FUNCTIONS[name], arguments, arguments)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_compiled_or_exported_graph_serves_any_size(name):
    function, first = FUNCTIONS[name], operands(batch=5, length=6)
    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    with_gradients(compiled, *first)
    sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(as_module(function), first, dynamic_shapes=((sizes, None),)).module()
    arguments = operands(batch=3, length=7)
    with torch.compiler.set_stance("fail_on_recompile"):
        for traced in compiled, exported:
            torch.testing.assert_close(
                with_gradients(traced, *arguments), with_gradients(function, *arguments)
            )


def test_the_number_of_keys_may_depend_on_data():
    def function(x, chosen):
        keys = x[:, :, chosen]
        return sdpa(keys, keys, keys, keys[:, :1, None, :, 0])

    arguments = operands()[0].transpose(1, 2), torch.tensor([True, False, True, True])
    exported = torch.export.export(as_module(function), arguments).module()
    torch.testing.assert_close(exported(*arguments), function(*arguments))


def test_a_compiled_call_takes_dropout_and_a_causal_bias_object():
    def function(x):
        out, lse, signed = flash_attn.flash_attn_func(x, x, x, 0.5, return_attn_probs=True)
        return sdpa(x[:, :2].transpose(1, 2), *[out.transpose(1, 2)] * 2, LOWER_RIGHT, 0.5), lse, signed

    x, results = operands()[0], []
    for each in function, torch.compile(function, backend="aot_eager", fullgraph=True):
        torch.manual_seed(0)
        results.append(each(x))
    torch.testing.assert_close(*results)


def test_a_traced_decode_step_appends_to_the_cache():
    def step(k_cache, v_cache, qkv, rotary, lengths):
        return flash_attn.flash_attn_with_kvcache(
            qkv[0], k_cache, v_cache, *qkv[1:], *rotary, lengths, cache_leftpad=lengths // 2
        )

    def run(function, lengths):
        own = [cache.clone() for cache in caches]
        return function(*own, *others, torch.tensor(lengths)), own

    caches, others = torch.randn(2, 2, 9, 2, 8), (torch.randn(3, 2, 2, 2, 8), torch.randn(2, 12, 4))
    exported = torch.export.export(as_module(step), (*caches.clone(), *others, torch.tensor([1, 1]))).module()
    for traced in exported, torch.compile(step, backend="aot_eager", fullgraph=True):
        torch.testing.assert_close(run(traced, [3, 7]), run(step, [3, 7]))
        with pytest.raises(RuntimeError, match="out of bounds"):
            run(traced, [8, 0])


def test_importing_the_interfaces_leaves_pytorch_alone():
    code = """if True:
        import sys, torch, attnkit, attnkit.flash_attn
        assert "attnkit" not in torch._C._dispatch_dump("aten::scaled_dot_product_attention")
        assert not {"attnkit._sdpa.dispatch", "torch._dynamo"} & sys.modules.keys()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
