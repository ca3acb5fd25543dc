"""Sequences for torch_npu's attention functions, in its layouts, and a check of results against fp64."""

import itertools

import torch
from error_bounds import assert_within, paged_bounds

from attnkit import reference

BLOCK = 16
TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def running(lengths):
    return list(itertools.accumulate(lengths))


def band(before=10**9, after=0, top_left=False):
    """Which keys a sequence's queries see, as [queries, 1, keys]."""

    def sees(sequence, queries, keys):
        offsets = torch.arange(keys) - torch.arange(queries)[:, None] - (0 if top_left else keys - queries)
        return ((offsets >= -before) & (offsets <= after))[:, None]

    return sees


EVERYTHING, CAUSAL = band(after=10**9), band()


def padded(rows, layout):
    """Rows [S, N, D] of each sequence, in a layout. The padding is NaN or, for integers, 77."""
    if "T" in layout:
        return torch.cat(rows).permute(["TND".index(axis) for axis in layout]).contiguous()
    filler = torch.nan if rows[0].is_floating_point() else 77
    x = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filler)
    x = x.permute(["BSND".index(axis) for axis in layout.replace("H", "ND")]).contiguous()
    return x.flatten(-2) if "H" in layout else x


def unpadded(x, layout, lengths, heads):
    if "T" in layout:
        return x.permute([layout.index(axis) for axis in "TND"])[: sum(lengths)].split(lengths)
    x, layout = (x.unflatten(-1, (heads, -1)), layout[:-1] + "ND") if "H" in layout else (x, layout)
    return [rows[:n] for rows, n in zip(x.permute([layout.index(a) for a in "BSND"]), lengths, strict=True)]


class Sequences:
    def __init__(self, queries, keys, heads=4, kv_heads=2, size=32, value_size=None, dtype=torch.float16):
        self.query_lens, self.key_lens, self.heads, self.kv_heads = list(queries), list(keys), heads, kv_heads
        self.queries = [torch.randn(n, heads, size).to(dtype) for n in queries]
        self.keys = [torch.randn(n, kv_heads, size).to(dtype) for n in keys]
        self.values = [torch.randn(n, kv_heads, value_size or size).to(dtype) for n in keys]
        self.scale = 0.7 * size**-0.5
        width = -(-max(keys) // BLOCK) + 1
        self._pages = torch.randperm(len(keys) * width).view(len(keys), width)
        self.table = self._pages.int().masked_fill(torch.arange(width) * BLOCK >= int32(keys)[:, None], -1)

    def operands(self, layout):
        return [padded(rows, layout) for rows in (self.queries, self.keys, self.values)]

    def cache(self, rows, form="BSND"):
        """The rows in shuffled blocks: in a layout, or for "NZ" as [P, N, D / c, S, c] with 32 bytes in c."""
        filler = torch.nan if rows[0].is_floating_point() else 77
        cache = torch.full((self._pages.numel(), BLOCK, *rows[0].shape[1:]), filler).to(rows[0].dtype)
        for pages, own in zip(self._pages, rows, strict=True):
            for page, part in zip(pages, own.split(BLOCK), strict=False):
                cache[page, : len(part)] = part
        if form == "NZ":
            return cache.unflatten(3, (-1, 32 // cache.itemsize)).movedim(1, 3).contiguous()
        return {"BSND": cache, "BSH": cache.flatten(2), "BNSD": cache.transpose(1, 2).contiguous()}[form]

    def call(self, sequence, sees, **options):
        query, key, value = (x[sequence] for x in (self.queries, self.keys, self.values))
        call = {"query": query, "key_cache": key[None], "value_cache": value[None], "causal": False}
        call |= {"block_tables": int32([[0]]), "context_lens": int32([len(key)]), "scale": self.scale}
        return (
            call | {"query_lens": int32([len(query)]), "mask": sees(sequence, len(query), len(key))} | options
        )

    def check(self, out, layout, sees, lse=None, **options):
        """``sees`` gives each sequence's mask, which may be additive. ``lse`` is in CANN's shape."""
        assert out.is_contiguous()
        outs = unpadded(out, layout, self.query_lens, self.heads)
        if lse is not None:
            lses = unpadded(lse, "TND" if "T" in layout else "BNSD", self.query_lens, self.heads)
        for sequence, got in enumerate(outs):
            if not self.key_lens[sequence]:
                assert not got.any()
            elif len(got):
                call = self.call(sequence, sees, **options)
                exact, bounds = reference.paged_attention(**call, return_lse=True), paged_bounds(call)
                assert_within(got, torch.as_tensor(exact[0]), bounds[0], f"sequence {sequence}")
                if lse is not None:
                    assert_within(lses[sequence][..., 0], torch.as_tensor(exact[1]), bounds[1], "lse")
