"""Sends NumPy arrays straight to the kernels, and torch tensors through ``torch.ops.attnkit``."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from attnkit._arrays import HAVE_TORCH, in_huge_pages

if HAVE_TORCH:
    import torch
    from torch.autograd import forward_ad

    from attnkit._ops import torch_library

_SCALAR_KINDS: dict[str, tuple[Any, str]] = {
    "float": (numbers.Real, "a number"),
    "SymInt": (numbers.Integral, "an integer"),
    "bool": ((numbers.Integral, np.bool_), "True or False"),
}


class Gradient(NamedTuple):
    """``backward(arguments, results, gradients)`` gives the gradients of the first ``operands`` arguments."""

    backward: Callable[[Any, Any, Any], Any]
    operands: int
    statistics: tuple[int, ...] = ()  # the results that only the backward uses
    needs_results: bool = True


def no_results(*arguments: Any) -> None:
    return None


def filled_by(kernel: Any, allocate: Any, own_arguments: int = 0) -> tuple[Any, Any]:
    """An operator's two functions. Its last `own_arguments` serve only to allocate."""

    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        kernel(*arguments[: len(arguments) - own_arguments], *map(in_huge_pages, results))
        return results

    return run, allocate


class Operator:
    """One operator, for both kinds of array.

    ``parameters`` and ``returns`` are in PyTorch's schema language. ``run`` computes, and ``allocate`` makes
    its results without computing them. Both take the parameters in order.
    """

    def __init__(
        self,
        name: str,
        parameters: str,
        returns: str,
        run: Callable[..., Any],
        allocate: Callable[..., Any],
        gradient: Gradient | None = None,
    ) -> None:
        self.name = name.split(".")[0].removesuffix("_out")
        self._parameters = [parameter.split("=")[0].split() for parameter in parameters.split(",")]
        self._returns_several = returns != "Tensor"
        self._differentiable = gradient is not None
        self._numbers = [index for index, (kind, _) in enumerate(self._parameters) if "float" in kind]
        self._run = self._torch_op = run
        if HAVE_TORCH:
            written = [index for index, (kind, _) in enumerate(self._parameters) if "!" in kind]
            self._torch_op = torch_library.register(
                name, f"({parameters}) -> {returns}", written, run, allocate
            )
            if gradient is not None:
                torch_library.register_gradient(name, [name for _, name in self._parameters], *gradient)

    def __call__(self, *arguments: Any) -> Any:
        # Kinds are examined only once a call has failed, which keeps them off the path of every good call.
        try:
            if isinstance(arguments[0], np.ndarray):
                return self._run(*arguments)
            if HAVE_TORCH and forward_ad._current_level >= 0:
                torch_library.refuse_tangents(self.name, arguments)
            if self._differentiable and HAVE_TORCH and torch.is_grad_enabled():
                # PyTorch turns a tensor given for one of these into a number before autograd sees it.
                for index in self._numbers:
                    torch_library.refuse_tracked_option(
                        self.name, self._parameters[index][1], arguments[index]
                    )
            results = self._torch_op(*arguments)
        except (AttributeError, ImportError, RuntimeError, TypeError, BufferError):
            self._check_kinds(arguments)
            raise
        if results is None or self._differentiable:
            return results
        if (results[-1] if self._returns_several else results).requires_grad:
            return torch_library.without_gradient(self.name, results, arguments)
        return results

    def refuse_tracked(self, *arguments: Any) -> None:
        """For a call with ``out``, which autograd cannot follow."""
        if any(getattr(x, "requires_grad", False) for x in arguments) and torch.is_grad_enabled():
            raise ValueError(
                f"{self.name}: out is given, but needs torch.no_grad() as a tensor requires grad"
            )

    def _check_kinds(self, arguments: tuple[Any, ...]) -> None:
        first = self._parameters[0][1]
        kinds = dict(_SCALAR_KINDS)
        if HAVE_TORCH and isinstance(arguments[0], torch.Tensor):
            kinds["Tensor"] = (torch.Tensor, f"a torch tensor, as {first} is")
            kinds["ScalarType"] = (torch.dtype, "a torch dtype")
        else:
            known = isinstance(arguments[0], np.ndarray)
            kinds["Tensor"] = (
                np.ndarray,
                f"a NumPy array, as {first} is" if known else "a tensor or an array",
            )
            kinds["ScalarType"] = ((np.dtype, type, str), "a NumPy dtype")
        for (kind, name), value in zip(self._parameters, arguments, strict=False):
            if value is None and kind.endswith("?"):
                continue
            types, need = kinds[kind.rstrip("?").split("(")[0]]
            subject = f"{self.name}: {name.replace('_token_', '_')}"
            if not isinstance(value, types):
                raise TypeError(
                    f"{subject} has type {type(value).__name__}, but needs to be {need}"
                ) from None
            if isinstance(value, numbers.Integral) and int(value).bit_length() > 63:
                raise ValueError(f"{subject} is {value}, but needs to fit in 64 bits") from None
            if HAVE_TORCH and isinstance(value, torch.Tensor) and not torch_library.is_strided(value):
                raise TypeError(f"{subject} is sparse, nested or quantised, but needs to be plain") from None
