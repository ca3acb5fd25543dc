"""Seeded random tensors, layouts and caches."""

import importlib
import math
import random

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# The least and the greatest code of each dtype of quantised cache. A uint8 holds two codes.
CODE_RANGES = {torch.int8: (-128, 127), torch.uint8: (-8, 7)}
CODE_RANGES |= {dtype: (torch.finfo(dtype).min, torch.finfo(dtype).max) for dtype in FP8}
CACHE_LAYOUTS = ("dense", "dense", "head-major", "padded", "grouped", "channel-major")


def junk(shape, dtype):
    """What unused memory holds in these tests: it spoils any result that it reaches."""
    return torch.full(shape, math.nan if dtype.is_floating_point else 99).to(dtype)


def same_bits(a, b):
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[a.itemsize]
    return a.dtype == b.dtype and torch.equal(a.view(integers), b.view(integers))


def as_numpy(x):
    if not torch.is_tensor(x):
        return x
    if x.dtype not in (torch.bfloat16, *FP8):
        return x.numpy()
    dtype = getattr(importlib.import_module("ml_dtypes"), str(x.dtype).removeprefix("torch."))
    return x.view(torch.int16 if x.itemsize == 2 else torch.int8).numpy().view(dtype)


def unpacked(rows):
    """The codes or the values that these elements of a cache hold, in fp64."""
    if rows.dtype == torch.uint8:
        return torch.stack([rows & 15, rows >> 4], -1).flatten(-2).double() - 8
    return rows.double()


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)

    @classmethod
    def after(cls, seed):
        """Adds to what `seed` drew. The same seed again would tie each new choice to one of the first."""
        return cls(seed + 2**31)

    def sometimes(self, chance=0.3):
        return self.random() < chance

    def view(self, x):
        """Gives the same values, at times with gaps between them or with their axes in another order."""
        if x.ndim == 0 or not self.sometimes():
            return x
        order = self.sample(range(x.ndim), x.ndim) if self.sometimes() else list(range(x.ndim))
        step = self.choice((1, 1, 2))
        spread = junk([step * x.shape[axis] + 1 for axis in order], x.dtype)
        view = spread[(slice(1, None, step),) * x.ndim].permute(*[order.index(a) for a in range(x.ndim)])
        return view.copy_(x)

    def indices(self, values):
        return self.view(torch.as_tensor(values).to(self.choice((torch.int32, torch.int64))))

    def parameter(self, x, dtype):
        """Gives a view of x in fp32, or at times in the activations' dtype."""
        return self.view(x.to(dtype if dtype in FLOATS and self.sometimes() else torch.float32))

    def code_dtype(self, channels):
        """The dtype of a quantised cache that can have this many channels."""
        return self.choice((torch.int8, torch.int8, *FP8, *[torch.uint8] * (3 if channels % 2 == 0 else 0)))

    def float_cache_dtype(self, dtype):
        """The dtype of a cache that is not quantised, for activations of this dtype."""
        return self.choice(FLOATS) if dtype == torch.float32 and self.sometimes(0.6) else dtype

    def cache(self, pages, slots, heads, channels, dtype):
        """A view [P, S, Hkv, ...] of junk."""
        layout = self.choice(CACHE_LAYOUTS)
        channels //= 2 if dtype == torch.uint8 else 1
        if layout == "head-major":
            return junk((pages, heads, slots, channels), dtype).transpose(1, 2)
        if layout == "padded":
            return junk((pages, slots + 1, heads + 1, channels + 3), dtype)[:, :slots, 1:, 1 : channels + 1]
        if layout == "channel-major":
            return junk((pages, heads, channels, slots), dtype).permute(0, 3, 1, 2)
        if layout == "grouped":
            group = self.choice([c for c in (1, 4, 8, 16, 16, 16, 32) if channels % c == 0])
            return junk((pages, heads, channels // group, slots, group), dtype).permute(0, 3, 1, 2, 4)
        return junk((pages, slots, heads, channels), dtype)

    def channel_shape(self, heads, channels):
        """Gives a shape that broadcasts to [Hkv, D]."""
        return self.choice([(heads, channels), (heads, channels), (channels,), (heads, 1), ()])
