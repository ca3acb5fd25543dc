"""The record of how each attention module last ran."""

import weakref
from typing import NamedTuple

import torch

IMPLEMENTATION = "attnkit"  # our name in transformers' interfaces


class Path(NamedTuple):
    """How a module attended, and why it took no faster way."""

    name: str
    reason: str


_TAKEN: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()
_DECLINED: weakref.WeakKeyDictionary[torch.nn.Module, str] = weakref.WeakKeyDictionary()


def record(module: torch.nn.Module, name: str, reason: str = "") -> None:
    if not torch.compiler.is_compiling():
        _TAKEN[module] = name, reason


def record_obstacle(module: torch.nn.Module, obstacle: str) -> None:
    """Notes why a shortcut does not run the module, or with "" that it does."""
    if not torch.compiler.is_compiling():
        _DECLINED[module] = obstacle


def path_of(module: torch.nn.Module) -> Path | None:
    config = getattr(module, "config", None)
    if module not in _TAKEN or getattr(config, "_attn_implementation", IMPLEMENTATION) != IMPLEMENTATION:
        return None
    name, reason = _TAKEN[module]
    obstacle = _DECLINED.get(module, "no shortcut is installed by attnkit.hf.enable")
    return Path(name, "; ".join(dict.fromkeys(filter(None, [reason, obstacle]))))


def forget(module: torch.nn.Module) -> None:
    _TAKEN.pop(module, None)
    _DECLINED.pop(module, None)
