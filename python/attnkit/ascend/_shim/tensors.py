"""Makes the device "npu" mean the CPU.

A move between host and device copies, and programs count on that. So memory that was put on the "npu" is
marked, and a move copies unless the mark says that the tensor is there already.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._device

_TO, _CPU = torch.Tensor.to, torch.Tensor.cpu
_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_NEW_METHODS = ("new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")


def names_npu(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "npu"


def _is_marked(x: Any) -> bool:
    has_storage = isinstance(x, torch.Tensor) and torch._C._has_storage(x)
    return has_storage and getattr(x.untyped_storage(), "is_on_npu", False)


def _marked(x: torch.Tensor) -> torch.Tensor:
    if torch._C._has_storage(x):
        x.untyped_storage().is_on_npu = True  # type: ignore[attr-defined]
    return x


def _npu(x: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    return _marked(_TO(x, "cpu", copy=not _is_marked(x), **options))


def _cpu(x: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    result = _CPU(x, *arguments, **options)
    return result.clone() if result is x and _is_marked(x) else result


def _to(x: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    device = arguments[0] if arguments else options.get("device")
    if names_npu(device):
        arguments, options = (
            (("cpu", *arguments[1:]), options) if arguments else ((), options | {"device": "cpu"})
        )
        result = _TO(x, *arguments, **options)
        return _marked(result.clone() if result is x and not _is_marked(x) else result)
    result = _TO(x, *arguments, **options)
    # Only the name is a move to the host: `other.device` is the CPU for tensors on the "npu" too.
    return result.clone() if result is x and isinstance(device, str) and _is_marked(x) else result


def _taking_npu(factory: Callable[..., Any]) -> Callable[..., Any]:
    follows_input = factory.__name__.startswith("new_") or factory.__name__.endswith("_like")

    @functools.wraps(factory)
    def make(*arguments: Any, **options: Any) -> Any:
        device = options.get("device")
        if names_npu(device):
            result = factory(*arguments, **options | {"device": "cpu"})
            # torch.as_tensor would share the memory of an array on the host.
            may_share = factory.__name__ in ("as_tensor", "asarray") and not _is_marked(result)
            return _marked(result.clone() if may_share else result)
        result = factory(*arguments, **options)
        is_beside = follows_input and device is None and arguments and _is_marked(arguments[0])
        return _marked(result) if is_beside else result

    return make


def _with_cpu_for_npu(function: Callable[..., Any], parameter: str, position: int) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position and names_npu(arguments[position]):
            arguments = (*arguments[:position], "cpu", *arguments[position + 1 :])
        return function(
            *arguments, **options | {parameter: "cpu"} if names_npu(options.get(parameter)) else options
        )

    return call


def install() -> None:
    torch.utils.rename_privateuse1_backend("npu")  # so that torch.device("npu") parses
    # With that name PyTorch would take the device for its accelerator, and ask it for streams.
    vars(torch._C).update(
        _accelerator_getAccelerator=lambda: None, _get_accelerator=lambda *_: torch.device("cpu")
    )
    names = {factory.__name__ for factory in torch.utils._device._device_constructors()}
    for name in names | {"normal", *(f"{name}_like" for name in _LIKE)}:
        if hasattr(torch, name):
            setattr(torch, name, _taking_npu(getattr(torch, name)))
    methods = {name: _taking_npu(getattr(torch.Tensor, name)) for name in _NEW_METHODS}
    methods |= {"npu": _npu, "cpu": _cpu, "to": _to, "pin_memory": lambda x, device=None: x}
    for name, method in methods.items():
        setattr(torch.Tensor, name, method)
    torch.Tensor.is_npu = property(lambda x: x.is_cpu)  # type: ignore[attr-defined]
    torch.nn.Module.npu = lambda module, device=None: module._apply(_npu)  # type: ignore[attr-defined]
    for owner, name, parameter, position in (
        (torch.autocast, "__init__", "device_type", 1),
        (torch.amp.GradScaler, "__init__", "device", 1),
        (torch, "set_default_device", "device", 0),
        (torch, "load", "map_location", 1),
    ):
        setattr(owner, name, _with_cpu_for_npu(getattr(owner, name), parameter, position))
    # A file that was saved on an NPU names that device.
    torch.serialization.register_package(
        5, lambda storage: None, lambda s, place: s if names_npu(place) else None
    )
