"""Valid calls of ATB's PagedAttention, and its result by the contract's formulas, a row at a time."""

import dataclasses
import math

import torch
from drawing import junk
from error_bounds import ONE_HEAD, Attention, as_operand

from attnkit import ascend

NORM, ALIBI, SPEC = 1, 2, 3
DEQUANT, OFFLINE, ONLINE = 1, 2, 3


def to_nz(rows, group=16):
    """[X, R, W], with W a multiple of `group`, as [X, W / group, R, group]."""
    return rows.unflatten(2, (-1, group)).transpose(1, 2).contiguous()


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


@dataclasses.dataclass
class Call:
    """`mask` names the axes of its logical shape."""

    profile: str = "910B"
    param: dict = dataclasses.field(default_factory=dict)
    lengths: tuple = (37, 5, 70)
    queries: tuple = (3, 1, 2)
    mask: str = ""
    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    value_size: int = 0
    slots: int = 16
    dtype: torch.dtype = torch.float16
    int64_scales: bool = False

    def __post_init__(self):
        if self.get("mlaVHeadSize"):
            self.kv_heads, self.value_size = 1, self.get("mlaVHeadSize")
        self.value_size = self.value_size or self.size
        self.nz, self.qkv = self.profile in ("310P", "910A"), self.get("quantType") in (OFFLINE, ONLINE)
        defaults = {"headNum": self.heads, "kvHeadNum": self.kv_heads, "qkScale": 0.25}
        if self.qkv:
            defaults["outDataType"] = 1 if self.dtype == torch.float16 else 27
        self.param = defaults | self.param
        self.each = self.kv_heads if self.get("compressType") else 1
        queries = self.queries if self.get("calcType") else [1] * len(self.lengths)
        self.counts = [q if length or self.nz else 0 for q, length in zip(queries, self.lengths, strict=True)]
        self.head_lengths = [length + 9 * g for length in self.lengths for g in range(self.each)]

    def get(self, name):
        return self.param.get(name, 0)

    def operation(self):
        return ascend.PagedAttentionOperation(self.profile, **self.param)

    def _data(self, shape, as_codes):
        if as_codes:
            return torch.randint(-5, 6, shape, dtype=torch.int8)
        return (torch.rand(shape) * 2 - 1).to(self.dtype)

    def _mask(self, width):
        sizes = {"B": len(self.lengths), "H": self.heads, "T": sum(self.counts), "R": max(self.counts)}
        sizes |= {"1": 1, "W": width, "E": len(self.head_lengths)}
        shape = [sizes[axis] for axis in self.mask]
        hidden = torch.rand(shape) < 0.3
        hidden[..., 0] = False
        if self.ones_hide:
            return hidden.to(self.dtype)
        return torch.randn(shape).masked_fill(hidden, -10000).to(self.dtype)

    @property
    def ones_hide(self):
        return self.get("mlaVHeadSize") and self.get("calcType") and self.dtype == torch.bfloat16

    def logical(self):
        """The inputs in ATB's order, with ND caches and masks."""
        entries, quant = len(self.head_lengths), self.get("quantType")
        width = -(-max(*self.head_lengths, 1) // self.slots)
        blocks = (entries * width, self.slots, self.kv_heads // self.each)
        x = {"query": self._data((sum(self.counts), self.heads, self.size), self.qkv)}
        x["keyCache"] = self._data((*blocks, self.size), quant)
        if not self.get("mlaVHeadSize"):
            x["valueCache"] = self._data((*blocks, self.value_size), quant)
        x["blockTables"] = torch.randperm(blocks[0], dtype=torch.int32).view(entries, width)
        x["contextLens"] = int32(self.head_lengths)
        for row, length in zip(x["blockTables"], self.head_lengths, strict=True):
            unused = row[-(-length // self.slots) :]
            x["keyCache"][unused] = junk((), x["keyCache"].dtype)
            unused[:] = -1
        if self.get("maskType"):
            x["mask"] = self._mask(max(self.head_lengths) + 3)
        if self.get("batchRunStatusEnable"):
            x["batchRunStatus"] = (x["contextLens"] > 0).int()
        for side, size in (("k", self.size), ("v", self.value_size)) if quant else ():
            count = self.heads if self.qkv else self.kv_heads * size
            x[f"{side}Descale"] = (torch.rand(count) + 0.5) / (20 if self.qkv else 5)
            if quant == DEQUANT and self.get("hasQuantOffset"):
                x[f"{side}Offset"] = torch.randint(-3, 4, (count,), dtype=torch.int32)
        if self.get("calcType"):
            x["qSeqLens"] = int32(self.queries)
        if self.get("compressType") == 2:
            x["razorOffset"] = torch.rand(blocks[:2]) * 8
        if quant == OFFLINE:
            x["pScale"] = torch.linspace(0, 127, self.heads)
            x["vDescale"] /= 127
        if self.get("scaleType"):
            x["logN"] = (torch.rand(len(self.lengths)) + 1).to(torch.float16 if self.nz else torch.float32)
        return x

    def stored(self, logical):
        """The same inputs, laid out as this chip wants them."""
        x = dict(logical)
        for name in x.keys() & {"keyCache", "valueCache"}:
            if self.nz:
                x[name] = to_nz(x[name].flatten(2))
            elif self.get("inputLayout"):
                x[name] = x[name].transpose(1, 2).contiguous()
        if self.nz and "mask" in x:
            rows, width = x["mask"].shape[-2:]
            x["mask"] = to_nz(
                torch.nn.functional.pad(x["mask"].view(-1, rows, width), (0, -width % 16, 0, -rows % 16))
            )
        for name in ("kDescale", "vDescale") if self.int64_scales else ():
            x[name] = x[name].view(torch.int32).long()
        return x

    def exact(self, x):
        return self._each_row(self._result, x)

    def error_bound(self, x):
        """Bounds each element's error, for a call with a float query."""
        return self._each_row(self._error_bound, x)

    def _each_row(self, function, x):
        def row(r, b, i, h):
            operands = self._operands(x, r, b, i, h)
            return (
                function(x, h, *operands) if operands else torch.zeros(self.value_size, dtype=torch.float64)
            )

        rows = [(b, i) for b, count in enumerate(self.counts) for i in range(count)]
        return torch.stack(
            [torch.stack([row(r, b, i, h) for h in range(self.heads)]) for r, (b, i) in enumerate(rows)]
        )

    def _operands(self, x, r, b, i, h):
        """Row r's query, keys and values for head h, and its scores' offset, scale and mask."""
        g = h // (self.heads // self.kv_heads)
        entry = b * self.each + g % self.each
        length = self.head_lengths[entry]
        if length == 0:
            return None
        j = torch.arange(length)
        place = (x["blockTables"][entry, j // self.slots], j % self.slots)

        def read(side, cache, size):
            rows = cache[place][:, 0 if self.each > 1 else g, :size].double()
            if self.get("quantType") != DEQUANT:
                return rows
            channels = slice(g * size, (g + 1) * size)
            offset = x[f"{side}Offset"][channels] if f"{side}Offset" in x else 0
            return (rows + offset) * x[f"{side}Descale"][channels]

        values = read("v", x.get("valueCache", x["keyCache"]), self.value_size)
        offset = x["razorOffset"][place].double() if "razorOffset" in x else 0.0
        scale = self.param["qkScale"] * (float(x["kDescale"][h]) if self.qkv else 1)
        scale *= float(x["logN"][b]) if "logN" in x else 1
        mask = 0.0
        if "mask" in x:
            index = {"B": b, "E": b, "H": h, "T": r, "R": i, "1": 0, "W": length - self.counts[b] + i}
            mask = x["mask"][tuple(index[axis] for axis in self.mask[:-1])][:length]
            mask = mask.double() * (-3e38 if self.ones_hide else 1)
        return x["query"][r, h].double(), read("k", x["keyCache"], self.size), values, offset, scale, mask

    def _error_bound(self, x, h, query, keys, values, offset, scale, mask):
        # An int8 cache may be widened to the query's dtype. Its fixed-point path rounds less than that here,
        # as the query's channels are all of one size.
        query, widened = query[None, None], self.dtype if self.get("quantType") else torch.float64
        row = Attention(
            *(ONE_HEAD, self.dtype, query, [keys], [values], scale),
            slot_bias=offset,
            biases=(mask,),
            code_dot_spread=query**2 @ as_operand(keys, widened).T ** 2,
        )
        return row.out_bound(row.weights**2 @ as_operand(values, widened) ** 2)[0, 0]

    def _result(self, x, h, query, keys, values, offset, scale, mask):
        scores = (keys @ query + offset) * scale + mask
        weights = (scores - scores.max()).exp()
        if not self.qkv:
            return weights @ values / math.fsum(weights)
        factor, undone = (x["pScale"][h], 1) if "pScale" in x else (127, 127)
        return (weights * factor).half().round().double() @ values * x["vDescale"][h] / undone / weights.sum()


BF16 = torch.bfloat16
MULTI, MLA, DYNAMIC = {"calcType": 1}, {"mlaVHeadSize": 16}, {"batchRunStatusEnable": True}
IDLE = (37, 0, 70)


def masked(kind, axes, param=None, **others):
    return Call(param={"maskType": kind} | (param or {}), mask=axes, **others)


CALLS = {
    "plain": Call(),
    "bf16, kvHeadNum 0": Call(param={"kvHeadNum": 0}, kv_heads=4, dtype=BF16),
    "Dk unlike Dv": Call(value_size=48),
    "BNSD": Call(param={"inputLayout": 1}),
    "logN": Call(param={"scaleType": 1}),
    **{f"NORM {axes}": masked(NORM, axes) for axes in ("B1W", "WW", "1W", "BH1W")},
    **{f"ALIBI {axes}": masked(ALIBI, axes) for axes in ("BH1W", "H1W")},
    "SPEC": masked(SPEC, "TW"),
    **{f"multi-token NORM {axes}": masked(NORM, axes, MULTI) for axes in ("WW", "RW", "BRW")},
    "multi-token SPEC": masked(SPEC, "TW", MULTI, dtype=BF16),
    "multi-token with an idle sequence": masked(SPEC, "TW", MULTI, lengths=IDLE),
    "idle without the flag": Call(lengths=IDLE),
    **{f"dynamic NORM {axes}": masked(NORM, axes, DYNAMIC, lengths=IDLE) for axes in ("B1W", "WW", "1W")},
    "dynamic ALIBI, logN": masked(ALIBI, "BH1W", DYNAMIC | {"scaleType": 1}, lengths=IDLE),
    "DEQUANT": Call(param={"quantType": DEQUANT}, dtype=BF16),
    "DEQUANT, offsets": Call(param={"quantType": DEQUANT, "hasQuantOffset": True}),
    "DEQUANT, int64": Call(param={"quantType": DEQUANT, "hasQuantOffset": True}, int64_scales=True),
    "a stray hasQuantOffset": masked(SPEC, "TW", MULTI | {"hasQuantOffset": True}),
    "offline": Call(param={"quantType": OFFLINE}, lengths=(37, 5, 60)),
    "online": masked(NORM, "B1W", {"quantType": ONLINE}, lengths=(37, 5, 60), dtype=BF16),
    "online MLA": Call(param={"quantType": ONLINE} | MLA, lengths=(37, 5, 60)),
    "KVHEAD": Call(param={"compressType": 1}),
    **{f"KVHEAD NORM {axes}": masked(NORM, axes, {"compressType": 1}) for axes in ("B1W", "E1W", "WW")},
    **{f"KVHEAD ALIBI {axes}": masked(ALIBI, axes, {"compressType": 1}) for axes in ("BH1W", "H1W")},
    "KVHEAD DEQUANT": Call(param={"compressType": 1, "quantType": DEQUANT, "hasQuantOffset": True}),
    "KVHEAD_ROPE": Call(param={"compressType": 2}),
    "MLA 576/512": Call(param={"mlaVHeadSize": 512, "qkScale": 0.1}, size=576, heads=16),
    "MLA NORM, dynamic": masked(NORM, "B1W", MLA | DYNAMIC, lengths=IDLE),
    "MLA multi-token": Call(param=MLA | MULTI),
    "MLA SPEC": masked(SPEC, "TW", MLA | MULTI),
    "MLA SPEC in bf16, where 1 hides": masked(SPEC, "TW", MLA | MULTI, dtype=BF16),
    "910A": Call("910A"),
    "310P skips no row": Call("310P", lengths=IDLE),
    "310P BNSD": Call("310P", {"inputLayout": 1}),
    "310P logN": Call("310P", {"scaleType": 1}),
    "310P multi-token": Call("310P", MULTI),
    "310P SPEC": masked(SPEC, "TW", MULTI, profile="310P"),
    **{f"NZ NORM {axes}": masked(NORM, axes, profile="910A") for axes in ("B1W", "11W")},
    **{f"NZ ALIBI {axes}": masked(ALIBI, axes, profile="310P") for axes in ("BH1W", "H1W")},
    "any sizes": Call("any", size=20, value_size=7, slots=3, dtype=torch.float32),
    "any features": masked(
        ALIBI,
        "BHRW",
        MULTI | {"compressType": 2, "quantType": DEQUANT, "scaleType": 1, "inputLayout": 1},
        profile="any",
    ),
    "any MLA": masked(
        ALIBI, "HRW", MULTI | MLA | DYNAMIC | {"quantType": DEQUANT}, profile="any", lengths=IDLE
    ),
}
