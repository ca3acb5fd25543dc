"""The gradient of the indexer's scores, against autograd in fp64."""

import pytest
import torch
from attention_cases import kv_heads_of
from drawing import Draw
from entry_points import draw_indexer
from error_bounds import assert_within

import attnkit
from attnkit._ops import indexer_gradient


def exact_gradients(call, chosen, pull):
    """For the query, the weights and the cache's rows; and the sums of their terms' sizes."""
    cache = call["key_cache"]
    shapes = call["query"].shape, call["weights"].shape, (*cache.shape[:3], call["query"].shape[2])
    exact, sizes = ([torch.zeros(shape, dtype=torch.float64) for shape in shapes] for _ in range(2))
    for head in kv_heads_of(call | {"value_cache": cache, "value_scale": call.get("key_scale")}):
        (pages, slots), kv_head, _ = head.location
        own, own_pull = (x[head.index[0][:, 0], kv_head] for x in (chosen, pull))
        by_key = (
            torch.zeros(len(own), len(head.keys) + 1).double().scatter_(1, own.long() + 1, own_pull.double())
        )
        operands = [head.query, call["weights"][head.index].double(), head.keys]
        is_active = head.query @ head.keys.T > 0
        for results, size in (exact, torch.clone), (sizes, torch.abs):
            query, weights, keys = leaves = [size(x).requires_grad_() for x in operands]
            scores = ((query @ keys.T) * is_active * weights[..., None]).sum(1)
            found = torch.autograd.grad(scores, leaves, size(by_key[:, 1:]))
            results[0][head.index], results[1][head.index] = found[:2]
            results[2][pages, slots, kv_head % cache.shape[2]] += found[2]
    return exact, sizes


def test_every_layout_and_format(seeds, monkeypatch):
    monkeypatch.setattr(indexer_gradient, "_NUMBERS_AT_ONCE", 30_000)
    for seed in seeds(120):
        call = draw_indexer(Draw(seed)) | {"return_scores": True}
        # Whole numbers and powers of two keep the products exact, and so on the right side of ReLU's kink.
        call["query"] = call["query"].round()
        if call.get("key_scale") is not None:
            call["key_scale"] = torch.as_tensor(call["key_scale"]).abs().log2().round().exp2()
        names = ["query", "weights"]
        if call["key_cache"].itemsize > 1:
            call["key_cache"] = (call["key_cache"] * 4).round()
            names.append("key_cache")
        leaves = {name: call[name].clone().requires_grad_() for name in names}
        chosen, scores = attnkit.lightning_indexer(**call | leaves)
        assert not chosen.requires_grad
        pull = torch.randn(scores.shape).masked_fill(chosen < 0, torch.nan)
        found = torch.autograd.grad(scores, list(leaves.values()), pull)
        exact, sizes = exact_gradients(call, chosen, pull.nan_to_num())
        terms = call["query"].shape[2] + max(call["top_k"], call["query"].shape[:2].numel()) + 4
        for name, got, wanted, size in zip(names, found, exact, sizes, strict=False):
            assert_within(got.reshape(wanted.shape), wanted, terms * 2**-24 * size, f"seed {seed}, {name}")


def scores_of(query, keys, **options):
    tables, weights = (torch.tensor([[1, 0]]), torch.tensor([7])), torch.tensor([[0.5, -2]])
    return attnkit.lightning_indexer(query, keys, weights, *tables, top_k=3, return_scores=True, **options)[1]


def test_it_is_the_same_under_transforms_and_the_compiler():
    queries, keys = torch.randn(2, 1, 2, 8), torch.randn(2, 4, 1, 8)

    def total(query):
        return scores_of(query, keys).square().sum()

    def by_backward(function, query):
        leaf = query.clone().requires_grad_()
        return torch.autograd.grad(function(leaf), leaf)[0]

    wanted = torch.stack([by_backward(total, query) for query in queries])
    assert wanted.any()
    torch.testing.assert_close(torch.vmap(torch.func.grad(total))(queries), wanted)
    compiled = torch.compile(total, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(by_backward(compiled, queries[0]), wanted[0])


def test_a_quantised_cache_gets_none():
    scale, codes = torch.ones((), requires_grad=True), torch.ones(2, 4, 1, 8, dtype=torch.int8)
    scores = scores_of(torch.randn(1, 2, 8), codes, key_scale=scale)
    with pytest.raises(RuntimeError, match="lightning_indexer's quantised cache has no gradient"):
        scores.sum().backward()
