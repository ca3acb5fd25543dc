"""Random calls of the training operators, and how a result and its gradients are judged."""

import math

import torch
from attention_cases import allowed_error, largest_error
from dense_cases import batches_of, joined
from drawing import FLOATS, Draw
from error_bounds import assert_within, luck_of_result, luck_over_few_rows

FLOYD_OPERANDS = ("query", "key1", "value1", "key2", "value2")


def draw_mask(draw, shape, dtype):
    """The mask is boolean or additive, is broadcast along some axes, and at times hides whole rows."""
    shape = [1 if draw.sometimes(0.4) else size for size in shape][draw.choice((0, 0, 1, 3)) :]
    visible = torch.rand(shape) < draw.choice((0.1, 0.7, 0.9))
    if draw.sometimes(0.5):
        return draw.view(visible)
    return draw.parameter(torch.randn(shape).masked_fill(~visible, -math.inf), dtype)


def draw_options(draw, score_shape, dtype):
    options = {"mask": draw_mask(draw, score_shape, dtype)} if draw.sometimes(0.5) else {}
    if draw.sometimes():
        options["softcap"] = draw.choice((1.5, 20.0))
    if draw.sometimes():
        options["scale"] = draw.choice((-0.1, 0.05, 0.3))
    return options


def operands_for(seed, operands):
    """A float mask takes another path if it needs a gradient, so it does only for every other seed."""
    return [name for name in operands if name != "mask"] + ["mask"] * (seed % 2)


def draw_floyd(seed, sizes=None):
    draw = Draw(seed)
    dtype = draw.choice(FLOATS)
    n, m, k = sizes or draw.sample([draw.randint(2, top) for top in (9, 70, 150)], 3)
    batch, heads = (1, 1) if sizes else (draw.randint(1, 2), draw.randint(1, 2))
    size = draw.choice((3, 8, 16, 32, 40, 64, 96))
    shapes = dict(zip(FLOYD_OPERANDS, [(n, m), (n, k), (n, k), (k, m), (k, m)], strict=True))
    call = {name: torch.randn(batch, heads, *shape, size) for name, shape in shapes.items()}
    call["query"] *= draw.choice((0.5, 3))
    return {name: draw.view(x.to(dtype)) for name, x in call.items()} | draw_options(
        draw, (batch, heads, n, m, k), dtype
    )


def unfused_weights(scores, softcap=None, mask=None, sinks=None):
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    if mask is not None:
        scores = (
            scores.masked_fill(~mask, -math.inf)
            if mask.dtype == torch.bool
            else scores + mask.to(scores.dtype)
        )
    keys = scores.shape[-1]
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    blind = scores.isneginf().all(-1)
    scores = scores.masked_fill(blind[..., None], 0)
    return scores.softmax(-1)[..., :keys] * ~blind[..., None], scores.logsumexp(-1).masked_fill(
        blind, -math.inf
    )


def matmul(a, b):
    """Rounds as a @ b does, which for 16-bit dtypes is very slow on some CPUs."""
    return a @ b if a.itemsize > 2 else (a.float() @ b.float()).to(a.dtype)


def unfused_floyd(query, key1, value1, key2, value2, *, scale=None, gains=1, **options):
    query = query * (scale or (2 * query.shape[-1]) ** -0.5)
    scores = matmul(query, key1.mT) + matmul(query.transpose(2, 3), key2.permute(0, 1, 3, 4, 2)).transpose(
        2, 3
    )
    weights = (unfused_weights(scores, **options)[0] * gains).to(query.dtype)
    return matmul(weights, value1) + matmul(weights.transpose(2, 3), value2.transpose(2, 3)).transpose(2, 3)


def unfused_dense(**call):
    """Each step as one PyTorch call in the query's dtype."""
    query, results = call["query"], []
    scale = query.shape[-1] ** -0.5 if call.get("scale") is None else call["scale"]
    for batch in batches_of(call):
        q, k, v = (x.transpose(1, 2) for x in (batch.query, batch.key, batch.value))
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        mask = batch.mask + batch.alibi
        weights, lse = unfused_weights(matmul(q, k.mT) * scale, call.get("softcap"), mask, call.get("sinks"))
        results.append((matmul(weights * batch.gains.to(q.dtype), v).transpose(1, 2), lse.transpose(1, 2)))
    out, lse = (joined(call, parts) for parts in zip(*results, strict=True))
    return (out, lse) if call.get("return_lse") else out


def upstream_gradients(results):
    """Draws a gradient for each result from a fixed seed, in values that every dtype holds."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(x.shape, generator=generator) * 16).round().to(x.dtype) / 16 for x in results]


def results_and_gradients(function, call, operands, convert=lambda x: x, upstream=None):
    """The results, as `out` and `lse`, and each float operand's gradient under its own name."""
    names = [name for name in operands if name in call and call[name].is_floating_point()]
    leaves = {name: convert(call[name]).detach().requires_grad_() for name in names}
    results = function(**call | leaves)
    results = [results] if torch.is_tensor(results) else results
    upstream = upstream or upstream_gradients(results)
    gradients = torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)
    named = dict(zip(("out", "lse"), results, strict=False)) | dict(zip(leaves, gradients, strict=True))
    return {name: x.detach() for name, x in named.items()}


def exact_and_bounds(exact_function, bounds_of, call, operands):
    exact = results_and_gradients(exact_function, call, operands, torch.Tensor.double)
    return exact, bounds_of(call, *upstream_gradients([exact[n] for n in ("out", "lse") if n in exact]))


def assert_all_within(ours, exact, bounds, label):
    assert ours.keys() == exact.keys(), label
    for name, result in ours.items():
        assert_within(result, exact[name], bounds[name], f"{label}, {name}")


def assert_within_bounds(function, exact_function, bounds_of, call, operands, label):
    """Holds every element of the results and the gradients to its own bound."""
    ours = results_and_gradients(function, call, operands)
    exact, bounds = exact_and_bounds(exact_function, bounds_of, call, operands)
    assert_all_within(ours, exact, bounds, label)
    return ours, exact, bounds


def assert_near_unfused(ours, unfused, exact, bounds, label):
    for name, result in ours.items():
        dtype = max(result.dtype, ours["out"].dtype, key=lambda dtype: torch.finfo(dtype).eps)
        allowed = allowed_error(unfused[name].to(dtype), exact[name])
        if name in ("out", "lse"):
            allowed += luck_of_result(name, dtype, exact["out"], bounds[name])
        elif exact[name].any():
            allowed += luck_over_few_rows(exact["out"], bounds[name])
        else:
            continue  # PyTorch gets this 0 exactly, but a fused backward pass sums dO . V and dO . O apart
        assert largest_error(result, exact[name]) <= allowed, (label, name)


def assert_accurate(function, exact_function, unfused, bounds_of, call, operands, label):
    """Beside each element's bound, the largest error has to be near that of unfused PyTorch."""
    ours, exact, bounds = assert_within_bounds(function, exact_function, bounds_of, call, operands, label)
    assert_near_unfused(ours, results_and_gradients(unfused, call, operands), exact, bounds, label)
