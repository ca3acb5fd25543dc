"""Every operator of attnkit in one form, for the tests that treat them all alike."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from attention_cases import QUERY_AND_KEYS, draw_call, draw_sparse_call, result_shape, with_shared_prefixes
from dense_cases import DENSE_OPERANDS, draw_dense
from drawing import FLOATS, junk
from error_bounds import dense_bounds, floyd_bounds, half_ulp, merge_bounds, paged_bounds, sparse_bounds
from training_cases import FLOYD_OPERANDS, draw_floyd
from write_cases import WRITTEN, draw_compress, draw_rope, draw_write

import attnkit
from attnkit import reference
from attnkit.cache import PagedKVCache


@dataclasses.dataclass(frozen=True)
class EntryPoint:
    """`draw` makes a valid call as a dict. `exact` takes, as tensors, any call that `function` accepts."""

    draw: Callable
    function: Callable
    exact: Callable
    in_place: tuple = ()  # the arguments that it may write
    takes_numpy: bool = True
    bounds: Callable | None = None  # from a call, without its Nones, to the error bound of each result

    def draw_within(self, draw, elements):
        """A call of about that many elements at most, or more if this entry point has none so small."""
        while True:
            call = self.draw(draw)
            if sum(x.numel() for x in call.values() if torch.is_tensor(x)) <= elements:
                return call
            elements *= 1.2


def as_tuple(results):
    return () if results is None else tuple(results) if isinstance(results, (tuple, list)) else (results,)


def with_out(draw, call):
    out = draw.view(
        junk(result_shape(call), call["query"].dtype if call["query"].itemsize > 1 else draw.choice(FLOATS))
    )
    return call | {"return_lse": draw.sometimes(0.5)} | ({"out": out} if draw.sometimes(0.5) else {})


def with_promised_length(draw, call):
    longest = int(call["context_lens"].max())
    return call | {"max_context_len": draw.choice((None, None, longest, longest + 70))}


def draw_paged(draw):
    shares = draw.sometimes(0.2)
    call = draw_call(
        draw.getrandbits(32), integer_query=draw.sometimes(0.15), longest=300 if shares else None
    )
    call = with_promised_length(draw, with_shared_prefixes(draw, call) if shares else call)
    return dict.fromkeys(("scale", "window", "lookahead", "softcap", "out_dtype")) | with_out(draw, call)


def draw_sparse(draw):
    return {"scale": None} | with_out(draw, draw_sparse_call(draw.getrandbits(32))[0])


def draw_indexer(draw):
    call = {
        n: x
        for n, x in draw_call(draw.getrandbits(32)).items()
        if n in (*QUERY_AND_KEYS, "causal", "key_scale")
    }
    call = with_promised_length(draw, call)
    weights = draw.parameter(torch.randn(call["query"].shape[:2]), call["query"].dtype)
    return call | {"weights": weights, "top_k": draw.choice((1, 7, 70)), "return_scores": draw.sometimes(0.5)}


def draw_attention(draw):
    defaults = {"causal": False, "top_left": False, "return_lse": False, "dropout": 0.0}
    defaults |= dict.fromkeys(("scale", "window", "lookahead", "softcap"))
    return defaults | draw_dense(draw.getrandbits(32), extremes=False)


def draw_floyd_attention(draw):
    sizes = [draw.randint(1, 20) for _ in range(3)] if draw.sometimes(0.7) else None
    return dict.fromkeys(("scale", "softcap")) | draw_floyd(draw.getrandbits(32), sizes)


def draw_merge(draw, may_have_out=True):
    rows = [draw.choice((1, 2, 3, 19)) for _ in range(draw.randint(0, 3))]
    shape, dtype = (*rows, draw.choice((1, 7, 32, 100))), draw.choice(FLOATS)
    call = {
        "out_a": draw.parameter(torch.randn(shape), dtype),
        "out_b": draw.view(torch.randn(shape).to(dtype)),
    }
    for name in "lse_a", "lse_b":
        call[name] = draw.view((torch.randn(rows) * 3).masked_fill(torch.rand(rows) < 0.1, -math.inf))
    if may_have_out and draw.sometimes(0.5):
        call["out"] = call["out_a"] if draw.sometimes() else draw.view(junk(shape, call["out_a"].dtype))
    return call


def upstream_of(results, grad_out, dtype):
    """The gradients of the results' sum, in which `grad_out` weighs the first if it fits."""
    upstream = [torch.ones((), dtype=x.dtype).expand(x.shape) for x in results]
    if torch.is_tensor(grad_out) and grad_out.shape == results[0].shape and grad_out.is_floating_point():
        upstream[0] = grad_out.to(dtype)
    return upstream


def gradients(function, operands, convert, grad_out, **call):
    """They come as one vector, because the rounding left in a gradient of 0 scales with the others."""
    leaves = {
        name: convert(x).detach().requires_grad_()
        for name in operands
        if torch.is_tensor(x := call.get(name)) and x.is_floating_point()
    }
    results = as_tuple(function(**call | leaves))
    upstream = upstream_of(results, grad_out, call[operands[0]].dtype)
    parts = torch.autograd.grad(results, list(leaves.values()), upstream, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


TRAINING_BOUNDS = {
    "attention": dense_bounds,
    "floyd_attention": floyd_bounds,
    "merge_attention": merge_bounds,
}


def training_bounds(name, call, grad_out=None):
    """Bounds a training operator's results and gradients, by name."""
    results = as_tuple(getattr(reference, name)(**{n: x for n, x in call.items() if n != "out"}))
    dtype = call["out_a" if name == "merge_attention" else "query"].dtype
    return TRAINING_BOUNDS[name](call, *upstream_of(results, grad_out, dtype))


def has_bounds(call):
    """Dense attention's bounds take one batch axis, which does not broadcast, and draw no seed."""
    if call.get("dropout") and "seed" not in call:
        return False
    if "key" not in call or "cu_seqlens_q" in call:
        return True
    return all(call[name].shape[:-3] == call["query"].shape[:1] for name in ("query", "key", "value"))


def operator(name, draw, in_place=(), bounds=None):
    def of_results(call):
        named = training_bounds(name, call)
        return named["out"], named.get("lse")

    bounds = of_results if name in TRAINING_BOUNDS else bounds
    return EntryPoint(draw, getattr(attnkit, name), getattr(reference, name), in_place, bounds=bounds)


def gradient_of(name, draw_forward, operands):
    exact = functools.partial(gradients, getattr(reference, name), operands, torch.Tensor.double)

    def draw_with_grad_out(draw):
        call = draw_forward(draw)
        first, last = call[operands[0]], call[operands[2]]
        return call | {"grad_out": draw.view(torch.randn(*first.shape[:-1], last.shape[-1]).to(first.dtype))}

    def bounds(call):
        """Each part is rounded to its own dtype before it joins the vector."""
        grad_out = call.pop("grad_out", None)
        given = [n for n in operands if n in call and call[n].is_floating_point()]
        named = training_bounds(name, call, grad_out)
        parts = exact(grad_out, **call).split([call[n].numel() for n in given])
        each = [(named[n].flatten(), part.abs(), call[n].dtype) for n, part in zip(given, parts, strict=True)]
        return [torch.cat([bound + half_ulp(size + bound, dtype) for bound, size, dtype in each])]

    ours = functools.partial(gradients, getattr(attnkit, name), operands, lambda x: x)
    return EntryPoint(draw_with_grad_out, ours, exact, takes_numpy=False, bounds=bounds)


def draw_pivotal(draw):
    call = draw_floyd_attention(draw)
    names = {"query": "q_ik", "key1": "k_ij", "key2": "k_jk", "value1": "v_ij", "value2": "v_jk"}
    options = {"attn_mask": call.get("mask"), "scale": call["scale"], "softmax_cap": call["softcap"] or -1}
    return {name: call[ours] for ours, name in names.items()} | options | {"dropout": 0.0, "inf": 1e9}


def exact_pivotal(q_ik, k_ij, k_jk, v_ij, v_jk, attn_mask, scale, softmax_cap, dropout, inf):
    def attend(query, mask=None):
        softcap = max(softmax_cap, 0)
        return reference.floyd_attention(
            query, k_ij, v_ij, k_jk, v_jk, mask=mask, scale=scale, softcap=softcap
        )

    if attn_mask is None or attn_mask.dtype != torch.bool:
        return attend(q_ik, attn_mask)
    blind = torch.atleast_1d(attn_mask).all(-1, True) & math.isfinite(inf)
    return torch.where(blind, attend(q_ik * 0), attend(q_ik, ~attn_mask))


def draw_sdpa(draw):
    while "cu_seqlens_q" in (call := draw_attention(draw)):
        pass
    operands = {name: call[name].transpose(1, 2) for name in ("query", "key", "value")}
    mask = call.get("mask")
    if mask is not None and mask.dtype not in (torch.bool, call["query"].dtype):
        mask = mask.float()
    options = {"attn_mask": mask, "is_causal": call["causal"] and mask is None, "scale": call["scale"]}
    return operands | options | {"enable_gqa": call["query"].shape[2] > call["key"].shape[2]}


def exact_sdpa(query, key, value, attn_mask, is_causal, scale, enable_gqa):
    """In SDPA's own layout the heads are one more leading axis."""
    if enable_gqa:
        if 0 in (key.shape[-3], value.shape[-3]):  # no KV head gives zeros
            key, value = (0 * x.sum(-3, keepdim=True) for x in (key, value))
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    if query.shape[-1] == 0:  # every score is 0
        query, key = (x.new_zeros(*x.shape[:-1], 1) for x in (query, key))
    mask = None if attn_mask is None else torch.atleast_2d(attn_mask).unsqueeze(-3)
    options = {"mask": mask, "causal": value.numel() and is_causal, "top_left": True, "scale": scale}
    return reference.attention(*(x.unsqueeze(-2) for x in (query, key, value)), **options).squeeze(-2)


def draw_cached_prompts(draw):
    counts = [draw.randint(0, 9) for _ in range(draw.randint(1, 3))]
    heads, size, dtype = draw.randint(1, 2), draw.choice((4, 17)), draw.choice(FLOATS)
    key, value, query = (draw.view(torch.randn(sum(counts), h, size).to(dtype)) for h in (heads, heads, 4))
    sizes = {"kv_heads": heads, "head_size": size, "page_size": draw.choice((3, 16)), "layers": 2, "layer": 1}
    appended = {"sequences": torch.arange(len(counts)), "counts": draw.indices(counts)}
    return {"key": key, "value": value, "query": query, "pages": 9} | sizes | appended


def attend_through_a_cache(key, value, query, sequences, counts, layer, **sizes):
    cache = PagedKVCache(dtype=getattr(key, "dtype", torch.float32), **sizes)
    for _ in range(3):
        cache.allocate()
    step = cache.append(sequences, counts)
    cache.write(layer, step, key, value)
    return cache.attend(layer, step, query)


def exact_cached_prompts(key, value, query, sequences, counts, **sizes):
    lengths = torch.as_tensor(counts).long().flatten().expand(len(sequences))
    tables = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(len(key))
    return reference.paged_attention(query, key[:, None], value[:, None], tables, lengths, query_lens=lengths)


OWN = {
    "paged_attention": operator("paged_attention", draw_paged, ("out",), paged_bounds),
    "sparse_attention": operator("sparse_attention", draw_sparse, ("out",), sparse_bounds),
    "lightning_indexer": operator("lightning_indexer", draw_indexer),
    "write_kv_cache": operator("write_kv_cache", draw_write, WRITTEN),
    "rope_quant_kvcache": operator("rope_quant_kvcache", draw_rope, WRITTEN),
    "compress_kv_cache": operator("compress_kv_cache", draw_compress, WRITTEN),
    "attention": operator("attention", draw_attention),
    "floyd_attention": operator("floyd_attention", draw_floyd_attention),
    "merge_attention": operator("merge_attention", draw_merge, ("out",)),
    "attention.grad": gradient_of("attention", draw_attention, DENSE_OPERANDS),
    "floyd_attention.grad": gradient_of("floyd_attention", draw_floyd_attention, (*FLOYD_OPERANDS, "mask")),
    "merge_attention.grad": gradient_of(
        "merge_attention", lambda draw: draw_merge(draw, False), ("out_a", "lse_a", "out_b", "lse_b")
    ),
    "floydnet.pivotal_attention": EntryPoint(
        draw_pivotal, attnkit.floydnet.pivotal_attention, exact_pivotal, takes_numpy=False
    ),
    "scaled_dot_product_attention": EntryPoint(
        draw_sdpa, attnkit.scaled_dot_product_attention, exact_sdpa, takes_numpy=False
    ),
    "cache.PagedKVCache": EntryPoint(draw_cached_prompts, attend_through_a_cache, exact_cached_prompts),
}
