"""Random damage to a valid call, and the damaged call in guarded memory."""

import math

import numpy as np
import torch
from drawing import FLOATS, FP8, as_numpy
from guarded import Guarded, tensor_copy

DTYPES = (*FLOATS, torch.float64, torch.complex64, torch.bool, torch.uint8, torch.int8, torch.int16)
DTYPES += (torch.int32, torch.int64, *FP8)
EXTREMES = (-1, -2, 2**31 - 1, -(2**31), 2**31, 2**32, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))
STRANGERS = (None, "1", [1], 1j)
# No finite number is large, as the scores would be too far apart for any dtype to give fp64's answer.
NUMBERS = (0, 0.0, -0.1, np.float32(0.1), 1e-30, 1e-300, 1e39, 10**400, math.inf, -math.inf, math.nan)
# These are integers, but make the scores as large as they are.
KEY_ZERO_POINTS = ("key_zero", "kOffset")
OPTIONS = {
    "window": (0, 1, 2, 9, 2.0, 2**64, np.uint64(2**63), *EXTREMES),
    "lookahead": (0, 1, 2, 9, 2.0, 2**64, np.uint64(2**63), *EXTREMES),
    "max_context_len": (0, 1, 9, 150, 2.0, 2**64, *EXTREMES),
    "softcap": (*NUMBERS, 3, 1e30),
    "softmax_cap": (*NUMBERS, 3, 1e30),
    "scale": NUMBERS,
    "out_dtype": ("float8", float, torch.int8, torch.float64, np.int32),
    "dropout": (-1.0, 1.5, math.inf, math.nan),
    "inf": (math.inf, math.nan, 1e30),
    "pages": (-1, 0, 1, 2.0, 2**31, 2**64),  # Neither this list nor the next has a valid size of gigabytes.
    "sparse_count": (-1, 0, 1, 60, 2.0, 2**31, 2**64),
}
WORDS = ("", "TND", "BSND", "PA_BSND", "SBH", "page", "contiguous", "910B", "310P", "any", "\0")


def resized(x, axis, size):
    if x.shape[axis] == 0:
        return x.new_ones((*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x if size == x.shape[axis] else x.index_select(axis, torch.arange(size) % x.shape[axis])


class Mutant:
    """Each method that `KINDS` lists changes one thing, and returns what it did unless it could not."""

    def __init__(self, call, draw, as_numpy):
        self.call, self.draw, self.as_numpy = dict(call), draw, as_numpy
        self.options = {name: x for name, x in call.items() if not torch.is_tensor(x)}
        self.strides, self.shifts = {}, {}
        changes = (draw.choice(self.KINDS)(self) for _ in range(50))
        self.changes = [next(filter(None, changes)) for _ in range(draw.choice((1, 1, 1, 2, 3)))]

    def _tensors(self):
        return {name: x for name, x in self.call.items() if torch.is_tensor(x)}

    def _pick(self, suits=lambda x: True):
        return self.draw.choice(
            [item for item in self._tensors().items() if suits(item[1])] or [(None, None)]
        )

    def _set(self, name, x):
        self.call[name] = x
        self.strides.pop(name, None)
        return f"{name} = {(x.dtype, *x.shape) if torch.is_tensor(x) else x!a:.60}"

    def size(self):
        """Resizes one axis, or all the axes of its length, which often leaves a valid call."""
        name, x = self._pick(lambda x: x.ndim)
        if name is None:
            return None
        axis = self.draw.randrange(x.ndim)
        old = x.shape[axis]
        new = self.draw.choice((0, 0, 1, max(old - 1, 0), old + 1, old // 2, 2 * old))
        if self.draw.sometimes(0.4):
            return self._set(name, resized(x, axis, new))
        for name, x in self._tensors().items():
            for axis in [axis for axis, size in enumerate(x.shape) if size == old][:2]:
                self._set(name, resized(self.call[name], axis, new))
        return f"each size {old} = {new}"

    def rank(self):
        name, x = self._pick()
        axis = self.draw.randint(0, x.ndim)
        forms = [x.unsqueeze(axis), x.flatten(), x.new_ones(()), x[(None,) * 7], x.transpose(0, -1)]
        if axis < x.ndim and x.shape[axis]:
            forms += [x.select(axis, 0)] * 2
        return self._set(name, self.draw.choice(forms))

    def dtype(self):
        name, x = self._pick(lambda x: not x.is_complex())
        dtype = self.draw.choice(DTYPES)
        if name is None:
            return None
        if not (dtype.is_floating_point or dtype == torch.bool) and x.is_floating_point():
            x = x.double().nan_to_num(1, 1, 1).clamp(-9, 9)
        return self._set(name, x.to(dtype))

    def layout(self):
        """Gives a tensor gaps and another axis order, and may reverse, broadcast or overlap an axis."""
        name, x = self._pick(lambda x: x.ndim)
        if name is None:
            return None
        strides, reach = [0] * x.ndim, self.draw.choice((1, 1, 2))
        for axis in self.draw.sample(range(x.ndim), x.ndim) if self.draw.sometimes() else range(x.ndim)[::-1]:
            strides[axis], reach = reach, reach * x.shape[axis] + self.draw.choice((0, 0, 1))
        for axis, stride in enumerate(strides):
            if self.draw.sometimes():
                strides[axis] = self.draw.choice([0, 1, stride // 2, *[-stride] * 6 * self.as_numpy])
        self.strides[name] = strides
        return f"{name} has strides {strides}"

    def alignment(self):
        name, x = self._pick()
        self.shifts[name] = self.draw.choice((1, x.itemsize))
        return f"{name} is shifted by {self.shifts[name]}"

    def index(self):
        name, x = self._pick(lambda x: x.dtype in (torch.int32, torch.int64) and x.numel())
        if name is None:
            return None
        at = self.draw.randrange(x.numel())
        shape = self._pick()[1].shape
        ends = [*shape[:2], math.prod(shape[:2]), int(x.flatten()[at]), int(x.max())]
        near = min(max(self.draw.choice(ends) + self.draw.randint(-1, 1), -9), 2**62)
        value = self.draw.choice((0, near, near, self.draw.choice(EXTREMES), self.draw.choice(EXTREMES)))
        if name in KEY_ZERO_POINTS:
            value = min(max(value, -999), 999)
        values = x.flatten().to(x.dtype if -(2**31) <= value < 2**31 else torch.int64, copy=True)
        values[at] = value
        self._set(name, values.view(x.shape))
        return f"{name}.flat[{at}] = {value}"

    def option(self):
        if not self.options:
            return None
        name, x = self.draw.choice(list(self.options.items()))
        if name in OPTIONS or self.draw.sometimes(0.1):
            values = (*OPTIONS.get(name, ()), *STRANGERS)
        elif isinstance(x, bool):
            values = (not x, 1, 0, np.True_, np.ones(2))
        elif isinstance(x, int):
            values = (0, 1, 2, 3, x - 1, x + 1, 2 * x, np.int64(x), 2.0, 2**64, *EXTREMES)
        elif isinstance(x, list):
            values = (
                x[1:],
                x * 2,
                x[::-1],
                *([self.draw.choice(EXTREMES), *x[::step][1:]] for step in (1, -1)),
            )
        else:
            values = NUMBERS if isinstance(x, float) else WORDS
        return self._set(name, self.draw.choice(values))

    def identity(self):
        """Replaces a tensor with another argument, or with something that is no array."""
        (name, _), (other, x) = self._pick(), self._pick()
        if self.draw.sometimes(0.5):
            return self._set(name, self.draw.choice((*STRANGERS, None, 0.02, 1e39, 10**400, np.complex64(1))))
        self._set(name, x)
        return f"{name} is {other}"

    KINDS = (
        size,
        size,
        size,
        rank,
        dtype,
        layout,
        layout,
        layout,
        alignment,
        index,
        index,
        option,
        option,
        identity,
    )

    def place(self, in_place):
        """Gives the arguments, the same values as plain tensors, and the memory of those `in_place`."""
        arguments, values, homes, blocks = dict(self.call), dict(self.call), {}, {}
        for name, x in self._tensors().items():
            strides, shift = self.strides.get(name, x.stride()), self.shifts.get(name, 0)
            place = (x.data_ptr(), x.dtype, tuple(strides), shift)
            block = homes.get(place)  # a view of an earlier argument stays one, as MLA's values do
            if block is None or any(map(int.__gt__, x.shape, block.shape)):
                block = homes[place] = Guarded(x.shape, strides, x.dtype, self.draw.sometimes(0.7), shift)
                block.array()[...] = as_numpy(x)
            part = (*map(slice, x.shape), ...)
            arguments[name] = (block.array() if self.as_numpy else block.tensor())[part]
            values[name], blocks[name] = tensor_copy(block.array()[part]), block
        written = {name: blocks[name] for name in in_place if name in blocks}
        for block in {*blocks.values()} - {*written.values()}:
            block.forbid_writes()
        return arguments, values, written
