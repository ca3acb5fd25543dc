"""What every rank of a group checks of ring attention. They all draw the same values."""

import itertools
from functools import partial

import pytest
import torch
import torch.distributed as dist
from attention_cases import largest_error
from drawing import FLOATS, Draw, same_bits
from error_bounds import assert_within, dense_bounds
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from training_cases import results_and_gradients, upstream_gradients

import attnkit
from attnkit import reference
from attnkit.distributed import ring_attention, shard, unshard

OPERANDS = ("query", "key", "value")


def operands(tokens, dtype=torch.float32):
    shapes = (4, 24), (2, 24), (2, 40)
    return {
        name: torch.randn(2, tokens, *shape).to(dtype) for name, shape in zip(OPERANDS, shapes, strict=True)
    }


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def in_shards(query, key, value, *, group=None, lay_out=lambda x: x, **options):
    """Attention from whole sequences to whole sequences. A rank gets the gradients of its own tokens."""
    starts = [options.get(f"cu_seqlens_{side}") for side in "qkk"]
    shards = (
        lay_out(shard(x, group, cu_seqlens=s)) for x, s in zip((query, key, value), starts, strict=True)
    )
    return unshard(lay_out(ring_attention(*shards, **options, group=group)), group, cu_seqlens=starts[0])


def check_batches(group):
    size = dist.get_world_size(group)
    for chunk, dtype in (1, torch.float32), (35, torch.float32), (17, torch.bfloat16), (8, torch.float16):
        for options in {"causal": True}, {"scale": 0.4}:
            call = operands(2 * size * chunk, dtype) | options
            ours = results_and_gradients(in_shards, call | {"group": group}, OPERANDS)
            alone = results_and_gradients(attnkit.attention, call, OPERANDS)
            exact = results_and_gradients(reference.attention, call, OPERANDS, torch.Tensor.double)
            bounds = dense_bounds(call, *upstream_gradients([exact["out"]]))
            for name in ours:
                mine, single, wanted = (shard(results[name], group) for results in (ours, alone, exact))
                last_place = torch.finfo(dtype).eps * float(exact[name].abs().max())
                assert mine.dtype == dtype
                assert_within(mine, wanted, shard(bounds[name], group), name)
                assert largest_error(mine, wanted) <= 2 * largest_error(single, wanted) + 4 * last_place, name


def draw_packed(draw, size):
    """Sequences that are empty, shorter than the ring, about as long, and longer than a tile on each rank."""

    def lengths(count):
        return [draw.randint(0, draw.choice((0, size, 4 * size, 70 * size))) for _ in range(count)]

    causal, dtype = draw.sometimes(0.6), draw.choice(FLOATS)
    queries = lengths(draw.choice((1, 3, 3, 6, 6)))
    keys = queries if causal or draw.sometimes() else lengths(len(queries))
    shapes = (sum(queries), 4, 24), (sum(keys), 2, 24), (sum(keys), 2, 16)
    call = {name: torch.randn(shape).to(dtype) for name, shape in zip(OPERANDS, shapes, strict=True)}
    call |= {
        "cu_seqlens_q": draw.indices(cumulative(queries)),
        "cu_seqlens_k": draw.indices(cumulative(keys)),
    }
    return call | {"causal": causal} | ({"scale": 0.4} if draw.sometimes() else {})


def check_packed(group, seeds):
    size = dist.get_world_size(group)
    for seed in seeds:
        draw = Draw(100 * size + seed)
        call = draw_packed(draw, size)
        layouts = Draw(1000 * seed + dist.get_rank())  # each rank has its own
        ours = results_and_gradients(in_shards, call | {"group": group, "lay_out": layouts.view}, OPERANDS)
        exact = results_and_gradients(reference.attention, call, OPERANDS, torch.Tensor.double)
        bounds = dense_bounds(call, *upstream_gradients([exact["out"]]))
        assert_within(ours.pop("out"), exact["out"], bounds["out"], f"seed {seed}, out")
        for name in OPERANDS:
            starts = call["cu_seqlens_q" if name == "query" else "cu_seqlens_k"]
            own = [shard(results[name], group, cu_seqlens=starts) for results in (ours, exact, bounds)]
            assert own[0].dtype == call[name].dtype
            assert_within(*own, f"seed {seed}, {name}")


def check_offsets(group):
    """From an output rounded to bf16, this dq would be 6.3125. Two ranks hold a key each, the rest none."""
    query, key, value = (torch.tensor(x).bfloat16()[:, None, None] for x in ([0], [100, 101], [20, 20.125]))
    starts = {"cu_seqlens_q": cumulative([1]), "cu_seqlens_k": cumulative([2])}
    in_shards(query.requires_grad_(), key, value, **starts, group=group).sum().backward()
    assert query.grad.item() == (0.03125 if dist.get_rank(group) == 0 else 0)


def check_layouts_and_dtypes(group):
    """torch.cat keeps a channels-last layout, gloo lacks most of these dtypes, and a view may negate."""
    rank = dist.get_rank(group)
    shards = [(torch.randn(1, 2, 16, 8) + rank).permute(0, 3, 1, 2) for _ in OPERANDS]
    call = dict(zip(OPERANDS, shards, strict=True)) | {"causal": True, "group": group}
    strided = results_and_gradients(ring_attention, call, OPERANDS)
    dense = results_and_gradients(ring_attention, call, OPERANDS, torch.Tensor.contiguous)
    torch.testing.assert_close(strided, dense)
    size = dist.get_world_size(group)
    starts, whole = cumulative([size + 1, 0, 1, size - 2]), 100 * torch.rand(2 * size, 3)
    for dtype in torch.int16, torch.uint16, torch.bool, torch.float8_e4m3fn, torch.complex64:
        x = whole.to(dtype)
        assert same_bits(unshard(shard(x, group, cu_seqlens=starts), group, cu_seqlens=starts), x)
        assert same_bits(unshard(shard(x.T, group), group), x.T)
    own = shard(whole.T, group).contiguous()
    assert torch.equal(unshard(torch._neg_view(own) if rank else -own, group), -whole.T)


def check_transforms(group):
    """A checkpoint's backward pass holds a forward pass, with its own messages."""
    call = operands(4) | {"causal": True, "group": group}
    plain = results_and_gradients(ring_attention, call, OPERANDS)
    compiled = torch.compile(ring_attention, backend="eager")
    for function in partial(checkpoint, ring_attention, use_reentrant=False), compiled:
        again = results_and_gradients(function, call, OPERANDS)
        assert all(same_bits(plain[name], again[name]) for name in plain)

    query, key = call["query"].requires_grad_(), call["key"].requires_grad_()
    (gradient,) = torch.autograd.grad(ring_attention(**call).sum(), query, create_graph=True)
    with pytest.raises(RuntimeError, match="ring_attention_grad has no gradient"):
        torch.autograd.grad(gradient.sum(), key)
    with pytest.raises(ValueError, match="scale requires grad"):
        ring_attention(**call, scale=torch.ones((), requires_grad=True))
    with pytest.raises(RuntimeError, match="functorch"):
        torch.func.grad(lambda x: ring_attention(**call | {"value": x}).sum())(call["value"])
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ring_attention(**call | {"key": forward_ad.make_dual(key, key)})
