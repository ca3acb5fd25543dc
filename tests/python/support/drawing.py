"""Seeded random tensors, layouts and caches."""

import importlib
import math
import random

import torch

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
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
    if x.dtype != torch.bfloat16:
        return x.numpy()
    return x.view(torch.int16).numpy().view(importlib.import_module("ml_dtypes").bfloat16)


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)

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

    def cache(self, pages, slots, heads, channels, dtype):
        """A view [P, S, Hkv, ...] of junk."""
        layout = self.choice(CACHE_LAYOUTS)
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
