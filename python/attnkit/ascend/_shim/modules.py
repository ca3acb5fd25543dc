"""Puts our functions where programs look for torch_npu's."""

import importlib.machinery
import sys
from types import ModuleType
from typing import Any

import torch

from attnkit import ascend
from attnkit.ascend._shim import npu

_ND = 2  # ACL's number for the plain format


def npu_format_cast(x: torch.Tensor, acl_format: int) -> torch.Tensor:
    """A format changes how an NPU stores a tensor, not its shape or values. Here it is a label."""
    return npu_format_cast_(x.clone() if get_npu_format(x) != acl_format else x, acl_format)


def npu_format_cast_(x: torch.Tensor, acl_format: int) -> torch.Tensor:
    x.untyped_storage().acl_format = int(acl_format)  # type: ignore[attr-defined]
    x.untyped_storage().is_on_npu = True  # type: ignore[attr-defined]
    return x


def get_npu_format(x: torch.Tensor) -> int:
    return getattr(x.untyped_storage(), "acl_format", _ND)


def empty_with_format(size: Any, *, acl_format: int = _ND, **options: Any) -> torch.Tensor:
    return npu_format_cast_(torch.empty(size, **options), acl_format)


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def explain(attribute: str) -> Any:
        raise AttributeError(f"{name}.{attribute} is not among the functions that attnkit stands in for")

    module = sys.modules[name] = ModuleType(name, "attnkit's stand-in, which runs on the CPU.")
    vars(module).update(members, __getattr__=explain, __path__=[])
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    return module


def install() -> None:
    functions = {name: getattr(ascend, name) for name in ascend.__all__ if name.startswith(("npu_", "_npu_"))}
    of_atb = {name: x for name, x in functions.items() if name.startswith("_npu_") and "_infer_" not in name}
    functions |= {
        f.__name__: f for f in (npu_format_cast, npu_format_cast_, get_npu_format, empty_with_format)
    }
    for name, function in functions.items():
        function.default = function  # the overload, as in torch.ops
        setattr(torch.ops.atb if name in of_atb else torch.ops.npu, name, function)
    torch._register_device_module("npu", npu)
    sys.modules["torch_npu.npu"] = npu
    _module("torch_npu", functions | {"npu": npu, "atb": _module("torch_npu.atb", of_atb)})
