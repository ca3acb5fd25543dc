"""The list of operators and their tables of arguments, which python/binding/tables.h defines."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from attnkit import _core

Named = dict[str, Any]


class Argument(NamedTuple):
    """A row of a table, or a parameter that only the Python side of an operator has."""

    name: str
    given_as: str  # the public function's parameter, which errors name
    kind: str  # a type in PyTorch's schema language
    default: Any = None
    optional: bool = False  # whether it may be None
    written: bool = False
    takes_number: bool = False  # in place of an array
    added: bool = False  # to an older schema, whose calls still work since this comes last, with a default

    @property
    def required(self) -> bool:
        return self.default is None and not self.optional


class Schema(NamedTuple):
    """What one overload in ``torch.ops.attnkit`` takes and returns."""

    name: str  # the operator's, with ``_out`` if the caller gives ``out``, and any ``.overload``
    parameters: Sequence[Argument]
    results: Sequence[str]

    @property
    def operator(self) -> str:
        return self.name.partition(".")[0].removesuffix("_out")

    @property
    def takes_out(self) -> bool:
        return any(parameter.name == "out" and parameter.written for parameter in self.parameters)

    def named(self, arguments: Sequence[Any]) -> Named:
        """Also fills in the last arguments, which the dispatcher leaves out if they are the defaults."""
        given = len(arguments)
        return {p.name: arguments[i] if i < given else p.default for i, p in enumerate(self.parameters)}


class Gradient(NamedTuple):
    """How an operator is differentiated.

    Args:
        backward: takes the arguments with what ``forward`` kept, the results' gradients (None for zero), and
            the names of the operands that need a gradient. It gives ``grad_x`` for each such operand ``x``.
        forward: runs in place of the operator when a gradient is needed. It takes the arguments, and gives
            the results and what to keep.
        statistics: results that only the backward pass uses.
    """

    backward: Callable[[Named, Named, Collection[str]], Named]
    operands: tuple[str, ...]
    forward: Callable[[Named], tuple[Named, Named]] | None = None
    statistics: tuple[str, ...] = ()


def flag(name: str) -> Argument:
    return Argument(name, name, "bool", default=False)


def option(name: str, kind: str) -> Argument:
    return Argument(name, name, kind, optional=True)


TABLES = {name: [Argument(**row) for row in rows] for name, rows in _core.TABLES.items()}
