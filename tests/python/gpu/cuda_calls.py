"""Small calls for the tests of the CUDA back end. The other kernel tests run on it too; see conftest.py."""

import torch
from attention_cases import codes
from dense_cases import DENSE_OPERANDS, starts_of
from error_bounds import dense_bounds
from training_cases import assert_within_bounds

import attnkit
from attnkit import reference
from attnkit._ops import training_operators


def to(device, call):
    moved = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in call.items()}
    if call.get("value_cache") is not None and call["value_cache"].data_ptr() == call["key_cache"].data_ptr():
        moved["value_cache"] = moved["key_cache"][..., : call["value_cache"].shape[3]]
    return moved


def paged_call(dtype=torch.bfloat16, size=64, value_size=None, heads=4, query_lens=(1, 20), length=300):
    keys = torch.randn(40, 16, 1, size).to(dtype)
    return {
        "query": torch.randn(sum(query_lens), heads, size).to(dtype),
        "key_cache": keys,
        "value_cache": keys[..., :value_size] if value_size else torch.randn_like(keys),
        "block_tables": torch.randperm(40).view(2, 20),
        "context_lens": torch.tensor([length, 37]),
        "query_lens": torch.tensor(query_lens),
    }


def sparse_call():
    return paged_call() | {"indices": torch.randint(-1, 37, (21, 1, 9))}


def indexer_call(**sizes):
    call = paged_call(**sizes)
    del call["value_cache"]
    return call | {"weights": torch.randn(call["query"].shape[:2]), "top_k": 30}


def write_call(tokens=5):
    rows = {name: torch.randn(tokens, 2, 24) for name in ("key", "value")}
    caches = {f"{name}_cache": codes((tokens, 4, 2, 24)) for name in rows}
    scales = {"key_scale": torch.rand(2, 24) + 1, "value_scale": torch.ones(tokens, 4, 2, 1)}
    return rows | caches | scales | {"slots": torch.randint(-1, 4 * tokens, (tokens,))}


def page_write_call():
    """Four tokens of int4 keys, in two pages that have residuals."""
    return {
        "key": torch.randn(4, 2, 24),
        "value": None,
        "key_cache": codes((3, 4, 2, 12), torch.uint8),
        "value_cache": None,
        "slots": torch.tensor([0, 1, 8, 9]),
        "key_scale": torch.zeros(3, 1, 2, 2, 24),
        "key_residuals": torch.zeros(2, 4, 2, 24, dtype=torch.int8),
        "residual_pages": torch.tensor([0, -1, 1]),
    }


def compress_call():
    call = write_call(12)
    del call["slots"]
    per_head = {
        "first_slots": [[0, 0], [20, 20]],
        "windows": [[2, 3], [4, 0]],
        "merge_starts": [[1, 0], [2, -1]],
    }
    return (
        call
        | {"sequence_lens": torch.tensor([5, 7])}
        | {name: torch.tensor(x) for name, x in per_head.items()}
    )


def ring_call():
    parts = {"out": torch.randn(9, 2, 8), "max": torch.randn(9, 2, 8), "sum": torch.rand(9, 2, 8)}
    states = {f"{side}_{name}": x.clone() for side in ("prev", "cur") for name, x in parts.items()}
    return states | {"layout": "TND-head-major", "sequence_starts": torch.tensor([0, 4, 9])}


ring_attention_update = training_operators.ring_attention_update


def int8_query_call():
    call = paged_call()
    call |= {name: codes(call[name].shape) for name in ("query", "key_cache", "value_cache")}
    return call | {
        "query_scale": 0.01,
        "key_scale": 0.01,
        "value_scale": 0.1,
        "probability_scale": torch.full((4,), 99.0),
    }


def packed_call(queries=(3, 0, 70), keys=(300, 9, 40), dtype=torch.float16, size=16, heads=2):
    key, value = torch.randn(2, sum(keys), 1, size).to(dtype)
    call = {"query": torch.randn(sum(queries), heads, size).to(dtype), "key": key, "value": value}
    return call | {"cu_seqlens_q": starts_of(queries).long(), "cu_seqlens_k": starts_of(keys).long()}


def attention_grad(**call):
    """The backward pass alone, so that the forward pass cannot be the one to report a fault."""
    query = call["query"]
    ones = query.new_ones(query.shape[:-1], dtype=torch.float32)
    call |= {"out": query, "grad_out": query, "softmax_max": ones, "softmax_sum": ones}
    return training_operators.attention_grad(**call, with_grad_mask="mask" in call)


def on(device, function):
    return lambda **call: function(**to(device, call)).cpu()


def assert_dense_is_right(device, call):
    ours = on(device, attnkit.attention)
    assert_within_bounds(ours, reference.attention, dense_bounds, call, DENSE_OPERANDS, "dense")
    attnkit.check_errors()
