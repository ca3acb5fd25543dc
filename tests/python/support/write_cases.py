"""Random calls of the operators that write a cache."""

import torch
from attention_cases import HEAD_SIZES
from drawing import FLOATS, junk

WRITTEN = ("key_cache", "value_cache", "key_scale", "value_scale")


def draw_rows_and_caches(draw, tokens, heads, pool):
    """Rows to write, and caches [*pool, D] of junk with their scales."""
    dtype = draw.choice(FLOATS)
    call = {"value": None, "value_cache": None}
    for name in ("key",) if draw.sometimes(0.15) else ("key", "value"):
        size = draw.choice((*HEAD_SIZES, 576))
        call[name] = draw.view(torch.randn(tokens, heads, size).to(dtype))
        quantized = draw.sometimes(0.6)
        call[f"{name}_cache"] = draw.cache(*pool, size, torch.int8 if quantized else dtype)
        if quantized and draw.sometimes(0.4):
            call[f"{name}_scale"] = draw.parameter(junk((*pool, 1), dtype), dtype)
        elif quantized:
            call[f"{name}_scale"] = draw.parameter(
                (torch.rand(draw.channel_shape(heads, size)) + 0.3) / 50, dtype
            )
            if draw.sometimes(0.5):
                call[f"{name}_zero"] = draw.view(
                    (torch.randn(draw.channel_shape(heads, size)) * 9).to(draw.choice((dtype, torch.int32)))
                )
    return call


def draw_write(draw):
    tokens, heads = draw.choice((0, 1, 5, 70)), draw.choice((1, 3))
    pages, page_size = draw.randint(1, 9), draw.choice((1, 5, 16))
    call = draw_rows_and_caches(draw, tokens, heads, (pages, page_size, heads))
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
