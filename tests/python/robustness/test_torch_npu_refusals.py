"""With one argument damaged, a torch_npu function runs, or refuses in its own words and writes nothing.

These are the functions that are not entry points of test_fuzz.py, which also checks a damaged call's answer.
"""

import copy
import math
import traceback

import pytest
import torch
from ascend_entry_points import ENTRY_POINTS
from atb_cases import int32

from attnkit import ascend


def halves(*shape):
    return torch.randn(shape).half()


def codes(*shape):
    return torch.randint(-9, 9, shape, dtype=torch.int8)


def triangle(size):
    return torch.ones(size, size).triu(1).half()


def prefill_calls():
    sizes = {"scale_value": 0.2, "num_heads": 4, "num_kv_heads": 2, "seq_len": int32([7, 2])}
    shared = {"query": halves(9, 4, 32), "out": halves(9, 4, 32)} | sizes
    packed = shared | {"key": halves(9, 2, 32), "value": halves(9, 2, 32)}
    paged = shared | {"key_cache": halves(4, 16, 2, 32), "value_cache": halves(4, 16, 2, 32)}
    paged |= {"block_table": int32([[0, 1], [2, 3]]), "context_lens": int32([20, 9])}
    return {
        "_npu_flash_attention": packed | {"mask": triangle(16)},
        "_npu_flash_attention_v2": packed | {"mask": halves(4, 7, 7)},
        "_npu_flash_attention_v3": packed | {"mask": triangle(2048)},
        "_npu_flash_attention_unpad": packed,
        "_npu_flash_attention_unpad_v2": packed,
        "_npu_flash_attention_qlens": paged | {"mask": triangle(128)},
        "_npu_flash_attention_prefix_v2": paged | {"mask": triangle(128)},
        "_npu_paged_attention_splitfuse_v2": paged
        | {"mask": triangle(2048), "key_cache": halves(4, 4, 16, 16), "value_cache": halves(4, 4, 16, 16)},
    }


def inference_calls():
    shared = {"query": halves(9, 4, 32), "key": halves(4, 16, 64), "value": halves(4, 16, 64)}
    shared |= {"block_table": int32([[0, 1], [2, 3]]), "block_size": 16, "input_layout": "TND"}
    shared |= {"num_key_value_heads": 2}
    padded = {"query": halves(2, 1, 128), "num_heads": 4, "num_key_value_heads": 2}
    return {
        "npu_fused_infer_attention_score": shared
        | {"actual_seq_lengths": [7, 9], "actual_seq_lengths_kv": [20, 9], "num_heads": 4},
        "npu_fused_infer_attention_score_v2": shared
        | {"actual_seq_qlen": [7, 9], "actual_seq_kvlen": [20, 9], "num_query_heads": 4},
        "npu_prompt_flash_attention": padded | {"key": halves(2, 5, 64), "value": halves(2, 5, 64)},
        "npu_incre_flash_attention": padded
        | {"key": codes(2, 5, 64), "value": codes(2, 5, 64), "antiquant_scale": torch.ones(2).half()}
        | {"quant_scale2": torch.ones(1), "quant_offset2": torch.ones(1)},
        "npu_attention_update": {
            "lse": [*torch.randn(2, 3)],
            "local_out": [*halves(2, 3, 8)],
            "update_type": 1,
        },
    }


def training_calls():
    forward = {"query": halves(2, 3, 64), "key": halves(2, 5, 32), "value": halves(2, 5, 32)}
    forward |= {"head_num": 4, "input_layout": "BSH", "pse": halves(2, 4, 3, 5), "keep_prob": 1.0}
    out, top, total = ascend.npu_fusion_attention(**forward)[:3]
    backward = forward | {
        "dy": halves(2, 3, 64),
        "attention_in": out,
        "softmax_max": top,
        "softmax_sum": total,
    }
    return {
        "npu_fusion_attention": forward,
        "npu_fusion_attention_v3": forward,
        "npu_fusion_attention_grad": backward,
        "npu_fusion_attention_grad_v3": backward,
        "npu_lightning_indexer_grad": {"query": halves(1, 2, 4, 32), "key": halves(1, 5, 1, 32)}
        | {
            "weights": halves(1, 2, 4),
            "dy": halves(1, 2, 1, 2),
            "sparse_indices": int32([[[[0, 1]], [[4, 2]]]]),
        },
    }


def cache_calls():
    keys = {"key": halves(3, 2, 16), "key_cache": halves(2, 16, 2, 16)}
    both = keys | {"value": halves(3, 2, 16), "value_cache": halves(2, 16, 2, 16)}
    slots = torch.tensor([17, 2, 5])
    return {
        "npu_scatter_pa_cache": keys | {"slot_mapping": slots},
        "npu_scatter_pa_kv_cache": both | {"slot_mapping": slots, "cache_mode": "Norm"},
        "npu_gather_pa_kv_cache": both | {"block_tables": int32([[1], [0]]), "seq_lens": int32([2, 1])},
        "npu_kv_rmsnorm_rope_cache": {"kv": halves(1, 1, 3, 96), "gamma": halves(64), "index": slots}
        | {"cos": halves(1, 1, 3, 32), "sin": halves(1, 1, 3, 32), "cache_mode": "PA_NZ"}
        | {"k_cache": halves(2, 16, 1, 32), "ckv_cache": codes(2, 16, 1, 64), "c_kv_scale": torch.ones(64)},
    }


def sparse_calls():
    shared = {
        "block_table": int32([[1], [0]]),
        "actual_seq_lengths_query": int32([1, 2]),
        "layout_query": "TND",
    }
    attention = shared | {
        "sparse_indices": int32([[[0, 3]], [[2, 1]]]),
        "scale_value": 0.1,
        "attention_mode": 2,
    }
    attention |= {"actual_seq_lengths_kv": int32([9, 4]), "layout_kv": "PA_BSND"}
    latents, packed = halves(2, 16, 1, 128), torch.zeros(2, 16, 1, 200, dtype=torch.int8)
    return {
        "npu_sparse_flash_attention": attention
        | {"query": halves(2, 4, 128), "key": latents, "value": latents}
        | {"query_rope": halves(2, 4, 32), "key_rope": halves(2, 16, 1, 32)},
        "npu_kv_quant_sparse_flash_attention": attention
        | {"query": halves(2, 4, 160), "key": packed, "value": packed, "tile_size": 64, "rope_head_dim": 32}
        | {"key_quant_mode": 2, "value_quant_mode": 2},
        "npu_quant_lightning_indexer": shared
        | {"query": codes(2, 8, 128), "key": codes(2, 16, 1, 128), "weights": halves(2, 8)}
        | {"query_dequant_scale": halves(2, 8).abs(), "key_dequant_scale": halves(2, 16, 1).abs()}
        | {"query_quant_mode": 0, "key_quant_mode": 0, "sparse_count": 4}
        | {"actual_seq_lengths_key": int32([9, 4]), "layout_key": "PA_BSND"},
    }


FAMILIES = [prefill_calls, inference_calls, training_calls, cache_calls, sparse_calls]


def damaged(x):
    yield from (None, "x")
    if torch.is_tensor(x):
        yield from (x[None], x[:0], x[:-1], x[..., :-1], x[0], x.flatten()[0])
        yield x.int() if x.is_floating_point() else x.float()
        if x.dtype in (torch.int32, torch.int64):
            yield from (x + 100_000, x - 100_000)
    elif isinstance(x, list):
        yield from ([], x[:-1], [entry + 100_000 for entry in x])
    elif not isinstance(x, str):
        yield from (0, -1, 7, 1.5, math.nan)


def is_refused(function, call):
    before = {name: x.clone() for name, x in call.items() if torch.is_tensor(x)}
    try:
        function(**call)
    except (TypeError, ValueError) as error:
        # An error of Python's or PyTorch's own comes from a line of the layer that raises nothing itself.
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_stray = "ascend" in last.filename and not last.line.startswith("raise")
        if is_stray and not isinstance(error, ascend.AscendError):
            raise
        assert all(torch.equal(call[name], x) for name, x in before.items()), "it wrote"
        return True
    return False


@pytest.mark.parametrize("family", FAMILIES)
def test_a_damaged_call_runs_or_is_refused_before_it_writes(family, profile):
    for name, call in family().items():
        profile("310P" if "splitfuse" in name else "any")
        function = getattr(ascend, name)
        function(**copy.deepcopy(call))
        for argument, value in call.items():
            refusals = [is_refused(function, call | {argument: x}) for x in damaged(value)]
            assert any(refusals), f"{name} takes anything for {argument}"


@pytest.mark.parametrize("name", ["query", "key", "dy", "weights"])
def test_the_indexers_gradient_takes_no_integers(name, profile):
    profile("any")
    call = training_calls()["npu_lightning_indexer_grad"]
    with pytest.raises(ascend.AscendError, match=f"{name}'s dtype"):
        ascend.npu_lightning_indexer_grad(**call | {name: call[name].int()})


def test_every_function_is_damaged_here_or_in_the_fuzz():
    """The others compute nothing."""
    computing = {
        name
        for name in ascend.__all__
        if "npu_" in name and not name.endswith(("_workspace", "_infer_output"))
    }
    here = {name for family in FAMILIES for name in family()}
    assert here == {name for name in computing if f"ascend.{name}" not in ENTRY_POINTS}
