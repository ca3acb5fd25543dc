"""Valid calls of CANN's operators."""

import torch
from atb_cases import int32

FLT_MAX = torch.finfo(torch.float32).max


def rope_call(batch=3, tokens=1, dtype=torch.float16):
    cos, sin = (torch.rand(2, batch, tokens, 1, 32) * 2 - 1).to(dtype)
    k_cache, v_cache = torch.full((2, batch, 9, 2, 32), 99, dtype=torch.int8)
    call = {"x": torch.randn(batch, tokens, 7 * 32).to(dtype), "cos": cos, "sin": sin}
    call |= {"k_cache": k_cache, "v_cache": v_cache, "indices": int32([4, 0, 6]), "size_splits": [96, 64, 64]}
    return call | {f"scale_{side}": (torch.rand(64) + 1) / 70 for side in "kv"}


def ring_call(layout="SBH", softmax_layout="", dtype=torch.float16):
    out, rows = ((5, 2, 3 * 20), (2, 3, 5)) if layout == "SBH" else ((10, 3, 20), (10, 3))
    call = {"input_layout": layout, "input_softmax_layout": softmax_layout}
    for side in "prev", "cur":
        call[f"{side}_attn_out"] = torch.randn(out).to(dtype)
        call[f"{side}_softmax_max"] = (torch.randn(rows) * 3)[..., None].repeat_interleave(8, -1)
        call[f"{side}_softmax_sum"] = (torch.rand(rows) * 9 + 1)[..., None].repeat_interleave(8, -1)
    return call | {"actual_seq_qlen": torch.tensor([0, 3, 3, 10]) if layout == "TND" else None}


def indexer_call(query_layout="BSND", key_layout="BSND", queries=(3, 0, 5), keys=(40, 9, 2), heads=64):
    """Gives the call, and each sequence's query, weights and keys. Small integers make every score exact."""
    query, weights, key = (
        torch.randint(-2, 3, s).half() for s in ((3, 5, heads, 128), (3, 5, heads), (3, 48, 1, 128))
    )
    own = [
        (query[b, :q], weights[b, :q], key[b, :k, 0])
        for b, (q, k) in enumerate(zip(queries, keys, strict=True))
    ]
    call = {
        "query": query,
        "key": key,
        "weights": weights,
        "layout_query": query_layout,
        "layout_key": key_layout,
    }
    call |= {
        "actual_seq_lengths_query": int32(queries),
        "actual_seq_lengths_key": int32(keys),
        "sparse_count": 12,
    }
    if query_layout == "TND":
        call["query"], call["weights"] = (torch.cat([parts[index] for parts in own]) for index in (0, 1))
        call["actual_seq_lengths_query"] = int32(queries).cumsum(0).int()
    if key_layout == "TND":
        call["key"] = torch.cat([parts[2] for parts in own])[:, None]
        call["actual_seq_lengths_key"] = int32(keys).cumsum(0).int()
    elif key_layout == "PA_BSND":
        order = torch.randperm(9)
        call |= {"key": key.view(9, 16, 1, 128)[order], "block_table": order.argsort().int().view(3, 3)}
    return call, own


def floyd_call(n=16, m=128, k=256, size=32, dtype=torch.float16):
    shapes = {"query_ik": (n, m), "key_ij": (n, k), "value_ij": (n, k), "key_jk": (k, m), "value_jk": (k, m)}
    return {name: torch.randn(1, 1, *shape, size).to(dtype) for name, shape in shapes.items()}
