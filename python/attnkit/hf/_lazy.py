"""Tensors that are only computed if a model's own code reads them.

transformers carries a mask, and a cache's keys and values, through the model's code to the attention
function. Ours needs neither a quadratic mask nor a copy of the pages, but some models edit them on the way.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only

_ATTRIBUTES = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "is_cpu",
    "is_cuda",
    "is_nested",
    "requires_grad",
)
_METHODS = ("size", "dim", "numel", "is_floating_point", "__len__")
_READ_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
}


class LazyTensor(torch.Tensor):
    """Behaves as ``compute()``, which is called when PyTorch first needs its values."""

    source: Any  # what it stands for; None once it is computed, since it may then be changed in place
    compute: Callable[[], torch.Tensor]
    computed: torch.Tensor

    @staticmethod
    def make(placeholder: torch.Tensor, source: Any, compute: Callable[[], torch.Tensor]) -> "LazyTensor":
        tensor: LazyTensor = torch.Tensor._make_subclass(LazyTensor, placeholder)
        tensor.source, tensor.compute = source, compute
        return tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The compiler inspects the inputs of a graph, as when a single layer is compiled. That reads nothing.
        if not torch.compiler.is_dynamo_compiling() and torch._guards.CompileContext.try_get() is not None:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and source_of(args[0]) is not None:
            if func is torch.Tensor.contiguous:
                return args[0]
            if func in _READ_NO_VALUES or func is torch.Tensor.to:
                with torch._C.DisableTorchFunctionSubclass():
                    result = func(*args, **kwargs)
                if func is not torch.Tensor.to or result is args[0]:
                    return result
        args, kwargs = tree_map_only(LazyTensor, computed, (args, kwargs))
        return func(*args, **kwargs)


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> torch.Tensor:
    """The memory of a LazyTensor. It is NaN, so that code which reads it behind PyTorch's back shows."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def source_of(tensor: Any) -> Any:
    """What a tensor stands for, if it is lazy and nothing has read it. Otherwise None."""
    return tensor.source if isinstance(tensor, LazyTensor) else None


def computed(tensor: Any) -> Any:
    """The plain tensor for a lazy one. Anything else stays as it is."""
    if not isinstance(tensor, LazyTensor):
        return tensor
    if tensor.source is not None:
        tensor.computed = tensor.compute()
        tensor.source = None
    return tensor.computed


def is_traced() -> bool:
    """Whether a compiler or a torch.func transform is running. They need plain tensors."""
    return bool(
        torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def dispatcher_is_idle() -> bool:
    """Whether nothing traces, transforms or differentiates operators, so a kernel may be called directly."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
