"""Arrays between pages that may not be touched, so that a stray read or write ends the process."""

import contextlib
import ctypes
import mmap
from unittest import mock

import ml_dtypes
import numpy as np
import torch

PAGE = mmap.PAGESIZE
_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def numpy_dtype(dtype):
    name = str(dtype).removeprefix("torch.")
    return np.dtype(getattr(ml_dtypes, name, name))


def tensor_copy(x):
    """Copies a tensor or an array into a new tensor, however it lies in memory."""
    if torch.is_tensor(x):
        return x.detach().clone()
    array = np.array(x, order="C")
    if hasattr(ml_dtypes, array.dtype.name):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


class Guarded:
    """Memory for one strided view, which touches the guard after it, or else the one before it.

    Its bytes start with every bit set, which is NaN or -1. `shift` moves it that many bytes off the guard.
    """

    def __init__(self, shape, strides, dtype, at_end, shift=0):
        self.shape, self.strides, self.dtype = tuple(shape), tuple(strides), dtype
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        self._size = 0 if 0 in self.shape else (sum(map(abs, reaches)) + 1) * dtype.itemsize
        room = -(-(self._size + shift) // PAGE) * PAGE
        self._memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, mmap.MAP_PRIVATE), np.uint8)
        self.bytes = self._memory[PAGE:-PAGE]
        self.bytes[:] = 255
        self._first = PAGE + (room - self._size - shift if at_end else shift)
        if self._size:
            self._first -= sum(min(reach, 0) for reach in reaches) * dtype.itemsize
        for guard in self._memory[:PAGE], self._memory[-PAGE:]:
            assert _mprotect(guard.ctypes.data, PAGE, 0) == 0

    def array(self):
        strides = [stride * self.dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, numpy_dtype(self.dtype), self._memory, self._first, strides)

    def tensor(self):
        count = max(self._size, 1)
        memory = torch.frombuffer(self._memory, dtype=torch.uint8, count=count, offset=self._first)
        return torch.empty(0, dtype=self.dtype).set_(memory.untyped_storage(), 0, self.shape, self.strides)

    def forbid_writes(self):
        assert _mprotect(self._memory.ctypes.data + PAGE, len(self.bytes), mmap.PROT_READ) == 0


@contextlib.contextmanager
def guarded_results(at_end):
    """Guards the arrays that the operators allocate, and shows any element that they leave unwritten."""

    def guarding(allocate):
        def guarded(*arguments, **options):
            x = allocate(*arguments, **options)
            if torch.is_tensor(x):
                return Guarded(x.shape, x.stride(), x.dtype, at_end).tensor()
            if not (dtype := getattr(torch, x.dtype.name, None)):
                return x
            return Guarded(x.shape, [stride // x.itemsize for stride in x.strides], dtype, at_end).array()

        return guarded

    with contextlib.ExitStack() as stack:
        for owner, name in (
            (np, "empty"),
            (np, "empty_like"),
            (torch, "empty_like"),
            (torch.Tensor, "new_empty"),
        ):
            stack.enter_context(mock.patch.object(owner, name, guarding(getattr(owner, name))))
        yield
