"""Random calls of the operators that write a cache."""

import torch
from attention_cases import HEAD_SIZES, codes, page_scales, unit_scale
from drawing import FLOATS, FP8, junk

WRITTEN = ("key_cache", "value_cache", "key_scale", "value_scale", "key_zero", "value_zero", "key_residuals")


def draw_scales(draw, cache_shape, heads, code_dtype, dtype):
    """A scale and a zero point, each of which may be None."""
    *pool, size = cache_shape
    kind = draw.choice(("channel", "channel", "token", "none" if code_dtype in FP8 else "page"))
    has_zero = code_dtype not in FP8 and draw.sometimes(0.5)
    if kind == "none":
        return None, None
    if kind == "page":  # some pages hold nothing yet
        return draw.view(page_scales(cache_shape, code_dtype) * (torch.rand(pool[0], 1, 1, 1, 1) < 0.7)), None
    if kind == "token" and has_zero:
        return (draw.view(junk((*pool, 1), torch.float32)) for _ in range(2))
    if kind == "token":
        return draw.parameter(junk((*pool, 1), dtype), dtype), None
    # The largest values saturate.
    unit = 2.5 / torch.finfo(code_dtype).max if code_dtype in FP8 else 1.4 * unit_scale(code_dtype)
    scale = draw.parameter((torch.rand(draw.channel_shape(heads, size)) + 0.3) * unit, dtype)
    zero = (torch.randn(draw.channel_shape(heads, size)) / (5 * unit)).to(draw.choice((dtype, torch.int32)))
    return scale, draw.view(zero) if has_zero else None


def draw_rows_and_caches(draw, tokens, heads, pool):
    """Rows to write, and caches [*pool, D] of junk with their scales."""
    dtype = draw.choice(FLOATS)
    call = {"value": None, "value_cache": None}
    for name in ("key",) if draw.sometimes(0.15) else ("key", "value"):
        size = draw.choice((*HEAD_SIZES, 576))
        call[name] = draw.view(torch.randn(tokens, heads, size).to(dtype))
        cache_dtype = draw.code_dtype(size) if draw.sometimes(0.7) else draw.float_cache_dtype(dtype)
        cache = call[f"{name}_cache"] = draw.cache(*pool, size, cache_dtype)
        if cache_dtype not in FLOATS:
            scale, zero = draw_scales(draw, (*pool, size), heads, cache_dtype, dtype)
            call |= {f"{name}_{n}": x for n, x in (("scale", scale), ("zero", zero)) if x is not None}
            if getattr(scale, "ndim", 0) == 5:  # such a write reads the codes
                cache.copy_(codes(cache.shape, cache_dtype))
    return call


def draw_write(draw):
    tokens, heads = draw.choice((0, 1, 5, 70)), draw.choice((1, 3))
    pages, page_size = draw.randint(1, 9), draw.choice((1, 5, 16))
    call = draw_rows_and_caches(draw, tokens, heads, (pages, page_size, heads))
    if getattr(call.get("key_scale"), "ndim", 0) == 5 and draw.sometimes(0.6):
        call["key_residuals"] = draw.view(codes((pages, page_size, *call["key"].shape[1:])))
        call["residual_pages"] = draw.indices(torch.randperm(pages).where(torch.rand(pages) < 0.7, -1))
    return call | {"slots": draw.indices(torch.randint(-2, pages * page_size, (tokens,)))}


def draw_rope(draw):
    write = draw_write(draw)
    (tokens, _, size), dtype = write["key"].shape, write["key"].dtype
    rotated = 2 * (draw.randint(0, size // 2) if draw.sometimes(0.4) else size // draw.choice((2, 4)))
    cos, sin = (draw.parameter(torch.randn(tokens, rotated), dtype) for _ in range(2))
    query = draw.view(torch.randn(tokens, draw.choice((1, 6)), size).to(dtype))
    return write | {"query": query, "cos": cos, "sin": sin, "interleaved": draw.sometimes(0.5)}


def draw_compress(draw):
    batch, heads = draw.randint(1, 3), draw.choice((1, 3, 11))
    lengths = torch.randint(0, 40, (batch,))
    call = draw_rows_and_caches(
        draw, int(lengths.sum()), heads, (batch * heads * 6, 7, draw.choice((1, heads)))
    )
    first_slots = torch.randperm(batch * heads).view(batch, heads) * 42 + draw.randint(0, 2)
    windows = torch.randint(0, 50, (batch, heads))
    if draw.sometimes(0.6):
        starts = (torch.rand(batch, heads) * (lengths[:, None] + 2)).long() - 1
        windows = windows % (lengths[:, None] - starts + 1)
        call["merge_starts"] = draw.indices(starts)
    first_slots[torch.rand(batch, heads) < 0.1] = -1
    call |= {"first_slots": draw.indices(first_slots), "windows": draw.indices(windows)}
    call["sequence_lens"] = draw.indices(lengths)
    return call
