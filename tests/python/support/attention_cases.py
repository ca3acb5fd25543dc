"""Random calls of paged_attention, and the same attention in unfused PyTorch."""

import dataclasses
import math

import torch
from drawing import CODE_RANGES, FLOATS, FP8, Draw, junk, unpacked

from attnkit._arrays import picked

HEAD_SIZES = (1, 8, 17, 32, 40, 64, 64, 72, 80, 128, 128, 256)
ROW_SHAPES = ((1, 1), (4, 1), (2, 2), (1, 3), (2, 4), (2, 5), (1, 6), (4, 7), (1, 8), (1, 16), (1, 64))


def draw_call(seed, options=True, integer_query=False, longest=None):
    """The arguments of one call. Every slot and table entry that it should not read holds junk."""
    draw = Draw(seed)
    dtype = torch.int8 if integer_query else draw.choice(FLOATS)
    kv_heads, group = draw.choice(ROW_SHAPES)
    key_size = draw.choice(HEAD_SIZES)
    value_size = draw.choice(HEAD_SIZES) if draw.sometimes() else key_size
    latent = draw.sometimes(0.15)
    if latent:
        key_size, value_size = draw.choice([(576, 512), (96, 64), (key_size, max(key_size // 2, 1))])
    per_head = options and draw.sometimes(0.2)
    batch = draw.randint(1, 4)
    longest = longest or draw.choice((5, 40, 150, 150, 1400 if key_size < 256 else 300))
    most_queries = draw.choice((1, 1, 3, 70 if group < 64 else 5))
    query_lens = [draw.randint(0, most_queries) if most_queries > 1 else 1 for _ in range(batch)]
    lengths = torch.randint(0, longest + 1, (batch, kv_heads) if per_head else (batch,))
    page_size = draw.choice((1, 3, 16, 16, 64, 200))
    tables = draw_tables(lengths, page_size)
    pages = int(tables.max()) + 2 if tables.max() >= 0 else 1
    cache_heads = 1 if per_head and draw.sometimes(0.5) else kv_heads
    used = used_slots(tables, lengths, (pages, page_size, cache_heads))

    shape = (sum(query_lens), kv_heads * group, key_size)
    spread = draw.choice((0.1, 1, 4))  # flat scores hide a wrong softmax
    call = {
        "query": draw.view(codes(shape) if integer_query else (torch.randn(shape) * spread).to(dtype)),
        "block_tables": draw.indices(tables),
        "context_lens": draw.indices(lengths),
        "causal": not draw.sometimes(),
    }
    if most_queries > 1:
        call["query_lens"] = draw.indices(query_lens)
    if draw.sometimes():
        call["scale"] = draw.uniform(-1, 2) / math.sqrt(key_size)
    quantized = integer_query or (options and draw.sometimes(0.4))
    code_dtype = torch.int8 if integer_query else draw.code_dtype(key_size | value_size)
    for name, size in ("key", key_size), ("value", value_size):
        if name == "value" and latent and call["key_cache"].ndim == 4:
            cache = call["key_cache"][..., : size // (2 if call["key_cache"].dtype == torch.uint8 else 1)]
        else:
            if not integer_query and name == "value" and draw.sometimes(0.25):
                code_dtype = draw.code_dtype(size)
            has_codes = integer_query or (quantized and not draw.sometimes(0.1))
            stored = code_dtype if has_codes else draw.float_cache_dtype(dtype) if options else dtype
            cache = draw.cache(*used.shape, size, stored)
            rows = (int(used.sum()), *cache.shape[3:])
            cache[used] = codes(rows, code_dtype) if has_codes else torch.randn(rows).to(stored)
        call[f"{name}_cache"] = cache
        if cache.dtype in CODE_RANGES:
            draw_quantization(draw, call, name, used, (kv_heads, size))
    if integer_query:
        call["query_scale"] = draw.view(
            (torch.rand(draw.choice([shape[:2], shape[1:2], ()])) + 1) * spread / 100
        )
    if options:
        draw_options(draw, call, used, longest)
    return call


def codes(shape, dtype=torch.int8):
    """Times `unit_scale`, they are about as large as normal numbers."""
    if dtype in FP8:
        return torch.randn(shape).to(dtype)
    return torch.randint(-128, 128, shape, dtype=torch.int8).view(dtype)


def unit_scale(dtype):
    return {torch.int8: 1 / 70, torch.uint8: 16 / 70}.get(dtype, 1)


def page_scales(shape, dtype):
    """The scales and zero points of a cache [P, S, Hkv, D] of this dtype."""
    pages, _, heads, channels = shape
    scales = (torch.rand(pages, 1, heads, channels) + 0.5) * unit_scale(dtype)
    return torch.stack([scales, torch.randn(scales.shape) / (7 * unit_scale(dtype))], 3)


def draw_tables(lengths, page_size):
    needed = -(-lengths // page_size)
    in_use = torch.arange(int(needed.max()) + 1) < needed[..., None]
    tables = torch.full(in_use.shape, -12345)
    tables[in_use] = torch.randperm(int(needed.sum()) + 2)[2:]
    return tables


def slots_of(table, length, page_size):
    positions = torch.arange(int(length))
    return table[positions // page_size].long(), positions % page_size


def used_slots(tables, lengths, shape):
    used = torch.zeros(shape, dtype=torch.bool)
    for b in range(len(tables)):
        if tables.ndim == 2:
            used[slots_of(tables[b], lengths[b], shape[1])] = True
        for head in range(tables.shape[1] if tables.ndim == 3 else 0):
            used[(*slots_of(tables[b, head], lengths[b, head], shape[1]), head % shape[2])] = True
    return used


def per_slot(used, values):
    return torch.where(used, values, math.nan)


def draw_quantization(draw, call, name, used, channel_shape):
    dtype, code_dtype = call["query"].dtype, call[f"{name}_cache"].dtype
    unit = unit_scale(code_dtype)
    if code_dtype in FP8 and draw.sometimes(0.2):
        return
    if code_dtype not in FP8 and draw.sometimes(0.15 if dtype == torch.int8 else 0.4):
        scales = page_scales((*used.shape, channel_shape[1]), code_dtype)
        call[f"{name}_scale"] = draw.view(per_slot(used.any(1, True)[..., None, None], scales))
        return

    def parameter(make, shape):
        values = per_slot(used, make(used.shape))[..., None] if draw.sometimes(0.4) else make(shape)
        return draw.parameter(values, dtype)

    per_head = dtype == torch.int8 and name == "key"
    shape = (channel_shape[0], 1) if per_head else draw.channel_shape(*channel_shape)
    call[f"{name}_scale"] = parameter(lambda s: (torch.rand(s) + 0.5) * unit, shape)
    if code_dtype not in FP8 and draw.sometimes(0.4):
        zero = parameter(lambda s: torch.randn(s) / (7 * unit), draw.channel_shape(*channel_shape))
        call[f"{name}_zero"] = zero.int() if zero.ndim <= 2 and draw.sometimes() else zero


def draw_options(draw, call, used, longest):
    tokens, heads, _ = call["query"].shape
    dtype = call["query"].dtype
    if draw.sometimes():
        call["window"] = draw.choice((1, 4, 33, 100, 1100))
    if draw.sometimes():
        call["softcap"] = draw.choice((0.5, 5.0, 50.0))
    if draw.sometimes(0.15):
        call["query_positions"] = draw.indices(torch.randint(-3, longest + 20, (tokens,)))
    if draw.sometimes(0.4):
        width = longest + draw.choice((0, 5))
        shape = draw.choice(
            [(tokens, heads, width), (tokens, 1, width), (heads, width), (width,), (tokens, 1, 1)]
        )
        keep = torch.rand(shape) < draw.choice((0.05, 0.7, 1))
        additive = draw.parameter(torch.where(keep, torch.randn(shape), -math.inf), dtype)
        call["mask"] = draw.view(keep) if draw.sometimes(0.5) else additive
    for name, values in (
        ("alibi_slopes", torch.rand(heads) ** 4),
        ("sinks", torch.randn(heads) * 3),
        ("sequence_scale", torch.rand(len(call["block_tables"])) + 0.5),
        ("slot_bias", per_slot(used.any(2), torch.randn(used.shape[:2]) * 3)),
    ):
        if draw.sometimes(0.25):
            call[name] = draw.parameter(values, dtype)
    if "alibi_slopes" in call and draw.sometimes(0.5):
        call["alibi_slopes"] = draw.parameter(torch.rand(len(call["block_tables"]), heads) ** 4, dtype)
    if not call["causal"] and draw.sometimes(0.5):
        call["lookahead"] = draw.choice((0, 1, 4, 33))


def quantization_of(call, name, place, head, kv_heads):
    """A cache's scale and zero point at these slots, each broadcasting to [slots, D]."""

    if getattr(both := call.get(f"{name}_scale"), "ndim", 0) == 5:
        return both[place[0], 0, head % both.shape[2]].double().unbind(1)

    def parameter(suffix, default):
        x = call.get(f"{name}_{suffix}")
        x = torch.as_tensor(default if x is None else x, dtype=torch.float64)
        if x.ndim == 4:
            return x[(*place, head % x.shape[2])]
        return torch.atleast_2d(x).expand(kv_heads, -1)[head, None]

    return parameter("scale", 1), parameter("zero", 0)


def cached_rows(call, name, place, head, kv_heads):
    """The keys or values [slots, D] that one head holds at these slots, in fp64."""
    cache = call[f"{name}_cache"]
    scale, zero = quantization_of(call, name, place, head, kv_heads)
    return (unpacked(picked(cache, (*place, head % cache.shape[2])).flatten(1)) - zero) * scale


@dataclasses.dataclass
class KvHead:
    """What one KV head of one sequence attends with, in fp64. Its scores are [tokens, group, length]."""

    index: tuple  # of its rows in the query and the results
    location: tuple  # the slots, the head and the number of KV heads, as `cached_rows` takes them
    query: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    slot_bias: torch.Tensor
    sequence_scale: float
    alibi: torch.Tensor
    mask: torch.Tensor  # additive, and -inf wherever the mask or the band hides a key
    sinks: torch.Tensor


def kv_heads_of(call):
    query, tables, lengths = call["query"].double(), call["block_tables"], call["context_lens"]
    if "query_scale" in call:
        query = query * torch.as_tensor(call["query_scale"])[..., None]
    tables = tables.clamp(0, len(call["key_cache"]) - 1)  # an entry that no query needs may hold anything
    tokens, heads, _ = query.shape
    kv_heads = tables.shape[1] if tables.ndim == 3 else call["key_cache"].shape[2]
    query_lens = call["query_lens"].tolist() if "query_lens" in call else [1] * len(tables)
    mask = additive(call.get("mask"))
    slopes = call.get("alibi_slopes", torch.zeros(heads)).double().expand(len(tables), heads)
    sinks = call.get("sinks", torch.full((heads,), -math.inf)).double()
    for b, rows in enumerate(torch.arange(tokens).split(query_lens)):
        for head, members in enumerate(torch.arange(heads).chunk(kv_heads)):
            sequence, index = (b, head)[: tables.ndim - 1], (rows[:, None], members)
            length = int(lengths[sequence])
            place = slots_of(tables[sequence], length, call["key_cache"].shape[1])
            last = torch.arange(length - len(rows), length)
            positions = call["query_positions"][rows] if "query_positions" in call else last
            behind = positions[:, None, None] - torch.arange(length)
            own_mask = mask.expand(tokens, heads, max(mask.shape[-1], length))[index][..., :length]
            yield KvHead(
                index=index,
                location=(place, head, kv_heads),
                query=query[index],
                keys=cached_rows(call, "key", place, head, kv_heads),
                values=cached_rows(call, "value", place, head, kv_heads),
                slot_bias=call["slot_bias"][place].double() if "slot_bias" in call else torch.zeros(()),
                sequence_scale=float(call["sequence_scale"][b]) if "sequence_scale" in call else 1.0,
                alibi=-slopes[b, members, None] * behind.abs(),
                mask=own_mask.masked_fill(outside_the_band({"causal": True} | call, behind), -math.inf),
                sinks=sinks[members, None],
            )


def outside_the_band(call, behind):
    """Whether causality, the window or the lookahead hides a key that lies so far behind its query."""
    hidden = behind >= (call.get("window") or math.inf)
    lookahead = 0 if call.get("causal") else call.get("lookahead")
    return hidden if lookahead is None else hidden | (behind < -lookahead)


def additive(mask):
    """Any mask, or None, as an fp64 term to add to the scores."""
    mask = torch.atleast_1d(torch.tensor(True) if mask is None else mask)
    return mask.double().log() if mask.dtype == torch.bool else mask.double()


def result_shape(call):
    values = call["value_cache"]
    return (*call["query"].shape[:2], math.prod(values.shape[3:]) * (2 if values.dtype == torch.uint8 else 1))


def unfused(call, dtype):
    """Each step as one PyTorch call in `dtype`. It shares nothing with attnkit.reference."""
    out, lse = junk(result_shape(call), dtype), junk(result_shape(call)[:2], dtype)
    for head in kv_heads_of(call):
        scores = head.query.to(dtype) @ head.keys.to(dtype).T + head.slot_bias.to(dtype)
        scores = scores * call.get("scale", head.query.shape[-1] ** -0.5) * head.sequence_scale
        if "softcap" in call:
            scores = torch.tanh(scores / call["softcap"]) * call["softcap"]
        scores = (scores + head.alibi.to(dtype) + head.mask.to(dtype)).masked_fill(
            head.mask.isinf(), -math.inf
        )
        scores = torch.cat([scores, head.sinks.to(dtype).expand(len(scores), -1, 1)], -1)
        out[head.index] = scores.softmax(-1).nan_to_num()[..., :-1] @ head.values.to(dtype)
        lse[head.index] = scores.logsumexp(-1)
    return out, lse


def largest_error(result, exact):
    return (
        float(torch.where(result == exact, 0, result.double() - exact).abs().max()) if exact.numel() else 0.0
    )


def allowed_error(baseline, exact):
    """Twice unfused PyTorch's error (four times in fp32), and one unit in the largest value's last place."""
    top = largest_error(torch.zeros(()), exact.nan_to_num(0, 0, 0))
    last_place = torch.finfo(baseline.dtype).eps * 2 ** math.floor(math.log2(max(top, 1e-4)))
    return (4 if baseline.dtype == torch.float32 else 2) * largest_error(baseline, exact) + last_place


def with_shared_prefixes(draw, call):
    """A batch of forks of the call's sequences, with their tokens. Each leaves its sequence at some page, or
    stops early, and a fork may be forked again."""
    page_size, (tokens, heads, _) = call["key_cache"].shape[1], call["query"].shape
    tables, lengths = list(call["block_tables"]), list(call["context_lens"])
    origins = list(range(len(tables)))
    for _ in range(draw.choice((1, 3, 9))):
        parent = draw.randrange(len(tables))
        table, length = tables[parent].clone(), lengths[parent]
        if draw.sometimes(0.7):  # its whole pages from some entry on take another order
            whole = int(length.min()) // page_size
            first = draw.randint(whole // 3, whole)
            table[..., first:whole] = table[..., first:whole].flip(-1)
        tables.append(table)
        lengths.append((length - draw.choice((0, 1, 70))).clamp(min=0))
        origins.append(origins[parent])
    order = torch.randperm(len(tables))
    sequences = torch.tensor(origins)[order]
    own_tokens = torch.arange(tokens).split(call["query_lens"].tolist() if "query_lens" in call else 1)
    rows = torch.cat([own_tokens[b] for b in sequences])
    forks = {"block_tables": torch.stack(tables)[order], "context_lens": torch.stack(lengths)[order]}
    for name, x in call.items():
        if name in ("query_lens", "sequence_scale") or (name == "alibi_slopes" and x.ndim == 2):
            forks[name] = x[sequences]
        elif name in ("query", "query_positions") or (name, getattr(x, "ndim", 0)) in BY_TOKEN:
            forks[name] = x[rows]
    # Forks with the same query would hide a row that went to the wrong one.
    forks["query"] = forks["query"][torch.randperm(len(rows))][:, torch.randperm(heads)]
    return call | forks | {"share_prefixes": True}


BY_TOKEN = (("mask", 3), ("query_scale", 2))  # with these ranks, these arguments have a row for each token
QUERY_AND_KEYS = ("query", "key_cache", "block_tables", "context_lens", "query_lens")


def draw_sparse_call(seed):
    call = draw_call(seed)
    kept = (*QUERY_AND_KEYS, "value_cache", "scale", "key_scale", "key_zero", "value_scale", "value_zero")
    call = {name: x for name, x in call.items() if name in kept}
    draw, lengths = Draw.after(seed), call["context_lens"]
    kv_heads = lengths.shape[1] if lengths.ndim == 2 else call["key_cache"].shape[2]
    owners = torch.arange(len(lengths)).repeat_interleave(call.get("query_lens", 1))
    limits = lengths.reshape(len(lengths), -1)[owners, :, None]
    shape = (len(owners), kv_heads, draw.choice((0, 1, 30, 200, 1100 if len(owners) < 9 else 70)))
    positions = (torch.rand(shape) * limits).long().minimum(limits - 1)
    positions[torch.rand(shape) < draw.choice((0, 0.3, 0.99))] = -1
    return call | {"indices": draw.indices(positions)}, owners
