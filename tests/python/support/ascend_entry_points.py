"""The operators of attnkit.ascend as entry points. The functions' calls need the profile "any"."""

import inspect
import itertools
import math

import torch
from atb_cases import ALIBI, CALLS, SPEC, Call, int32, to_nz
from cann_cases import FLT_MAX, floyd_call, indexer_call, ring_call, rope_call
from drawing import FLOATS, junk
from entry_points import OWN, EntryPoint

from attnkit import ascend, reference

ATB_INPUTS = {name for call in CALLS.values() for name in call.operation().input_names}


def draw_paged_operation(draw, case=None):
    case = case or draw.choice(list(CALLS.values()))
    out = junk((sum(case.counts), case.heads, case.value_size), case.dtype)
    # An all-int8 call runs on the kernels under "any", and in array operations under a chip's profile.
    profile = "any" if case.qkv and draw.sometimes(0.7) else case.profile
    return {"profile": profile, **case.param, **case.stored(case.logical()), "out": out}


def parameters_and_inputs(call):
    return {n: x for n, x in call.items() if n not in ATB_INPUTS}, [
        x for n, x in call.items() if n in ATB_INPUTS
    ]


def run_paged_operation(out, **call):
    param, inputs = parameters_and_inputs(call)
    return ascend.PagedAttentionOperation(**param)(*inputs, out=out)


def logical_mask(case, mask):
    """The mask in ND, and its axes in the letters of `Call`."""
    kind = case.get("maskType")
    if case.nz:
        mask = mask.transpose(1, 2).flatten(2)
        if kind == ALIBI:
            return mask.unflatten(0, (-1, case.heads)), "1H1W" if len(mask) == case.heads else "BH1W"
        return (mask[0], "TW") if kind == SPEC else (mask, "B1W" if len(mask) == len(case.counts) else "11W")
    if mask.ndim == 2:
        return mask, "TW" if kind == SPEC else "WW" if len(mask) == mask.shape[1] else "RW"
    return mask, "BHRW" if mask.ndim == 4 else "HRW" if kind == ALIBI else "BRW"


def exact_paged_operation(out, **call):
    """Recovers the `Call` that these inputs belong to."""
    param, inputs = parameters_and_inputs(call)
    x = dict(zip(ascend.PagedAttentionOperation(**param).input_names, inputs, strict=True))
    heads, kv_heads = int(param["headNum"]), int(param["kvHeadNum"] or param["headNum"])
    case = Call(param.pop("profile"), param, heads=heads, dtype=x["query"].dtype)
    case.kv_heads, case.each = kv_heads, kv_heads if case.get("compressType") else 1
    for name in x.keys() & {"keyCache", "valueCache"}:
        if case.nz:
            x[name] = x[name].transpose(1, 2).flatten(2).unflatten(2, (kv_heads, -1))
        elif case.get("inputLayout"):
            x[name] = x[name].transpose(1, 2)
    for name in x.keys() & {"kDescale", "vDescale"}:
        x[name] = x[name].int().view(torch.float32) if x[name].dtype == torch.int64 else x[name]
    case.slots, case.size = x["keyCache"].shape[1::2]
    case.value_size = case.get("mlaVHeadSize") or x["valueCache"].shape[3]
    case.head_lengths = x["contextLens"].tolist()
    lengths = case.head_lengths[:: case.each]
    queries = x["qSeqLens"].tolist() if "qSeqLens" in x else [1] * len(lengths)
    case.counts = [count if length or case.nz else 0 for count, length in zip(queries, lengths, strict=True)]
    if "mask" in x:
        x["mask"], case.mask = logical_mask(case, x["mask"])
        if x["mask"].dtype == torch.bool:
            x["mask"] = torch.where(x["mask"], 0, -math.inf)
    out = torch.zeros(len(x["query"]), heads, case.value_size) if out is None else out
    if sum(case.counts):
        out[: sum(case.counts)] = case.exact(x)
    return out


TORCH_NPU_NAMES = {
    "num_heads": "headNum",
    "num_kv_heads": "kvHeadNum",
    "scale_value": "qkScale",
    "mla_vheadsize": "mlaVHeadSize",
    "quant_type": "quantType",
    "outdata_type": "outDataType",
    "mask_type": "maskType",
    "query": "query",
    "key_cache": "keyCache",
    "value_cache": "valueCache",
    "block_table": "blockTables",
    "context_lens": "contextLens",
    "mask": "mask",
    "k_descale": "kDescale",
    "v_descale": "vDescale",
    "seq_len": "qSeqLens",
    "out": "out",
}


def paged_function(function, *cases, **fixed):
    names = {n: atb for n, atb in TORCH_NPU_NAMES.items() if n in inspect.signature(function).parameters}
    is_v2 = "mask_type" in names

    def draw_call(draw):
        call = {"outDataType": -1, "maskType": 0} | draw_paged_operation(draw, CALLS[draw.choice(cases)])
        return {name: call.get(atb) for name, atb in names.items()}

    def exact(**call):
        if is_v2:
            call["context_lens"] = int32([int(length) for length in call["context_lens"]])
        renamed = {atb: call[name] for name, atb in names.items() if call[name] is not None}
        out = exact_paged_operation(profile="any", **fixed, **renamed)
        return out if is_v2 else None

    return EntryPoint(draw_call, function, exact, ("out",))


def draw_rows_and_caches(draw, cache_heads, nz=False):
    dtype = torch.float16 if nz else draw.choice((torch.float16, torch.bfloat16, torch.int8))
    rows = {name: draw.view((torch.randn(5, 2, 32) * 9).to(dtype)) for name in ("key", "value")}
    cache = junk((3, 16, cache_heads, 32), dtype)
    cache = to_nz(cache.flatten(2)) if nz else cache
    return rows | {
        "key_cache": cache,
        "value_cache": cache.clone(),
        "slot_indices": int32([47, -1, 3, 16, 4]),
    }


def draw_reshape_operation(draw):
    forms = ("910B", 0, 0), ("310P", 0, 0), ("any", 0, 1), ("any", 0, 2), ("any", 1, 0), ("910B", 2, 0)
    profile, compression, layout = draw.choice(forms)
    call = draw_rows_and_caches(draw, 1 if compression else 2, profile == "310P" or layout == 2)
    if layout == 1:
        del call["value"], call["value_cache"]
    if compression:
        call |= {
            "slot_indices": int32([40, 3, -1, 20]),
            "wins": int32([2, 3, 1, 2]),
            "lengths": int32([3, 2]),
        }
    if compression == 2:
        call["starts"] = int32([1, -1, 0, 0])
    return {"profile": profile, "compressType": compression, "kvCacheCfg": layout} | call


def run_reshape_operation(profile, compressType, kvCacheCfg, **inputs):
    ascend.ReshapeAndCacheOperation(profile, compressType=compressType, kvCacheCfg=kvCacheCfg)(
        *inputs.values()
    )


def exact_reshape(key, key_cache, slot_indices, value=None, value_cache=None, wins=None, starts=None, **call):
    heads, caches = key.shape[1], [key_cache, value_cache]
    is_nz = call.get("profile") in ("310P", "910A") or call.get("kvCacheCfg") == 2
    if is_nz or (not call and key_cache.shape[2:] != key.shape[1:]):
        caches = [x.unflatten(1, (heads, -1)).permute(0, 3, 1, 2, 4) for x in caches]
    if wins is None:
        return reference.write_kv_cache(key, value, *caches, slot_indices)
    firsts, wins, starts = (None if x is None else x.reshape(-1, heads) for x in (slot_indices, wins, starts))
    reference.compress_kv_cache(key, value, *caches, firsts, call["lengths"], wins, merge_starts=starts)


def draw_siso(draw):
    return {name: x for name, x in draw_rows_and_caches(draw, 2).items() if "value" not in name}


def draw_npu_rope(draw):
    call = rope_call(tokens=(tokens := draw.randint(1, 2)), dtype=draw.choice(FLOATS))
    call |= {"kv_output": draw.sometimes(0.5), "cache_mode": "contiguous", "input_layout": "BSND"}
    if draw.sometimes():
        call |= {"cache_mode": "page", "indices": torch.randint(-1, 27, (3 * tokens,))}
    if draw.sometimes():
        call |= {"offset_k": torch.randn(64), "offset_v": torch.randn(64)}
    return call


def exact_npu_rope(x, cos, sin, k_cache, v_cache, indices, kv_output, cache_mode, **call):
    _, room, heads, size = k_cache.shape
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1] // size, size)
    query, key, value = rows.split([rows.shape[1] - 2 * heads, heads, heads], 1)
    slots = indices.flatten()
    if cache_mode != "page":
        slots = (slots + room * torch.arange(len(x)))[:, None] + torch.arange(math.prod(x.shape[1:-1]))
    scales = {"key_scale": call["scale_k"], "value_scale": call["scale_v"]}
    if call.get("offset_k") is not None and call.get("offset_v") is not None:
        scales |= {"key_zero": call["offset_k"], "value_zero": call["offset_v"]}
    scales = {name: scale.reshape(heads, size) for name, scale in scales.items()}
    rotation = cos.reshape(-1, size), sin.reshape(-1, size)
    rotated = reference.rope_quant_kvcache(
        query, key, value, *rotation, k_cache, v_cache, slots.flatten(), **scales
    )
    query, key, value = (part.unflatten(0, x.shape[:-1]) for part in (*rotated, value))
    return query, *((key, value) if kv_output else torch.empty(2, 0)), k_cache, v_cache


def draw_cann_rope(draw):
    call = rope_call(tokens=draw.randint(1, 2), dtype=draw.choice(FLOATS))
    shared = {name: call[name] for name in ("cos", "sin", "k_cache", "v_cache", "size_splits")}
    scales = {"quant_scale": call["scale_k"][:32], "quant_offset": torch.randint(-9, 9, (32,)).int()}
    return {"qkv": call["x"], "indice": call["indices"]} | shared | scales


def exact_cann_rope(qkv, indice, quant_scale, quant_offset, **call):
    scale, offset = (x.flatten().repeat(call["k_cache"].shape[2]) for x in (quant_scale, quant_offset))
    scales = {"scale_k": scale, "scale_v": scale, "offset_k": offset, "offset_v": offset}
    return exact_npu_rope(qkv, indices=indice, kv_output=True, cache_mode="contiguous", **call, **scales)


def draw_ring(draw):
    return ring_call(draw.choice(("SBH", "TND")), draw.choice(("", "TND")), draw.choice(FLOATS))


def exact_ring(input_layout, input_softmax_layout, actual_seq_qlen, **call):
    def by_output_row(x):
        if input_layout == "SBH":
            return x.permute(2, 0, 1)
        if input_softmax_layout == "TND":
            return x
        spans = itertools.pairwise(actual_seq_qlen.tolist())
        return torch.cat([x[a:z].reshape(x.shape[1], z - a).T for a, z in spans])

    sides, shape = [], call["prev_softmax_max"].shape
    tops, sums = (
        [call[f"{s}_softmax_{n}"][..., 0].double() for s in ("prev", "cur")] for n in ("max", "sum")
    )
    for out, top, total in zip((call["prev_attn_out"], call["cur_attn_out"]), tops, sums, strict=True):
        lse = by_output_row(top + total.log())
        sides += [out.reshape(*lse.shape, out.numel() // max(lse.numel(), 1)), lse]
    largest = torch.maximum(*tops)
    total = sum(x * (top - largest).exp() for x, top in zip(sums, tops, strict=True))
    merged = reference.merge_attention(*sides)[0].reshape(out.shape)
    return merged, largest[..., None].expand(shape), total[..., None].expand(shape)


def draw_indexer(draw):
    layouts = draw.choice([("BSND", "BSND"), ("TND", "TND"), ("BSND", "PA_BSND"), ("TND", "PA_BSND")])
    options = {"sparse_mode": draw.choice((0, 3)), "return_value": draw.sometimes(0.5)}
    return indexer_call(*layouts, heads=4)[0] | options


def exact_indexer(query, key, weights, layout_query, layout_key, sparse_count, return_value, **call):
    def sequences(x, layout, lengths):
        if layout == "PA_BSND":
            x = x[call["block_table"].long().clamp(0, len(x) - 1)].flatten(1, 2)
        if layout == "TND":
            return x.tensor_split(lengths.tolist())[:-1]
        return x if lengths is None else [rows[:length] for rows, length in zip(x, lengths, strict=True)]

    shape = (*query.shape[:-2], key.shape[-2], int(sparse_count))
    results = torch.full(shape, -1), torch.full(shape, -math.inf)
    parts = [sequences(x, layout_query, call["actual_seq_lengths_query"]) for x in (query, weights, *results)]
    keys = sequences(key, layout_key, call["actual_seq_lengths_key"])
    options = {"top_k": shape[-1], "causal": call["sparse_mode"] == 3, "return_scores": True}
    for k, q, w, positions, scores in zip(keys, *parts, strict=True):
        if len(k):
            paging = int32([[0]]), int32([len(k)])
            found = reference.lightning_indexer(q, k[None], w, *paging, query_lens=int32([len(q)]), **options)
            positions[:], scores[:] = found
    return results[0], results[1] if return_value else torch.empty(0)


def draw_floyd(draw):
    n, m, k = (draw.randint(1, 12) for _ in range(3))
    mask = (torch.rand(1, 1, n, 1, k) < 0.4).to(draw.choice((torch.bool, torch.uint8)))
    options = {"scale_value": 0.2, "atten_mask": mask if draw.sometimes(0.6) else None}
    return floyd_call(n, m, k, draw.choice((5, 32)), draw.choice(FLOATS)) | options


def along_channels(x, first, second):
    return torch.einsum("bhnmd,bhnkd->bhnmk", x, first) + torch.einsum("bhnmd,bhkmd->bhnmk", x, second)


def along_pivots(x, first, second):
    return torch.einsum("bhnmk,bhnkd->bhnmd", x, first) + torch.einsum("bhnmk,bhkmd->bhnmd", x, second)


def floyd_terms(call):
    """The scores, and the five operands."""
    q, k1, v1, k2, v2 = (call[n].double() for n in ("query_ik", "key_ij", "value_ij", "key_jk", "value_jk"))
    scores, mask = call["scale_value"] * along_channels(q, k1, k2), call["atten_mask"]
    return scores if mask is None else scores.masked_fill(mask != 0, -FLT_MAX), q, k1, v1, k2, v2


def exact_floyd(**call):
    scores, _, _, v1, _, v2 = floyd_terms(call)
    top = scores.amax(-1, True).expand(*scores.shape[:-1], 8)
    total = (scores - top[..., :1]).exp().sum(-1, True).expand_as(top)
    return top, total, along_pivots(scores.softmax(-1), v1, v2)


def draw_floyd_backward(draw):
    call = draw_floyd(draw)
    top, total, out = exact_floyd(**call)
    saved = {
        "softmax_max": top.float(),
        "softmax_sum": total.float(),
        "attention_out": out.to(call["key_ij"]),
    }
    return call | saved | {"grad_output": torch.randn_like(call["query_ik"])}


def exact_floyd_backward(grad_output, attention_out, softmax_max, softmax_sum, **call):
    scores, q, k1, v1, k2, v2 = floyd_terms(call)
    # No score is above its row's maximum, unless the statistics are another call's.
    p, g = (scores - softmax_max[..., :1]).clamp(max=0).exp() / softmax_sum[..., :1], grad_output.double()
    ds = call["scale_value"] * p * (along_channels(g, v1, v2) - (g * attention_out).sum(-1, True))
    pairs = [torch.einsum(f"bhnmk,bhnmd->bh{axes}d", *x) for axes in ("nk", "km") for x in ((ds, q), (p, g))]
    return along_pivots(ds, k1, k2), *pairs


def function(name, draw, exact, in_place=()):
    return name, EntryPoint(draw, getattr(ascend, name), exact, in_place)


CACHES = ("key_cache", "value_cache", "k_cache", "v_cache")
ASCEND = {
    "PagedAttentionOperation": EntryPoint(
        draw_paged_operation, run_paged_operation, exact_paged_operation, ("out",)
    ),
    "_npu_paged_attention": paged_function(ascend._npu_paged_attention, "plain", "any sizes"),
    "_npu_paged_attention_mla": paged_function(ascend._npu_paged_attention_mla, "MLA 576/512"),
    "_npu_paged_attention_quant": paged_function(ascend._npu_paged_attention_quant, "DEQUANT"),
    "_npu_paged_attention_splitfuse": paged_function(
        ascend._npu_paged_attention_splitfuse, "multi-token SPEC", maskType=SPEC, calcType=1
    ),
    "_npu_paged_attention_v2": paged_function(ascend._npu_paged_attention_v2, "plain", "ALIBI H1W"),
    "ReshapeAndCacheOperation": EntryPoint(
        draw_reshape_operation, run_reshape_operation, exact_reshape, CACHES
    ),
} | dict(
    [
        function(
            "_npu_reshape_and_cache",
            lambda d: draw_rows_and_caches(d, 2, d.sometimes()),
            exact_reshape,
            CACHES,
        ),
        function("_npu_reshape_and_cache_siso", draw_siso, exact_reshape, CACHES),
        function("rope_quant_kvcache", draw_cann_rope, exact_cann_rope, CACHES),
        function("npu_rope_quant_kvcache", draw_npu_rope, exact_npu_rope, CACHES),
        function("npu_ring_attention_update", draw_ring, exact_ring),
        function("npu_lightning_indexer", draw_indexer, exact_indexer),
        function("npu_fused_floyd_attention", draw_floyd, exact_floyd),
        function("npu_fused_floyd_attention_backward", draw_floyd_backward, exact_floyd_backward),
    ]
)
ENTRY_POINTS = OWN | {f"ascend.{name}": entry for name, entry in ASCEND.items()}
