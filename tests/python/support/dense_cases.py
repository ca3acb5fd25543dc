"""Random calls of dense attention, and a call taken apart into batches of one length."""

import dataclasses
import itertools
import math

import torch
from attention_cases import additive, outside_the_band
from drawing import FLOATS, Draw

from attnkit.reference._dropout import dropout_gains

DENSE_OPERANDS = ("query", "key", "value", "sinks", "mask")
HEAD_SIZES = (1, 5, 16, 26, 26, 32, 32, 40, 40, 64, 64, 72, 128, 160)
# A vector, a panel of queries and a tile of keys each end at one of these.
EDGES = (8, 16, 32, 48, 64, 64, 96, 128, 192, 256)
MOST_SCORES = 150_000  # fp64 and the bounds take about a microsecond for each


def starts_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def draw_length(draw, longest):
    near_an_edge = draw.choice(EDGES) + draw.randint(-1, 1)
    return draw.choice((draw.randint(1, 9), draw.randint(1, 80), draw.randint(1, longest), near_an_edge))


def draw_lengths(draw, packed):
    """Each sequence's queries and keys. Packed ones are uneven, or empty, or as long as an earlier one."""
    is_self_attention = draw.sometimes(0.4)

    def one():
        queries, keys = (0 if packed and draw.sometimes(0.15) else draw_length(draw, n) for n in (300, 700))
        return queries, queries if is_self_attention else keys

    lengths = [one()]
    for _ in range(draw.choice((0, 1, 2, 4, 8) if packed else (0, 1, 1, 2))):
        lengths.append(one() if packed and draw.sometimes(0.75) else draw.choice(lengths))
    while len(lengths) > 1 and sum(map(math.prod, lengths)) > MOST_SCORES:
        lengths.pop()
    return lengths


def draw_visible(draw, shape):
    """One pattern of visible keys, which broadcasts to [B, Hq, Lq, Lk]."""
    batch, heads, queries, keys = shape
    i, j = torch.arange(queries)[:, None], torch.arange(keys)

    def key_numbers(rows=1):
        """They often fall on the edge of a vector or a tile."""
        step = draw.choice((1, 1, 16, 64))
        return torch.randint(keys + step, (batch, draw.choice((1, 1, heads)), rows, 1)) // step * step

    def documents():
        cuts = torch.rand(batch, 1, 1, 1, draw.randint(1, 5))
        return (i[..., None] > cuts * queries).sum(-1) == (j[:, None] > cuts * keys).sum(-1)

    return draw.choice(
        (
            lambda: j < key_numbers(),  # padding on the right
            lambda: j >= key_numbers(),  # padding on the left
            lambda: (j < key_numbers() // 2) | (j >= (keys + key_numbers()) // 2),  # a gap
            lambda: (j >= key_numbers(queries) // 2) & (j < key_numbers(queries)),  # a range for each row
            lambda: j <= i + draw.choice((0, keys - queries)),
            documents,
            lambda: torch.rand(shape) < draw.choice((0.01, 0.1, 0.7, 0.99, 1)),
            lambda: torch.rand(batch, 1, queries, 1) < 0.7,  # rows that see nothing
            lambda: i < draw.randint(0, queries),  # padded queries
        )
    )()


def draw_mask(draw, shape, dtype, hidden_scores):
    """Gives the mask, and what it adds to a hidden score. It may have any shape that broadcasts."""
    visible = torch.ones(1, 1, 1, 1, dtype=torch.bool)
    for _ in range(draw.choice((1, 1, 2))):
        visible = visible & draw_visible(draw, shape)
    sizes = [draw.choice((own, own, own, full, 1)) for own, full in zip(visible.shape, shape, strict=True)]
    visible = visible.expand(shape)[tuple(map(slice, sizes))]
    while visible.shape[:1] == (1,) and draw.sometimes(0.7):
        visible = visible[0]
    mask, hidden_score = visible.clone(), -math.inf
    if draw.sometimes(0.7):
        dtype = draw.choice((dtype, dtype, *FLOATS))
        hidden_score = draw.choice(hidden_scores) or torch.finfo(dtype).min
        mask = (
            (torch.randn(visible.shape) * draw.choice((0, 1))).masked_fill(~visible, hidden_score).to(dtype)
        )
    mask = draw.view(mask)
    return mask.expand(shape) if draw.sometimes(0.1) else mask, hidden_score


def draw_options(draw, call, sequences):
    heads, dtype = call["query"].shape[-2], call["query"].dtype
    slopes = torch.rand(draw.choice([(heads,), (sequences, heads)])) ** 4 * draw.choice((1, 1, -0.1))
    for name, chance, value in (
        ("causal", 0.35, True),
        ("top_left", 0.3, True),
        ("window", 0.3, draw_length(draw, 300)),
        ("lookahead", 0.35, draw_length(draw, 300) - 1),
        ("scale", 0.3, draw.choice((-0.1, 0.0, 0.05, 0.3))),
        ("softcap", 0.2, draw.choice((1.5, 20.0))),
        ("sinks", 0.2, draw.parameter(torch.randn(heads) + 2, dtype)),
        ("alibi_slopes", 0.25, draw.parameter(slopes, dtype)),
        ("dropout", 0.3, draw.choice((0.1, 0.1, 0.5, 0.9))),
        ("return_lse", 0.7, True),
    ):
        if draw.sometimes(chance):
            call[name] = value
    if "causal" in call and "lookahead" in call:
        call["lookahead"] = 0
    if "dropout" in call:
        call["seed"] = torch.tensor(draw.getrandbits(64) - 2**63)


def outweigh_the_mask(draw, call):
    """Makes a few queries or keys so large that some of their scores pass 1e4."""
    size = call["query"].shape[-1]
    typical_score = abs(call.get("scale", size**-0.5)) * size**0.5 * float(call["query"].abs().mean())
    # Gradients in fp16 stay finite only if the queries and the keys share the factor.
    both = ("query", "key")
    names = both if call["query"].dtype == torch.float16 else draw.choice((both, both[:1], both[1:]))
    for name in names:
        chosen = torch.rand(call[name].shape[:-1]) < draw.choice((0.01, 0.1))
        call[name][chosen] *= (1e4 / max(0.05, typical_score)) ** (1 / len(names))


def has_a_row_wholly_near(call, score):
    rows = (batch.mask.amax(-1) for batch in batches_of(call) if batch.mask.numel())
    return any(((top / score - 1).abs() < 0.01).any() for top in rows)


def draw_dense(seed, extremes=True):
    """All options combine. Without `extremes` a mask hides by -inf, so unfused PyTorch can be compared."""
    draw = Draw(seed)
    dtype, packed = draw.choice(FLOATS), draw.sometimes(0.4)
    lengths = draw_lengths(draw, packed)
    queries, keys = zip(*lengths, strict=True)
    most_heads = max(1, MOST_SCORES // max(1, sum(map(math.prod, lengths))))
    head_counts = ((1, 1), (2, 2), (3, 3), (2, 1), (3, 1), (4, 2), (6, 2), (8, 1))
    heads, kv_heads = draw.choice([counts for counts in head_counts if counts[0] <= most_heads])
    size = draw.choice(HEAD_SIZES)
    value_size = draw.choice(HEAD_SIZES) if draw.sometimes() else size

    def operand(tokens, *row, spread=1.0, offset=0.0):
        x = torch.randn(*([sum(tokens)] if packed else [len(tokens), tokens[0]]), *row) * spread + offset
        head_major = x.to(dtype).transpose(-2, -3).contiguous().transpose(-2, -3)
        return head_major if draw.sometimes() else draw.view(x.to(dtype))

    call = {
        "query": operand(queries, heads, size, spread=draw.choice((0.5, 3))),
        "key": operand(keys, kv_heads, size, offset=draw.choice((0, 0, 0, 2))),
        "value": operand(keys, kv_heads, value_size, offset=draw.choice((0, 0, 3))),
    }
    if packed:
        call |= {
            "cu_seqlens_q": draw.indices(starts_of(queries)),
            "cu_seqlens_k": draw.indices(starts_of(keys)),
        }
    draw_options(draw, call, len(lengths))
    if draw.sometimes(0.6):
        spare = [draw.choice((0, 0, 5)) * packed for _ in range(2)]
        shape = (len(lengths), heads, max(queries) + spare[0], max(keys) + spare[1])
        # None stands for finfo.min.
        hidden_scores = (-math.inf, None, -1e4, -1e4, -1e9) if extremes else (-math.inf,)
        call["mask"], hidden_score = draw_mask(draw, shape, dtype, hidden_scores)
        if hidden_score == -1e4 and draw.sometimes(0.5):
            outweigh_the_mask(draw, call)
        # fp32 rounds such a row's scores to multiples of 64, which no first-order bound follows.
        if hidden_score == -1e9 and has_a_row_wholly_near(call, -1e9):
            call["mask"] = call["mask"].clamp(min=-3e4)
    return call


def summary_of(call):
    """A call in one line, for a failure's message."""

    def summary(name, x):
        if not torch.is_tensor(x) or name in ("cu_seqlens_q", "cu_seqlens_k", "seed"):
            return x.tolist() if torch.is_tensor(x) else x
        lowest = f" from {x.min():.3g}" if name == "mask" and x.is_floating_point() and x.numel() else ""
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{lowest}"

    return ", ".join(f"{name}={summary(name, x)}" for name, x in call.items())


@dataclasses.dataclass
class Batch:
    """Sequences of one length: those of a call that is not packed, or one of the packed ones."""

    sequences: slice
    rows: tuple  # indexes a tensor that has a row for each query, and gives [B, Lq, ...]
    slots: tuple  # the same for the keys
    query: torch.Tensor  # [B, L, H, D], as are the next two
    key: torch.Tensor
    value: torch.Tensor
    mask: torch.Tensor = None  # [B, Hq, Lq, Lk] in fp64, as are the next two; -inf where a key is hidden
    alibi: torch.Tensor = None
    gains: torch.Tensor = None  # dropout's

    def part_of(self, mask_shape):
        """The index of this batch's entries in a mask with four axes."""
        own = self.sequences, slice(None), slice(self.query.shape[1]), slice(self.key.shape[1])
        return tuple(slice(None) if size == 1 else part for size, part in zip(mask_shape, own, strict=True))


def batches_of(call):
    """It shares only dropout's generator with attnkit.reference."""
    tokens, heads = call["query"].shape[:-2], call["query"].shape[-2]
    places = [(slice(None), (...,), (...,))]
    if "cu_seqlens_q" in call:
        rows, slots = (
            [(None, slice(*ends)) for ends in itertools.pairwise(call[name].tolist())]
            for name in ("cu_seqlens_q", "cu_seqlens_k")
        )
        places = [(slice(b, b + 1), rows[b], slots[b]) for b in range(len(rows))]
    mask, slopes = additive(call.get("mask")), call.get("alibi_slopes", torch.zeros(heads)).double()
    mask = mask[(None,) * (4 - mask.ndim)]
    row_numbers = torch.arange(tokens.numel() * heads).view(*tokens, heads)
    for sequences, rows, slots in places:
        batch = Batch(sequences, rows, slots, call["query"][rows], call["key"][slots], call["value"][slots])
        (count, queries), keys = batch.query.shape[:2], batch.key.shape[1]
        shape = (count, heads, queries, keys)
        positions = torch.arange(queries) + (0 if call.get("top_left") else keys - queries)
        behind = positions[:, None] - torch.arange(keys)
        own_mask = mask[batch.part_of(mask.shape)].expand(shape)
        batch.mask = own_mask.masked_fill(outside_the_band(call, behind), -math.inf)
        own_slopes = slopes[sequences] if slopes.ndim == 2 and len(slopes) > 1 else slopes
        batch.alibi = (-own_slopes[..., None, None] * behind.abs()).expand(shape)
        batch.gains = torch.ones((), dtype=torch.float64).expand(shape)
        if call.get("dropout"):
            numbers = row_numbers[rows].transpose(1, 2).numpy()
            batch.gains = torch.from_numpy(dropout_gains(call["dropout"], int(call["seed"]), numbers, keys))
        yield batch


def joined(call, parts):
    """Puts the batches' tensors [B, L, ...] together, in the layout of the call."""
    return torch.cat(parts, 1)[0] if "cu_seqlens_q" in call else parts[0]
