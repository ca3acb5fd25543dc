"""What CANN's operators compute and refuse, by torch_npu's names."""

import itertools
import math

import numpy as np
import pytest
import torch
from atb_cases import int32
from cann_cases import FLT_MAX, floyd_call, indexer_call, ring_call, rope_call
from drawing import same_bits
from error_bounds import assert_within, floyd_bounds
from training_cases import FLOYD_OPERANDS

from attnkit import ascend

# Some of these small calls are past limits that only a strict check refuses.
pytestmark = pytest.mark.filterwarnings("ignore:an NPU would refuse")


def check_rope(results, call, slots, offsets):
    heads = call["x"].double().reshape(len(slots), 7, 32)
    cos, sin = (call[name].double().reshape(-1, 1, 32) for name in ("cos", "sin"))
    rotated = heads * cos + torch.cat([-heads[..., 16:], heads[..., :16]], -1) * sin
    for result, exact in zip(results, (rotated[:, :3], rotated[:, 3:5], heads[:, 5:]), strict=False):
        torch.testing.assert_close(result, exact.to(result.dtype).view(*call["x"].shape[:-1], -1, 32))
    for side, rows, cache, offset in zip("kv", results[1:3], results[3:], offsets, strict=True):
        assert cache is call[f"{side}_cache"]
        codes = (rows.float().view(-1, 64) / call[f"scale_{side}"] + offset).round().clamp(-128, 127)
        wanted = torch.full((27, 64), 99.0)
        wanted[slots[slots >= 0]] = codes[slots >= 0]
        assert torch.equal(cache.view(27, 64).float(), wanted)


@pytest.mark.parametrize("tokens", [1, 3])
def test_rope_quant_kvcache(isa, tokens):
    call = rope_call(tokens=tokens)
    scale, offset = call["scale_k"][:32], torch.randint(-9, 9, (32,), dtype=torch.int32)
    call["scale_k"] = call["scale_v"] = scale.repeat(2)
    inputs = (call["x"], call["cos"], call["sin"], scale, offset, call["k_cache"], call["v_cache"])
    results = ascend.rope_quant_kvcache(*inputs, call["indices"][:, None], size_splits=call["size_splits"])
    slots = (int32([4, 9, 24])[:, None] + torch.arange(tokens)).flatten()
    check_rope(results, call, slots, [offset.repeat(2)] * 2)


@pytest.mark.parametrize("form", ["contiguous", "page", "flat", "one offset"])
def test_npu_rope_quant_kvcache(isa, form):
    call = rope_call(tokens=2 if form == "page" else 1, dtype=torch.bfloat16) | {"kv_output": True}
    slots, offsets = int32([4, 9, 24]), torch.randn(2, 64) * 5
    call |= {"offset_k": offsets[0], "offset_v": offsets[1]}
    if form == "page":
        slots = int32([26, 3, -1, 0, 11, 12])
        call |= {"indices": slots, "cache_mode": "page"}
    elif form == "flat":
        call["x"] = call["x"][:, 0]
    elif form == "one offset":
        call["offset_v"], offsets = None, (0, 0)
    check_rope(ascend.npu_rope_quant_kvcache(**call), call, slots, offsets)
    assert [x.shape for x in ascend.npu_rope_quant_kvcache(**call | {"kv_output": False})[1:3]] == [(0,)] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("layout", "softmax_layout"), [("SBH", "TND"), ("TND", "TND"), ("TND", ""), ("TND", "SBH")]
)
def test_ring_attention_update(isa, layout, softmax_layout, dtype):
    call = ring_call(layout, softmax_layout, dtype)
    if layout == "SBH":
        rows = [(b * 3 + n) * 5 + s for s, b, n in itertools.product(range(5), range(2), range(3))]
    elif softmax_layout == "TND":
        rows = list(range(30))
    else:
        spans = itertools.pairwise([0, 3, 10])
        rows = [a * 3 + n * (z - a) + t - a for a, z in spans for t in range(a, z) for n in range(3)]
    largest = torch.maximum(call["prev_softmax_max"], call["cur_softmax_max"])
    weights = {
        s: call[f"{s}_softmax_sum"] * (call[f"{s}_softmax_max"].double() - largest).exp()
        for s in ("prev", "cur")
    }
    total = sum(weights.values())
    exact = sum(
        call[f"{s}_attn_out"].view(30, 20) * (w / total).view(30, 8)[rows, :1] for s, w in weights.items()
    )
    wanted = (exact.to(dtype).view_as(call["prev_attn_out"]), largest, total.float())
    torch.testing.assert_close(ascend.npu_ring_attention_update(**call), wanted)


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize(
    "lengths", [((3, 0, 5), (40, 9, 2)), ((5, 5, 5), (48, 48, 48)), ((1, 2, 1), (0, 20, 1))]
)
@pytest.mark.parametrize(
    "layouts", [("BSND", "BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("TND", "PA_BSND")]
)
def test_lightning_indexer(layouts, lengths, mode):
    call, own = indexer_call(*layouts, *lengths)
    if layouts[1] == "BSND" and min(lengths[1]) == 48:
        del call["actual_seq_lengths_query"], call["actual_seq_lengths_key"]
    positions, values = [], []
    for query, weights, keys in own:
        for i in range(5 if layouts[0] == "BSND" else len(query)):
            visible = len(keys) if mode == 0 else max(len(keys) - len(query) + i + 1, 0)
            scores = (
                [] if i >= len(query) else weights[i].double() @ (query[i].double() @ keys.double().T).relu()
            )
            best = sorted((-float(score), j) for j, score in enumerate(scores[:visible]))
            best = (best + [(math.inf, -1)] * 12)[:12]
            positions.append([j for _, j in best])
            values.append([-score for score, _ in best])
    shape, with_values = (*call["weights"].shape[:-1], 1, 12), layouts[1] != "PA_BSND"
    wanted = (
        int32(positions).view(shape),
        torch.tensor(values).half().view(shape) if with_values else torch.empty(0).half(),
    )
    results = ascend.npu_lightning_indexer(**call, sparse_mode=mode, return_value=with_values)
    torch.testing.assert_close(results, wanted, rtol=0, atol=0)
    arrays = {name: x.numpy() if isinstance(x, torch.Tensor) else x for name, x in call.items()}
    assert np.array_equal(ascend.npu_lightning_indexer(**arrays, sparse_mode=mode)[0], wanted[0])


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.uint8])
@pytest.mark.large
def test_floyd_attention_and_its_gradient(isa, mask_dtype):
    call = floyd_call()
    q, k1, v1, k2, v2 = (x[0, 0].double() for x in call.values())
    dy = torch.randn_like(call["query_ik"])

    def along_channels(x, first, second):
        return torch.einsum("nmd,nkd->nmk", x, first) + torch.einsum("nmd,kmd->nmk", x, second)

    def along_pivots(x, first, second):
        return torch.einsum("nmk,nkd->nmd", x, first) + torch.einsum("nmk,kmd->nmd", x, second)

    scores, options = 0.2 * along_channels(q, k1, k2), {"scale_value": 0.2}
    if mask_dtype:
        excluded = torch.rand(1, 1, 16, 1, 256) < 0.4
        excluded[0, 0, 3] = True  # a row with nothing left, which gives the plain mean and still a gradient
        scores, options["atten_mask"] = scores.masked_fill(excluded[0, 0], -FLT_MAX), excluded.to(mask_dtype)
    largest = scores.amax(-1, True)
    total = (scores - largest).exp().sum(-1, True)
    p, g = (scores - largest).exp() / total, dy[0, 0].double()
    out = along_pivots(p, v1, v2)
    ds = 0.2 * p * (along_channels(g, v1, v2) - (g * out).sum(-1, True))
    pairs = [torch.einsum(f"nmk,nmd->{axes}d", *x) for axes in ("nk", "km") for x in ((ds, q), (p, g))]

    operands = [x.requires_grad_() for x in call.values()]
    *statistics, result = ascend.npu_fused_floyd_attention(**call, **options)
    for statistic, exact in zip(statistics, (largest, total), strict=True):
        torch.testing.assert_close(statistic[0, 0], exact.float().expand(16, 128, 8), rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        gradients = ascend.npu_fused_floyd_attention_backward(dy, *operands, result, *statistics, **options)
    # In native terms, a row with nothing left has a mask that cancels its scores.
    mask = torch.where(largest == -FLT_MAX, -0.2 * along_channels(q, k1, k2), (scores != -FLT_MAX).log())
    native = dict(zip(FLOYD_OPERANDS, (x.detach() for x in operands), strict=True))
    bounds = floyd_bounds(native | {"scale": 0.2, "mask": mask}, dy, out_is_rounded=True)
    wanted = (out, along_pivots(ds, k1, k2), *pairs)
    for name, x, exact in zip(("out", *FLOYD_OPERANDS), (result, *gradients), wanted, strict=True):
        assert_within(x[0, 0].detach(), exact, bounds[name][0, 0], name)
        torch.testing.assert_close(x[0, 0].double(), exact, rtol=0.005, atol=0.005)
    assert all(map(same_bits, torch.autograd.grad(result, operands, dy), gradients))


def rope(**changes):
    return lambda: ascend.npu_rope_quant_kvcache(**rope_call() | changes)


def ring(layout="SBH", **changes):
    return lambda: ascend.npu_ring_attention_update(**ring_call(layout) | changes)


def indexer(*layouts, heads=64, **changes):
    return lambda: ascend.npu_lightning_indexer(**indexer_call(*layouts, heads=heads)[0] | changes)


def floyd(sizes=(), **changes):
    return lambda: ascend.npu_fused_floyd_attention(**floyd_call(*sizes) | changes)


def zeros(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


def floyd_backward(lanes, dy_size=32):
    statistics = [torch.ones(1, 1, 16, 128, lanes)] * 2
    saved = (zeros(1, 1, 16, 128, 32), *statistics)
    return lambda: ascend.npu_fused_floyd_attention_backward(
        zeros(1, 1, 16, 128, dy_size), *floyd_call().values(), *saved
    )


def all_statistics(*shape):
    return {
        f"{side}_softmax_{name}": torch.ones(shape) for side in ("prev", "cur") for name in ("max", "sum")
    }


PAGED = ("BSND", "PA_BSND")
MATHS = {
    "the caches are not both int8": rope(v_cache=zeros(3, 9, 2, 32)),
    "head size is 0 or odd": rope(
        **dict.fromkeys(("k_cache", "v_cache"), zeros(3, 9, 2, 3, dtype=torch.int8))
    ),
    "three entries": rope(size_splits=[96, 128]),
    "adding up to the width": rope(size_splits=[64, 64, 64]),
    "cos and sin": rope(cos=zeros(3, 1, 2, 32)),
    "a scale or an offset": rope(scale_v=torch.ones(32)),
    "cache_mode": rope(cache_mode="paged"),
    "only static": rope(quant_mode=1),
    "fewer sequences than qkv": rope(
        **dict.fromkeys(("k_cache", "v_cache"), zeros(2, 9, 2, 32, dtype=torch.int8))
    ),
    "one integer for each": rope(indices=int32([1, 2])),
    "leaves its sequence's cache": rope(indices=int32([1, 9, 2])),
    "finite and not zero": rope(scale_k=torch.zeros(64)),
    "input_layout is not": ring(input_layout="BSH"),
    "input_softmax_layout is not": ring(input_softmax_layout="BNSD"),
    "one shape and one float dtype": ring(cur_attn_out=zeros(5, 2, 30)),
    "the four statistics": ring(cur_softmax_sum=zeros(2, 3, 5, 8)),
    "N dividing H": ring(**all_statistics(2, 7, 5, 8)),
    "under TND the statistics": ring("TND", **all_statistics(3, 10, 8)),
    "actual_seq_qlen is missing": ring("TND", actual_seq_qlen=None),
    "does not rise from 0": ring("TND", actual_seq_qlen=torch.tensor([3, 10])),
    "layout_query is not": indexer(layout_key="TND"),
    "sparse_count is below 1": indexer(sparse_count=0),
    "sparse_mode is not": indexer(sparse_mode=1),
    "is empty": indexer(key=zeros(3, 0, 1, 128)),
    "weights does not have": indexer(weights=zeros(3, 5, 8)),
    "differ in D or in B": indexer(key=zeros(2, 48, 1, 128)),
    "are missing": indexer(*PAGED, actual_seq_lengths_key=None),
    "lengths are not integers": indexer(actual_seq_lengths_key=torch.ones(3)),
    "exactly when the keys are paged": indexer(block_table=int32([[0]] * 3)),
    "outside its tensor": indexer(actual_seq_lengths_key=int32([1, 49, 1])),
    "cumulative lengths fall": indexer("TND", "TND", actual_seq_lengths_query=int32([3, 2, 8])),
    "one of the cache's 9 pages": indexer(*PAGED, block_table=int32([[9] * 3] * 3)),
    "keep their defaults": indexer(pre_tokens=5),
    "an axis is empty": floyd((0,)),
    "key1 or value1": floyd(value_ij=zeros(1, 1, 16, 128, 32)),
    "key2 or value2": floyd(key_jk=zeros(1, 1, 128, 256, 32)),
    "not bool or uint8": floyd(atten_mask=zeros(1, 1, 16, 1, 256)),
    "dy or attention_in": floyd_backward(8, 16),
    "softmax_max or softmax_sum": floyd_backward(0),
}
HARDWARE = {
    "last axis is not 8": ring(**all_statistics(2, 3, 5, 1)),
    "is not int64": ring("TND", actual_seq_qlen=int32([0, 10])),
    "all float16 or all bfloat16": indexer(weights=zeros(3, 5, 64, dtype=torch.bfloat16)),
    "are not int32": indexer(actual_seq_lengths_key=torch.tensor([1, 2, 3])),
    "N2 is not 1": indexer(key=zeros(3, 48, 2, 128)),
    "N1 is above 64": indexer(heads=65),
    "above 2048": indexer(sparse_count=2049),
    "block_size is not": indexer(*PAGED, key=zeros(9, 24, 1, 128)),
    "return_value is not offered": indexer(*PAGED, return_value=True),
    "no kernel for float32": floyd((16, 128, 128, 32, torch.float32)),
    "N is not a multiple of 16": floyd((5, 7, 6)),
    "D is not 32": floyd((16, 128, 128, 8)),
    "atten_mask is not": floyd(atten_mask=zeros(128, 256, dtype=torch.bool)),
    "the statistics' last axis": floyd_backward(1),
}


@pytest.mark.parametrize("chip", ["910B", "any"])
@pytest.mark.parametrize("message", MATHS)
def test_what_the_maths_needs_holds_everywhere(profile, chip, message):
    profile(chip)
    with pytest.raises(ascend.AscendError, match=message):
        MATHS[message]()


@pytest.mark.parametrize("message", HARDWARE)
def test_a_limit_of_the_hardware_is_lifted_under_any(profile, message):
    with pytest.raises(ascend.AscendError, match=f"{message}.*rule hardware"):
        HARDWARE[message]()
    profile("any")
    assert HARDWARE[message]()[0].isfinite().all()


def test_floyd_attention_refuses_none_for_its_scale():
    with pytest.raises(TypeError, match="scale_value is None"):
        ascend.npu_fused_floyd_attention(**floyd_call(), scale_value=None)


def test_floyd_attention_takes_a_numpy_mask_with_no_axes(profile):
    profile("any")
    call = {name: x.numpy() for name, x in floyd_call(2, 3, 4).items()}
    out = ascend.npu_fused_floyd_attention(**call, atten_mask=np.zeros((), bool))[2]
    assert np.array_equal(out, ascend.npu_fused_floyd_attention(**call)[2])


def test_rope_reads_its_flag_before_it_writes():
    call = rope_call()
    with pytest.raises(ValueError, match="truth value"):
        ascend.npu_rope_quant_kvcache(**call, kv_output=np.ones(2))
    assert (call["k_cache"] == 99).all()
