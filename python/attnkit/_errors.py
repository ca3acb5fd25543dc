"""The error of the functions that stand in for another library's."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class ArgumentError(ValueError, RuntimeError):
    """attnkit's callers catch the first, and those of PyTorch and FlashAttention the second."""


def raising_argument_errors(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def drop_in(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        try:
            return function(*arguments, **options)
        except ValueError as error:
            raise ArgumentError(*error.args).with_traceback(error.__traceback__) from None

    return drop_in
