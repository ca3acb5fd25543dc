"""A good call of each operator that takes tokens, and the changes that spoil it, with their messages."""

import math

import numpy as np
import torch

T = torch.tensor
INT8_CACHES = {name: torch.zeros(4, 8, 2, 16, dtype=torch.int8) for name in ("key_cache", "value_cache")}
SCALED = INT8_CACHES | {"key_scale": T(0.1), "value_scale": T(0.1)}
INT8_QUERY = SCALED | {"query": torch.zeros(2, 4, 16, dtype=torch.int8)}


def good_call(operator):
    call = {"key_cache": torch.randn(4, 8, 2, 16), "value_cache": torch.randn(4, 8, 2, 16)}
    rows = {"key": torch.randn(3, 2, 16), "value": torch.randn(3, 2, 16)}
    paged = {
        "query": torch.randn(2, 4, 16),
        "block_tables": T([[0, 1], [2, 3]]),
        "context_lens": T([5, 16]),
    }
    if operator == "lightning_indexer":
        return paged | {"key_cache": call["key_cache"], "weights": torch.randn(2, 4)}
    slots = rows | {"slots": T([0, 9, 31])}
    return (
        call
        | {
            "paged_attention": paged | {"out": torch.randn(2, 4, 16)},
            "sparse_attention": paged
            | {"out": torch.randn(2, 4, 16), "indices": T([[[0, -1]] * 2, [[15, 3]] * 2])},
            "write_kv_cache": slots,
            "rope_quant_kvcache": slots
            | {"query": torch.randn(3, 4, 16), "cos": torch.ones(3, 8), "sin": torch.ones(3, 8)},
            "compress_kv_cache": rows
            | {"first_slots": T([[0, 0]]), "sequence_lens": T([3]), "windows": T([[2, 3]])},
        }[operator]
    )


QUERY_AND_KEYS = [
    ({"block_tables": T([[0, 1], [2, 4]])}, r"block_tables\[1, 1\] is 4, .* 4 pages"),
    ({"block_tables": T([[-1, 1], [2, 3]])}, r"block_tables\[0, 0\] is -1"),
    ({"block_tables": T([[2**32, 1], [2, 3]])}, r"block_tables\[0, 0\] is 4294967296"),
    ({"block_tables": T([[0.0, 1], [2, 3]])}, "block_tables has dtype float32, but needs int32 or int64"),
    ({"context_lens": T([5, 17])}, r"context_lens\[1\] is 17, but needs to be from 0 to 16"),
    ({"context_lens": T([-1, 3])}, r"context_lens\[0\] is -1"),
    ({"context_lens": T([5])}, r"context_lens has shape \[1\], but needs \[B=2\]"),
    ({"query_lens": T([1, 2])}, "query_lens sums to 3, but needs to sum to the 2 tokens"),
    ({"query_lens": T([-1, 3])}, r"query_lens\[0\] is -1"),
]
ATTENTION = [
    ({"query": torch.zeros(3, 4, 16)}, "query has 3 tokens"),
    ({"query": torch.zeros(2, 64)}, r"query has shape \[2, 64\], but needs \[T, Hq, D\]"),
    ({"query": T(1.0)}, r"query has shape \[\]"),
    ({"query": torch.zeros(2, 3, 16)}, "query has 3 heads, but needs a multiple of the 2 KV heads"),
    ({"query": torch.zeros(2, 4, 16).double()}, "query has dtype .*float64, but needs float32"),
    (
        {"query": torch.zeros(2, 4, 16).half()},
        "key_cache has dtype float32, but needs int8 or the query's float16",
    ),
    ({"query": torch.zeros(2, 4, 8)}, "key_cache has head size 16, but needs the query's 8"),
    (
        {"key_cache": torch.zeros(4, 8, 2, 1025)},
        "key_cache has 1025 channels a head, but needs from 1 to 1024",
    ),
    ({"value_cache": torch.zeros(4, 8, 32)}, r"value_cache has shape \[4, 8, 32\]"),
    ({"value_cache": torch.zeros(3, 8, 2, 16)}, r"value_cache has \[P, S, Hkv\] = \[3, 8, 2\]"),
    (
        {"mask": torch.ones(2, 1, 15).bool()},
        "mask covers 15 keys, but needs to cover the longest KV sequence, of 16",
    ),
    ({"mask": torch.ones(3, 1, 16)}, r"mask has shape \[3, 1, 16\], but needs to broadcast"),
    ({"mask": torch.ones(16).long()}, "mask has dtype int64"),
    ({"mask": torch.ones([1] * 7)}, "mask has 7 axes"),
    ({"window": 0}, "window is 0"),
    ({"window": 2**64}, "window is 18446744073709551616"),
    ({"window": np.uint64(2**63)}, "window is 9223372036854775808"),
    ({"lookahead": -1, "causal": False}, "lookahead is -1, but needs to be at least 0"),
    ({"lookahead": 1}, "lookahead is 1, but needs causal to be false"),
    ({"softcap": -1.0}, "softcap is -1"),
    ({"scale": math.nan}, "scale is nan"),
    ({"alibi_slopes": torch.ones(2)}, r"alibi_slopes has shape \[2\], but needs \[Hq=4\]"),
    ({"alibi_slopes": torch.ones(3, 4)}, r"alibi_slopes has shape \[3, 4\], but needs \[B=2, Hq=4\]"),
    ({"slot_bias": torch.ones(4, 7)}, "slot_bias has shape"),
    ({"query_positions": T([0, 2**40])}, r"query_positions\[1\]"),
    ({"out_dtype": "float16"}, "out_dtype is given, but needs an int8 query"),
    ({"query_scale": 0.1}, "query_scale is given, but needs an int8 query"),
    (INT8_QUERY, "query_scale is missing"),
    (INT8_QUERY | {"query_scale": 1e39}, "query_scale is inf for head 0"),
    (
        INT8_QUERY | {"query_scale": 1.0, "key_scale": torch.rand(16) + 1},
        "key_scale differs from channel to channel",
    ),
    (
        INT8_QUERY | {"query_scale": 1.0, "probability_scale": torch.full((4,), 128.0)},
        r"probability_scale\[0\] is 128",
    ),
    ({"out": torch.zeros(2, 4, 8)}, r"out has shape \[2, 4, 8\]"),
    ({"out": torch.zeros(2, 4, 16).half()}, "out has dtype float16, but needs float32"),
]
SCALES = [
    (INT8_CACHES, "key_scale is missing, but the int8 key_cache needs it"),
    (INT8_CACHES | {"key_scale": 0.1}, "value_scale is missing"),
    ({"key_scale": 0.1}, "key_scale is given, but needs an int8 cache"),
    (SCALED | {"value_scale": T([[1.0], [0.0]])}, "value_scale is 0 for head 1, channel 0"),
    (SCALED | {"key_scale": T([1.0] * 15 + [math.inf])}, "key_scale is inf for head 0, channel 15"),
    (SCALED | {"key_scale": math.nan}, "key_scale is nan"),
    (SCALED | {"key_scale": 1e39}, "key_scale is inf"),
    (SCALED | {"key_zero": -(10**400)}, "key_zero is -inf"),
    (SCALED | {"value_zero": math.inf}, "value_zero is inf"),
    (SCALED | {"key_scale": torch.ones(3, 16)}, r"key_scale has shape \[3, 16\], but needs to broadcast"),
    (
        SCALED | {"key_scale": torch.ones(4, 8, 2)},
        r"key_scale has shape \[4, 8, 2\], but needs \[P=4, S=8, Hkv=2, 1\]",
    ),
]
FP8_CACHES = {name: x.to(torch.float8_e5m2) for name, x in INT8_CACHES.items()}
BY_PAGE = SCALED | {"key_scale": torch.ones(4, 1, 2, 2, 16)}
SCALES += [
    (FP8_CACHES | {"key_scale": 0.1, "key_zero": 1}, "key_zero is given, but zero points need integer codes"),
    (BY_PAGE | FP8_CACHES, "key_scale has 5 axes, but zero points need integer codes"),
    (BY_PAGE | {"key_zero": 1}, "key_zero is given, but needs to be left out"),
    (
        SCALED | {"key_scale": torch.ones(4, 8, 2, 2, 16)},
        r"key_scale has shape .* needs \[P=4, 1, Hkv=2, 2, D=16\]",
    ),
    (SCALED | {"key_scale": BY_PAGE["key_scale"].half()}, "key_scale has dtype float16, but needs float32"),
    ({"key_cache": torch.zeros(4, 8, 2, 8).byte()}, "key_scale is missing, but the uint8 key_cache needs it"),
    ({"key_cache": torch.zeros(4, 8, 2, 513).byte()}, "key_cache has 1026 channels a head"),
]
PER_TOKEN = torch.ones(4, 8, 2, 1)
ROWS = [
    (SCALED | {"key_zero": PER_TOKEN}, "key_zero is given, but a write takes a zero point only per channel"),
    (
        SCALED | {"key_scale": PER_TOKEN.half(), "key_zero": PER_TOKEN},
        "key_scale and key_zero have dtypes float16 and float32, but need float32",
    ),
    (SCALED | {"key_scale": PER_TOKEN, "key_zero": PER_TOKEN}, "key_scale overlaps key_zero"),
    (SCALED | {"key_scale": torch.ones(4, 8, 2, 1), "key_zero": 1}, "key_zero is given, but a write takes"),
    ({"value": None}, "value is missing"),
    ({"value_cache": None}, "value_cache is missing"),
    (
        {"value": None, "value_cache": None, "value_scale": 0.1},
        "value_scale is given, but needs a value_cache",
    ),
    ({"value": torch.zeros(3, 2, 16).half()}, "value has dtype float16, but needs value_cache's float32"),
    ({"value": torch.zeros(2, 2, 16)}, r"value has shape \[2, 2, 16\]"),
]
RESIDUALS = BY_PAGE | {"key_residuals": torch.zeros(2, 8, 2, 16).char(), "residual_pages": T([0, 1, 7, -1])}
SLOTS = [
    (RESIDUALS | {"residual_pages": None}, "residual_pages is missing"),
    (RESIDUALS | {"key_residuals": None}, "key_residuals is missing"),
    (RESIDUALS | SCALED, r"key_residuals is given, but needs a key_scale \[P, 1, Hkv, 2, D\]"),
    (
        RESIDUALS | {"residual_pages": T([0, 2, 0, -1])},
        r"residual_pages\[1\] is 2, but needs to be one of the 2",
    ),
    (RESIDUALS | {"residual_pages": T([0, 1, 7, 0])}, r"residual_pages\[3\] is 0, but needs to differ"),
    ({"slots": T([0, 1, 32])}, r"slots\[2\] is 32, but needs to be below 32"),
    ({"slots": T([0, 1])}, r"slots has shape \[2\]"),
]
ROPE = [
    ({"cos": torch.ones(3, 7)}, "cos has 7 channels, but needs an even number"),
    ({"cos": torch.ones(3, 18)}, "cos has 18 channels"),
    ({"sin": torch.ones(3, 6)}, r"sin has shape \[3, 6\]"),
    ({"query": torch.ones(3, 4, 16).half()}, "key has dtype float32, but needs the query's float16"),
]
COMPRESS = [
    (
        FP8_CACHES | {"key": torch.zeros(3, 2, 16).to(torch.float8_e5m2), "merge_starts": T([[0, 0]])},
        "key has dtype float8_e5m2, but merge_starts needs rows that are not yet codes",
    ),
    ({"first_slots": T([[0, 30]])}, r"first_slots\[0, 1\] is 30, but needs to leave room for 3 tokens"),
    ({"windows": T([[2, -1]])}, r"windows\[0, 1\] is -1"),
    ({"merge_starts": T([[2, 0]])}, r"merge_starts\[0, 0\] is 2 with a window of 2"),
    ({"sequence_lens": T([2])}, "sequence_lens sums to 2"),
    (
        {name: torch.zeros(4, 8, 1, 16) for name in INT8_CACHES},
        r"first_slots\[0, 1\] is 0, but needs to lie outside",
    ),
]
PROMISED_LENGTH = [
    (
        {"max_context_len": 15},
        r"context_lens\[1\] is 16, but needs to be at most max_context_len, which is 15",
    ),
    ({"max_context_len": -1}, "max_context_len is -1, but needs to be at least 0"),
    ({"max_context_len": 99, "context_lens": T([5, 17])}, r"context_lens\[1\] is 17, .* room for 2"),
]
INDEXER = [
    ({"top_k": 0}, "top_k is 0, but needs to be from 1 to"),
    ({"top_k": -5}, "top_k is -5"),
    ({"top_k": 2**40}, "top_k is 1099511627776"),
    ({"weights": torch.ones(2, 2)}, r"weights has shape \[2, 2\], but needs \[T=2, Hq=4\]"),
    ({"query": INT8_QUERY["query"]}, "query has dtype int8"),
    ({"key_cache": INT8_CACHES["key_cache"]}, "key_scale is missing"),
    ({"key_cache": torch.ones(4, 8)}, "key_cache has shape"),
]
SPARSE = [
    (
        {"indices": torch.full((2, 2, 3), 5)},
        r"indices\[0, 0, 0\] is 5, but needs to be one of the 5 positions",
    ),
    ({"indices": torch.full((2, 2, 3), -2)}, r"indices\[0, 0, 0\] is -2"),
    ({"indices": torch.ones(2, 1, 3).int()}, r"indices has shape \[2, 1, 3\], but needs \[T=2, Hkv=2, K\]"),
]
BAD_VALUES = {
    "lightning_indexer": QUERY_AND_KEYS + PROMISED_LENGTH + INDEXER,
    "sparse_attention": QUERY_AND_KEYS + SPARSE + SCALES,
    "paged_attention": QUERY_AND_KEYS + PROMISED_LENGTH + ATTENTION + SCALES,
    "write_kv_cache": SCALES + ROWS + SLOTS,
    "rope_quant_kvcache": SCALES + ROWS + SLOTS + ROPE,
    "compress_kv_cache": SCALES + ROWS + COMPRESS,
}


def good_dense_call():
    return {
        "query": torch.randn(2, 5, 4, 8),
        "key": torch.randn(2, 7, 2, 8),
        "value": torch.randn(2, 7, 2, 8),
    }


PACKED = {"query": torch.ones(5, 4, 8), "key": torch.ones(7, 2, 8), "value": torch.ones(7, 2, 8)}
PACKED |= {"cu_seqlens_q": T([0, 2, 5]), "cu_seqlens_k": T([0, 4, 7])}
BAD_DENSE_VALUES = [
    ({"key": torch.ones(2, 7, 2, 9)}, "key has shape .*: axis D differs"),
    ({"value": torch.ones(2, 6, 2, 8)}, "value has shape .*: axis Lk differs"),
    ({"value": torch.ones(2, 7, 2, 8).half()}, "value has dtype float16"),
    ({"query": torch.ones(4, 8)}, r"query has shape .* needs \[\.\.\., L, H, D\]"),
    ({"key": torch.ones(3, 7, 2, 8)}, r"key has shape .* needs leading axes that broadcast with \[2\]"),
    ({"query": torch.ones(2, 5, 3, 8)}, "query has 3 heads"),
    ({"query": torch.ones(2, 5, 4, 1025)}, "query has D=1025"),
    ({"mask": torch.ones(2, 5, 7)}, "mask has shape .*: axis Hq differs"),
    ({"sinks": torch.ones(2)}, "sinks has shape"),
    ({"window": 0}, "window is 0"),
    ({"lookahead": -1}, "lookahead is -1, but needs to be at least 0"),
    ({"lookahead": 2, "causal": True}, "lookahead is 2, but needs causal to be false"),
    ({"alibi_slopes": torch.ones(2)}, r"alibi_slopes has shape \[2\], but needs \[Hq=4\]"),
    ({"alibi_slopes": torch.ones(3, 4)}, r"alibi_slopes has shape \[3, 4\], .* broadcast to \[2\]"),
    ({"alibi_slopes": torch.ones(4).long()}, "alibi_slopes has dtype int64"),
    ({"dropout": -0.1}, "dropout is -0.1, but needs to be from 0 to 1"),
    ({"dropout": 1.5}, "dropout is 1.5"),
    ({"dropout": math.nan}, "dropout is nan"),
    ({"dropout": 0.5, "seed": T([1, 2])}, r"seed has shape \[2\], but needs \[\]"),
    ({"dropout": 0.5, "seed": 2**64}, "seed is 18446744073709551616, but needs to fit in 64 bits"),
    ({"dropout": 0.5, "seed": T(1.0)}, "seed has dtype float32, but needs int64"),
    (PACKED | {"query": torch.ones(1, 5, 4, 8)}, r"query has shape .* needs \[Tq, Hq, D\]"),
    (PACKED | {"query": torch.ones(5, 3, 8)}, r"query has 3 heads, .* \[T, H, D\]"),
    (PACKED | {"value": torch.ones(6, 2, 8)}, "value has shape .*: axis Tk differs"),
    (PACKED | {"cu_seqlens_q": None}, "cu_seqlens_q is missing, but cu_seqlens_k needs it"),
    (PACKED | {"cu_seqlens_k": None}, "cu_seqlens_k is missing, but cu_seqlens_q needs it"),
    (PACKED | {"cu_seqlens_q": T([0.0, 2, 5])}, "cu_seqlens_q has dtype float32, but needs int32 or int64"),
    (PACKED | {"cu_seqlens_q": T([[0, 2, 5]])}, r"cu_seqlens_q has shape \[1, 3\]"),
    (PACKED | {"cu_seqlens_q": T([0])[:0]}, r"cu_seqlens_q has B \+ 1=0"),
    (PACKED | {"cu_seqlens_k": T([0, 7])}, r"cu_seqlens_k has shape \[2\], but needs \[B \+ 1=3\]"),
    (PACKED | {"cu_seqlens_q": T([0]), "cu_seqlens_k": T([0])}, "cu_seqlens_q lists no sequence"),
    (PACKED | {"cu_seqlens_q": T([1, 2, 5])}, r"cu_seqlens_q\[0\] is 1, but needs to be 0"),
    (PACKED | {"cu_seqlens_q": T([0, 3, 2])}, r"cu_seqlens_q\[2\] is 2, .* cumulative lengths"),
    (PACKED | {"cu_seqlens_k": T([0, -1, 7])}, r"cu_seqlens_k\[1\] is -1"),
    (PACKED | {"cu_seqlens_k": T([0, 2**32 + 4, 7])}, r"cu_seqlens_k\[2\] is 7, .* at least the 4294967300"),
    (PACKED | {"cu_seqlens_q": T([0, 2, 4])}, "cu_seqlens_q ends at 4, but needs to end at the 5 tokens"),
    (PACKED | {"cu_seqlens_k": T([0, 4, 8])}, "cu_seqlens_k ends at 8, but needs to end at the 7 tokens"),
    (PACKED | {"mask": torch.ones(3, 3)}, "mask covers 3 keys, but needs to cover the longest sequence's 4"),
    (PACKED | {"mask": torch.ones(2, 4)}, "mask covers 2 queries, but needs to cover the longest .* 3"),
    (PACKED | {"mask": torch.ones(3, 1, 3, 4)}, "mask has shape .*: axis B differs"),
    (PACKED | {"alibi_slopes": torch.ones(5, 4)}, r"alibi_slopes has shape .* needs \[B=2, Hq=4\]"),
]
