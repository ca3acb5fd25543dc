"""What a cache needs of the device that holds it. Nothing here waits for a GPU."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from attnkit import _core
from attnkit._arrays import (
    HAVE_TORCH,
    AnyArray,
    DType,
    dtype_in,
    in_huge_pages,
    library_of_dtype,
    raise_if_out_of_memory,
)

if TYPE_CHECKING or HAVE_TORCH:
    import torch

Device: TypeAlias = Any  # a torch.device, or None for NumPy's arrays

_TABLE_ALIGNMENT = 16


def is_gpu(device: Device) -> bool:
    return device is not None and device.type != "cpu"


def library_on(device: Device) -> Any:
    return np if device is None else torch


def checked_device(subject: str, device: Any) -> Device:
    """The device with its index, as its tensors name it. ``subject`` starts the message that refuses one."""
    try:
        kind = torch.device(device).type
    except (RuntimeError, TypeError):
        kind = None
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"{subject} {device}, but needs to be the CPU or an NVIDIA GPU")
    if kind == "cuda" and not _core.has_cuda():
        raise ValueError(f"{subject} {device}, but this build of attnkit has no CUDA kernels")
    return torch.empty(0, device=device).device


def lasting_empty(shape: Sequence[int], dtype: DType, device: Device) -> AnyArray:
    """An array that stays writable after any inference mode that it was made in has ended."""
    if library_of_dtype(dtype) is np:
        return np.empty(shape, dtype)
    try:
        with torch.inference_mode(False):
            return in_huge_pages(torch.empty(shape, dtype=dtype, device=device))
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def lasting_view(array: Any, device: Device) -> AnyArray:
    """A NumPy array's memory, as ``lasting_empty`` would give it on the host."""
    if device is None:
        return array
    with torch.inference_mode(False):
        return torch.from_numpy(array)


def upload(tables: Sequence[Any], device: Device) -> list[AnyArray]:
    """NumPy arrays as the device's. A GPU gets them all in one copy, queued on the current stream."""
    if device is None:
        return list(tables)
    if not is_gpu(device):
        return [torch.from_numpy(x) for x in tables]
    sizes = (x.nbytes + -x.nbytes % _TABLE_ALIGNMENT for x in tables)
    *starts, end = itertools.accumulate(sizes, initial=0)
    places = [slice(start, start + x.nbytes) for start, x in zip(starts, tables, strict=True)]
    # Only a copy from pinned memory is sure not to wait. PyTorch reuses that memory once the copy is done.
    staged = torch.empty(end, dtype=torch.uint8, device="cpu", pin_memory=True)
    for place, x in zip(places, tables, strict=True):
        staged.numpy()[place] = x.ravel().view(np.uint8)
    copy = staged.to(device, non_blocking=True)
    return [
        copy[place].view(dtype_in(torch, x.dtype.name)).view(x.shape)
        for place, x in zip(places, tables, strict=True)
    ]
