"""The few things that NumPy and PyTorch spell differently."""

import importlib
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

# PyTorch is imported before the kernels, so that they share the OpenMP runtime that it loads.
try:
    import torch as torch
except ModuleNotFoundError:
    HAVE_TORCH = False
else:
    HAVE_TORCH = True

from attnkit import _core

Array = TypeVar("Array", "torch.Tensor", "np.ndarray[Any, Any]")
AnyArray: TypeAlias = Any
DType: TypeAlias = Any  # a dtype of the array's own library

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def library_of(array: AnyArray) -> Any:
    return np if isinstance(array, np.ndarray) else torch


def library_of_dtype(dtype: DType) -> Any:
    return torch if HAVE_TORCH and isinstance(dtype, torch.dtype) else np


def is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (HAVE_TORCH and isinstance(x, torch.Tensor))


def is_compiling() -> bool:
    return HAVE_TORCH and torch.compiler.is_compiling()


def is_list(x: Any) -> bool:
    """Whether ``x`` can be iterated over. An array with no axes is an ``Iterable``, but cannot."""
    return isinstance(x, Iterable) and getattr(x, "ndim", None) != 0


def raise_if_out_of_memory(error: RuntimeError) -> None:
    """Raises ``MemoryError``, as NumPy and the kernels do, if ``error`` is from PyTorch's CPU allocator."""
    if "DefaultCPUAllocator" in str(error) or "size calculation overflowed" in str(error):
        raise MemoryError(str(error)) from None


def in_huge_pages(array: AnyArray) -> AnyArray:
    """Asks for huge pages for a new, large array, as faulting in small pages can take a third of a call.

    NumPy asks for them itself, from the same size on.
    """
    if array.nbytes >= 4 << 20 and getattr(array, "is_cpu", False):
        _core.ask_for_huge_pages(array.data_ptr(), array.nbytes)
    return array


def empty(like: AnyArray, shape: Sequence[int], dtype: DType = None) -> AnyArray:
    """A new dense array of the same kind as ``like``, and by default of its dtype."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, like.dtype if dtype is None else dtype)
    try:
        if dtype is None and shape:
            return like.new_empty(*shape)  # PyTorch parses this form fastest
        return like.new_empty(shape, dtype=dtype)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def empty_like(like: AnyArray, dtype: DType = None) -> AnyArray:
    """A new dense array with the shape of ``like``, and its axes in the same order in memory."""
    try:
        return library_of(like).empty_like(like, dtype=dtype)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def autocast(*operands: AnyArray) -> tuple[AnyArray, ...]:
    """Casts floating-point tensors as PyTorch's own attention does under ``torch.autocast``."""
    if not HAVE_TORCH or not all(isinstance(x, torch.Tensor) and x.is_floating_point() for x in operands):
        return operands
    device = operands[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return operands
    return tuple(x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in operands)


def as_array(like: AnyArray, value: Any) -> AnyArray:
    """Turns a plain number into an fp32 array with no axes. Anything else is returned as it is."""
    if value is None or not isinstance(value, (float, int, np.floating, np.integer)):
        return value
    number: Any = value
    if not isinstance(number, (int, float)):
        number = float(number)
    if abs(number) > 1 << 62:  # PyTorch would refuse it. As infinity, the kernel refuses it by name.
        number = float(number) if abs(number) <= _LARGEST_FLOAT32 else math.inf if number > 0 else -math.inf
    if isinstance(like, np.ndarray) or not HAVE_TORCH:
        return np.full((), number, np.float32)
    return torch.scalar_tensor(number, dtype=torch.float32, device=getattr(like, "device", "cpu"))


def dtype_in(library: Any, name: str) -> DType:
    """The dtype of this name in NumPy or PyTorch. NumPy has bf16 and fp8 only through ``ml_dtypes``."""
    if library is not np:
        return getattr(torch, name)
    is_extra = name.startswith(("bfloat", "float8_"))
    return np.dtype(getattr(importlib.import_module("ml_dtypes"), name) if is_extra else name)


def dtype_named(like: AnyArray, name: str) -> DType:
    return dtype_in(library_of(like), name)


def name_of_dtype(dtype: DType) -> str:
    return np.dtype(dtype).name if library_of_dtype(dtype) is np else str(dtype).removeprefix("torch.")


def cast(array: AnyArray, dtype: DType) -> AnyArray:
    return array.astype(dtype, copy=False) if isinstance(array, np.ndarray) else array.to(dtype)


def indexable(array: AnyArray) -> AnyArray:
    """The array, or a view of its bytes if it is an fp8 tensor, which PyTorch 2.8 cannot index by arrays."""
    is_fp8 = not isinstance(array, np.ndarray) and array.itemsize == 1 and array.is_floating_point()
    return array.view(torch.uint8) if is_fp8 else array


def picked(array: AnyArray, index: Any) -> AnyArray:
    """``array[index]``, for any dtype."""
    return indexable(array)[index].view(array.dtype)


def rows_at(array: AnyArray, numbers: AnyArray) -> AnyArray:
    """``array[numbers]`` for a vector of numbers, which PyTorch runs many times as fast in this form."""
    return array[numbers] if isinstance(array, np.ndarray) else array.index_select(0, numbers)


def dense_copy(array: AnyArray) -> AnyArray:
    if isinstance(array, np.ndarray):
        return array.copy()
    return array.clone(memory_format=torch.contiguous_format)


def values_per_element(cache: AnyArray) -> int:
    """A uint8 cache holds two 4-bit codes in each byte."""
    return 2 if cache.dtype == library_of(cache).uint8 else 1


def with_values_in_keys(arrays: dict[str, AnyArray], value_size: int) -> dict[str, AnyArray]:
    """Adds MLA's values, which are the keys' first channels, to a ``key_cache`` and any scales it has."""
    keys, scale = arrays["key_cache"], arrays.get("key_scale")
    return arrays | {
        "value_cache": keys[..., : value_size // values_per_element(keys)],
        "value_scale": scale[..., :value_size] if scale is not None and scale.ndim == 5 else scale,
        **({"value_zero": arrays["key_zero"]} if "key_zero" in arrays else {}),
    }


def indices(like: AnyArray, values: Any) -> AnyArray:
    """An int64 array of the same kind as ``like``."""
    array = np.array(values, np.int64)
    return array if isinstance(like, np.ndarray) else torch.from_numpy(array).to(like.device)
