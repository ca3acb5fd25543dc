"""CANN's plans, worked out by hand from its formulas."""

import pytest

from attnkit import ascend


def ring_inputs(out, statistics, dtype="float16"):
    inputs = {f"{side}_attn_out": {"shape": out, "dtype": dtype} for side in ("prev", "cur")}
    names = [f"{side}_softmax_{name}" for side in ("prev", "cur") for name in ("max", "sum")]
    return inputs | {name: {"shape": statistics, "dtype": "float32"} for name in names}


def packed_ring(tokens, heads, size, dtype="float16"):
    starts = {"actual_seq_qlen": {"shape": [3], "dtype": "int64"}}
    return ring_inputs([tokens, heads, size], [tokens, heads, 8], dtype) | starts


@pytest.mark.parametrize(
    ("platform", "wanted"), [("910B", (0, 48, 112)), (dict(ascend.PLATFORMS["910B"]), (100, 42, 161))]
)
def test_the_910b_has_its_own_plan_for_the_ring_update(platform, wanted):
    plan = ascend.tiling("ring_attention_update", platform, ring_inputs([96, 1, 7 * 64], [1, 7, 96, 8]))
    assert (plan["tiling_key"], plan["block_count"], plan["fields"]["seqNumLoopEach"]) == wanted
    assert sum(plan["work"]) == 96 * 7


@pytest.mark.parametrize(
    ("dtype", "softmax_layout", "key", "heads_a_loop"),
    [
        ("float16", "", 10, 40),
        ("bfloat16", "TND", 11, 63),
        ("float32", "", 12, 40),
        ("float32", "TND", 12, 42),
    ],
)
def test_its_plan_for_packed_tokens(dtype, softmax_layout, key, heads_a_loop):
    attributes = {"input_layout": "TND", "input_softmax_layout": softmax_layout}
    plan = ascend.tiling("ring_attention_update", "910B", packed_ring(100, 40, 128, dtype), attributes)
    assert (plan["tiling_key"], plan["block_count"]) == (key, 34)
    names = "dimTCoreEach", "dimTCoreTail", "headNumLoopEach"
    assert [plan["fields"][name] for name in names] == [3, 1, heads_a_loop]


@pytest.mark.parametrize(("heads", "size"), [(4, 80), (4, 832), (257, 64)])
def test_only_the_910b_limits_packed_sizes(set_strict, heads, size):
    call = packed_ring(10, heads, size), {"input_layout": "TND"}
    assert ascend.tiling("ring_attention_update", "950", *call)["tiling_key"] == 120
    with pytest.raises(ascend.AscendError, match="D is not 64"):
        ascend.tiling("ring_attention_update", "910B", *call)
    with pytest.warns(UserWarning, match="D is not 64"):
        assert ascend.infer_shape("ring_attention_update", *call)["attn_out"] == [10, heads, size]
    set_strict(True)
    with pytest.raises(ascend.AscendError, match="D is not 64"):
        ascend.infer_shape("ring_attention_update", *call)


def wider_rope(size=32, heads=2, **changes):
    shapes = {"qkv": [3, 1, 3 * heads * size], "cos": [3, 1, 1, size], "sin": [3, 1, 1, size]}
    inputs = {name: {"shape": shape, "dtype": "float16"} for name, shape in shapes.items()}
    inputs |= dict.fromkeys(("k_cache", "v_cache"), {"shape": [5, 9, heads, size], "dtype": "int8"})  # noqa: RUF024
    inputs |= {name: {"shape": [heads * size], "dtype": "float32"} for name in ("scale_k", "scale_v")}
    inputs["indice"] = {"shape": [3], "dtype": "int32"}
    inputs = {name: x | changes.get(name, {}) for name, x in inputs.items()}
    return ascend.infer_shape("npu_rope_quant_kvcache", inputs, {"size_splits": [heads * size] * 3})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cos": {"dtype": "float32"}}, "not all float16"),
        ({"scale_v": {"dtype": "float16"}}, "not float32"),
        ({"indice": {"dtype": "int64"}}, "int32 vector"),
        ({"indice": {"shape": [3, 1]}}, "int32 vector"),
        ({"qkv": {"shape": [3, 192]}}, "two axes"),
        ({"size": 24}, "multiple of 16"),
        ({"size": 128, "heads": 70}, "unified buffer"),
    ],
)
def test_the_limits_of_torch_npus_rope_write(set_strict, changes, message):
    set_strict(True)
    assert wider_rope()["q"] == [3, 1, 2, 32]  # its caches may have more sequences than the call
    with pytest.raises(ascend.AscendError, match=message):
        wider_rope(**changes)


@pytest.mark.parametrize(("size", "batch"), [(32, 16), (64, 8)])
def test_floyds_gradient_asks_for_six_products(size, batch):
    n, m, k = 32, 128, 256
    shapes = dict.fromkeys(("query", "dy", "attention_in"), (n, m, size))
    shapes |= dict.fromkeys(("key1", "value1"), (n, k, size)) | dict.fromkeys(
        ("key2", "value2"), (k, m, size)
    )
    inputs = {name: {"shape": [1, 1, *shape], "dtype": "float16"} for name, shape in shapes.items()}
    inputs |= {f"softmax_{name}": {"shape": [1, 1, n, m, 8], "dtype": "float32"} for name in ("max", "sum")}
    requests = ascend.tiling("fused_floyd_attention_grad", "910B", inputs)["requests"]
    assert requests.pop("softmax") == requests.pop("softmaxGrad") == {"shape": [64, 128]}
    assert {
        name: [x[key] for key in ("tile", "whole", "transposed", "batch")] for name, x in requests.items()
    } == {
        "mm1": [[64, 128, size], [m, k, size], "right", 1],
        "mm2": [[128, size, 64], [k, size, m], "left", 1],
        "mm3": [[64, size, 128], [m, size, k], "neither", 1],
        "bmm1": [[16, 128, size], [n, k, size], "right", batch],
        "bmm2": [[16, size, 128], [n, size, k], "neither", batch],
        "bmm3": [[128, size, 16], [k, size, n], "left", batch],
    }
    assert {(x["operands"], x["result"]) for x in requests.values()} == {("bfloat16", "float32")}
