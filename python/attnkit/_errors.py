"""The errors of the functions that stand in for another library's."""

import functools
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from attnkit._arrays import HAVE_TORCH

if TYPE_CHECKING or HAVE_TORCH:
    import torch

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ArgumentError(ValueError, RuntimeError):
    """attnkit's callers catch the first, and those of PyTorch and FlashAttention the second."""


def check_number(subject: str, x: Any) -> None:
    """A tensor with no axes passes too, as does a symbolic number of a graph that is being traced."""
    if not isinstance(x, (float, int)) and not (isinstance(x, numbers.Real) or _stands_for_a_number(x)):
        raise TypeError(f"{subject} has type {type(x).__name__}, but needs to be a number")


def _stands_for_a_number(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        return x.ndim == 0 and not x.is_complex()
    return isinstance(x, (torch.SymFloat, torch.SymInt))


def raising_argument_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def drop_in(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except ValueError as error:
            raise ArgumentError(*error.args).with_traceback(error.__traceback__) from None

    return drop_in
