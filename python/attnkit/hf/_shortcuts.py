"""A *shortcut* is a faster forward pass for one attention module.

It hands over to the module's own whenever it could not give the same result.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from attnkit.hf._paths import IMPLEMENTATION, record_obstacle
from attnkit.hf._stock_code import PatchedError, StockCode
from attnkit.hf._unfused import wants_weights

# With one of these, attention is more than a shortcut computes.
_GENERAL_ARGUMENTS = ("position_bias", "softcap", "s_aux", "sinks", "block_indices")


class Method:
    """A function as a method of one object. It holds that weakly, so the two make no reference cycle."""

    def __init__(self, function: Callable[..., Any], owner: Any) -> None:
        self._function, self._owner = function, weakref.ref(owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._owner(), *args, **kwargs)

    def __reduce__(self) -> Any:
        return Method, (self._function, self._owner())


class Shortcut(Method):
    """Takes the place of a module's ``forward``. Raises PatchedError if the class's code is patched."""

    methods: tuple[str, ...] = ("forward",)  # of the module, which it does not call
    variants: dict[str, Any]  # by the fingerprint of those methods

    def __init__(self, module: torch.nn.Module) -> None:
        self._owner = weakref.ref(module)
        self._code = StockCode(type(module), *self.methods)
        self.variant: Any = self.variants.get(self._code.fingerprint)

    def __reduce__(self) -> Any:
        return _copy_of_shortcut, (type(self), self._owner())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._owner()
        hidden_states = args[0] if args else kwargs["hidden_states"]
        obstacle = self._common_obstacle(module, args, kwargs) or self.obstacle(module, hidden_states, kwargs)
        record_obstacle(module, obstacle)
        if obstacle:
            return type(module).forward(module, *args, **kwargs)
        return self.run(module, hidden_states, kwargs)

    def obstacle(self, module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> str:
        """Why this call needs the module's own forward pass, or ""."""
        raise NotImplementedError

    def run(self, module: Any, hidden_states: torch.Tensor, arguments: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _common_obstacle(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        if module.config._attn_implementation != IMPLEMENTATION:
            return "the model has other attention"
        cls: Any = type(module)
        if cls is not self._code.cls:
            return "its class has changed"
        if name := self._code.patched_since():
            return f"{name} is patched"
        if len(args) > 1 or kwargs.get("position_embeddings") is None:
            return "its arguments are not given by name"
        if module.training and module.attention_dropout:
            return "it has dropout"
        if not kwargs.keys().isdisjoint(_GENERAL_ARGUMENTS):
            return "it was given more terms for the scores"
        return "it was asked for the weights" if wants_weights(kwargs) else ""


def _copy_of_shortcut(kind: type[Shortcut], module: torch.nn.Module) -> Method:
    """A model may be copied while its class is patched, or loaded under another version of transformers."""
    try:
        if (shortcut := kind(module)).variant is not None:
            return shortcut
    except PatchedError:
        pass
    return Method(_own_forward, module)


def _own_forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def cache_among(arguments: dict[str, Any]) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache
