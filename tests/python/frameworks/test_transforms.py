"""torch.func, torch.export and torch.compile give what plain calls and plain autograd give."""

import functools

import pytest
import torch
from bad_calls import good_call
from drawing import Draw, same_bits
from entry_points import as_tuple
from recorder import Recorder
from tiny_models import VOCABULARY, left_padded, tiny_pair
from torch.func import functional_call, grad, jacrev, vmap
from training_cases import FLOYD_OPERANDS, results_and_gradients

import attnkit
from attnkit import reference
from attnkit.floydnet import pivotal_attention

OPERANDS = {
    "attention": ("query", "key", "value", "mask", "sinks"),
    "floyd_attention": (*FLOYD_OPERANDS, "mask"),
}
OPERANDS["merge_attention"] = ("out_a", "lse_a", "out_b", "lse_b")
each_operator = pytest.mark.parametrize("name", OPERANDS)
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


def shapes_of(name, batch=2, size=5):
    if name == "merge_attention":
        return dict(zip(OPERANDS[name], [(batch, size, 4), (batch, size)] * 2, strict=True))
    if name == "floyd_attention":
        return dict.fromkeys(FLOYD_OPERANDS, (batch, 2, size, size, 4)) | {"mask": (batch, 1, size, 1, size)}
    keys = (batch, size + 2, 2, 4)
    return {"query": (batch, size, 4, 4), "key": keys, "value": keys, "mask": (batch, 1, size, size + 2)}


def random_call(name, **sizes):
    return {key: torch.randn(shape) for key, shape in shapes_of(name, **sizes).items()}


def draw_shapes_and_options(draw, name):
    """They cover each reason for which samples can or cannot share a call."""
    batch = draw.choice((1, 2))
    shapes, options = shapes_of(name, batch), {}
    if name != "merge_attention":
        shapes["mask"] = shapes["mask"][draw.choice((0, 0, 1, 3)) :]
    if name == "attention":
        options = {"causal": draw.sometimes(), "return_lse": draw.sometimes()}
        if draw.sometimes():
            shapes["sinks"] = (4,)
        if draw.sometimes():
            shapes["alibi_slopes"] = draw.choice(((4,), (batch, 4)))
        if draw.sometimes(0.2):
            options |= {"dropout": 0.3, "seed": 7}
        if draw.sometimes(0.2):
            for key, starts in ("query", "cu_seqlens_q"), ("key", "cu_seqlens_k"), ("value", "cu_seqlens_k"):
                _, length, *row = shapes[key]
                shapes[key], options[starts] = (batch * length, *row), torch.arange(batch + 1) * length
    return shapes, options


def loss_of(function, **options):
    """Takes the operands that are differentiated and the others, and also returns the results."""

    def loss(tracked, others):
        results = as_tuple(function(**tracked, **others, **options))
        return sum(x.sin().sum() for x in results), results

    return loss


@each_operator
def test_vmap_and_grad_in_either_order_match_fp64_sample_by_sample(name, seeds):
    for seed in seeds(40 if name == "attention" else 10):
        draw, count = Draw(seed), 3
        shapes, options = draw_shapes_and_options(draw, name)
        axes = {key: draw.choice((None, 0, -1)) for key in shapes} | {draw.choice(list(shapes)): 1}
        call = {
            key: torch.randn(shape) if axes[key] is None else torch.randn(count, *shape).movedim(0, axes[key])
            for key, shape in shapes.items()
        }
        names = draw.sample([key for key in shapes if key in OPERANDS[name]], 3)

        def split(values, names=names):
            return {k: values[k] for k in names}, {k: x for k, x in values.items() if k not in names}

        exact, ours = (loss_of(getattr(module, name), **options) for module in (reference, attnkit))
        wanted = []
        for index in range(count):
            sample = {
                k: (x if axes[k] is None else x.select(axes[k], index)).double() for k, x in call.items()
            }
            tracked, others = split(sample)
            value, results = exact({k: x.requires_grad_() for k, x in tracked.items()}, others)
            wanted.append([*torch.autograd.grad(value, list(tracked.values())), *results])
        wanted = [torch.stack(parts).float() for parts in zip(*wanted, strict=True)]

        by_sample, results = vmap(grad(ours, has_aux=True), split(axes))(*split(call))
        assert_close([*by_sample.values(), *results], wanted, msg=lambda m, seed=seed: f"seed {seed}: {m}")
        mapped = vmap(ours, split(axes))
        total = grad(lambda *arguments, mapped=mapped: mapped(*arguments)[0].sum())(*split(call))
        for key, parts in zip(names, wanted, strict=False):
            assert_close(total[key], parts.sum(0) if axes[key] is None else parts.movedim(0, axes[key]))


@each_operator
def test_jacobians_match_fp64(name):
    call = random_call(name, size=2)

    def of(module):
        return lambda *operands: as_tuple(getattr(module, name)(**dict(zip(call, operands, strict=True))))[0]

    operands = tuple(call.values())
    wanted = torch.autograd.functional.jacobian(of(reference), tuple(x.double() for x in operands))
    assert_close(jacrev(of(attnkit), tuple(range(len(call))))(*operands), wanted, check_dtype=False)
    # This is is_grads_batched, which uses PyTorch's older vmap.
    batched = torch.autograd.functional.jacobian(of(attnkit), operands, vectorize=True)
    assert_close(batched, wanted, check_dtype=False)


@each_operator
def test_samples_share_one_call_and_there_may_be_none(name):
    def attend(call):
        return as_tuple(getattr(attnkit, name)(**call))[0]

    for count in 3, 0:
        samples = {key: torch.randn(count, *shape) for key, shape in shapes_of(name).items()}
        with Recorder() as recorder:
            gradients = vmap(grad(lambda call: attend(call).sum()))(samples)
        assert len(recorder.calls) == (1 if name == "merge_attention" else 2)
        assert all(gradients[key].shape == x.shape for key, x in samples.items())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("paged_attention", {}),
        ("paged_attention", {"window": 3, "return_lse": True}),
        ("sparse_attention", {"return_lse": True}),
        ("lightning_indexer", {"top_k": 3, "return_scores": True}),
    ],
)
def test_vmap_of_a_serving_operator(name, options):
    call, function = good_call(name) | options, getattr(attnkit, name)
    call.pop("out", None)
    call["plan"] = attnkit.plan(function, **call)

    def attend(query, key_cache):
        return as_tuple(function(**call | {"query": query, "key_cache": key_cache}))

    queries, caches = torch.randn(3, 2, 4, 16), torch.randn(3, 4, 8, 2, 16)
    wanted = [torch.stack(parts) for parts in zip(*map(attend, queries, caches), strict=True)]
    assert all(map(same_bits, vmap(attend, (1, 0))(queries.transpose(0, 1), caches), wanted))
    assert [x.shape for x in vmap(attend)(queries[:0], caches[:0])] == [x[:0].shape for x in wanted]


def test_vmap_refuses_an_operator_that_writes():
    call = good_call("write_kv_cache")
    with pytest.raises(RuntimeError, match="attnkit::write_kv_cache"):
        vmap(lambda key: attnkit.write_kv_cache(**call | {"key": key}) or key)(torch.randn(2, 3, 2, 16))


def dropping(name):
    """A function of the values that is linear in them, and some values."""
    if name == "attention":
        query, key, value, _ = random_call(name).values()
        return functools.partial(attnkit.attention, query, key, dropout=0.5), value
    query, key, _, _, value, _ = random_call("floyd_attention").values()
    return lambda value: pivotal_attention(query, key, key, value, value, dropout=0.5), value


@pytest.mark.parametrize("name", ["attention", "floyd_attention"])
def test_dropout_follows_vmaps_randomness_and_the_backward_pass_replays_it(name):
    attend, value = dropping(name)
    values = value.expand(3, *value.shape)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend)(values)
    for randomness, distinct in ("same", 1), ("different", 3):
        step = torch.func.grad_and_value(lambda value: attend(value).sum())
        gradients, sums = vmap(step, randomness=randomness)(values)
        assert len(sums.unique()) == distinct
        assert_close((gradients * values).flatten(1).sum(1), sums)


@pytest.mark.parametrize("name", ["attention", "floyd_attention"])
def test_compiled_and_checkpointed_dropout(name):
    attend, value = dropping(name)
    checkpointed = functools.partial(torch.utils.checkpoint.checkpoint, attend, use_reentrant=False)

    def step(function):
        torch.manual_seed(3)
        return results_and_gradients(lambda value: function(value), {"value": value}, ["value"])

    compiled = torch.compile(lambda value: checkpointed(value), fullgraph=True, backend="aot_eager")
    assert not torch.equal(compiled(value.requires_grad_()), compiled(value))
    for function in compiled, checkpointed:
        torch.testing.assert_close(step(function), step(attend), rtol=0, atol=0)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, call):
        return self.function(**call)


@pytest.mark.parametrize("name", ["attention", "floyd_attention"])
def test_a_module_exported_for_inference_trains_with_the_same_bits_at_another_size(name):
    def call_of(**sizes):
        return {key: x.bfloat16() for key, x in random_call(name, **sizes).items()}

    function, example = getattr(attnkit, name), call_of()
    dynamic = {key: [torch.export.Dim.AUTO] * x.ndim for key, x in example.items()}
    exported = torch.export.export(Calling(function), (example,), dynamic_shapes=(dynamic,)).module()
    call = call_of(batch=3, size=9)
    ours, wanted = (results_and_gradients(f, call, call) for f in (lambda **call: exported(call), function))
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0)


def test_one_compiled_graph_serves_any_leading_axes_lengths_and_seed():
    def attend(query, key, mask, seed):
        return attnkit.attention(
            query, key, key, mask=mask, dropout=0.2, seed=seed, lookahead=1, top_left=True
        )

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (outer, inner, tokens) in enumerate([(3, 5, 7), (6, 3, 9)]):
        shapes = {"query": (outer, inner, tokens, 2, 8), "key": (outer, 1, tokens, 2, 8)}
        shapes["mask"] = (inner, 1, tokens, tokens)
        call = {key: torch.randn(shape).bfloat16() for key, shape in shapes.items()} | {"seed": 2**60 + index}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(*(results_and_gradients(f, call, shapes) for f in (compiled, attend)))


def test_compiled_autograd_traces_the_backward_pass():
    def step(call):
        attnkit.attention(**call).sin().sum().backward()

    call = {key: x.requires_grad_() for key, x in random_call("attention").items()}
    twin = {key: x.detach().requires_grad_() for key, x in call.items()}
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(step, backend="eager")(call)
    step(twin)
    assert all(same_bits(call[key].grad, twin[key].grad) for key in call)


def test_gradients_by_sample_compile():
    samples = {key: torch.randn(3, *shape) for key, shape in shapes_of("attention").items()}
    by_sample = vmap(grad(lambda call: attnkit.attention(**call).sin().sum()))
    assert_close(torch.compile(by_sample, fullgraph=True, backend="aot_eager")(samples), by_sample(samples))


@pytest.mark.parametrize("padded", [False, True])
def test_gradients_by_sample_of_an_enabled_model(padded):
    stock, ours = tiny_pair()
    inputs = left_padded(6, 4, 5) if padded else {"input_ids": torch.randint(VOCABULARY, (3, 6))}
    weights = {name: x.detach() for name, x in stock.named_parameters()}

    def loss(model, weights, sample):
        logits = functional_call(model, weights, (), {key: x[None] for key, x in sample.items()}).logits
        return logits[0, -1].logsumexp(0)

    by_sample = vmap(grad(functools.partial(loss, ours)), (None, 0))(weights, inputs)
    for index in range(3):
        wanted = grad(functools.partial(loss, stock))(weights, {key: x[index] for key, x in inputs.items()})
        assert_close({name: x[index] for name, x in by_sample.items()}, wanted)
