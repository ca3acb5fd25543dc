"""The list of operators and their tables of arguments, which python/binding/tables.h defines."""

from typing import Any, NamedTuple

from attnkit import _core


class Argument(NamedTuple):
    """A row of a table, or a parameter that only the Python side of an operator has."""

    name: str
    given_as: str  # the public function's parameter, which errors name
    kind: str  # a type in PyTorch's schema language
    default: Any = None
    optional: bool = False  # whether it may be None
    written: bool = False
    takes_number: bool = False  # in place of an array

    @property
    def required(self) -> bool:
        return self.default is None and not self.optional


def flag(name: str) -> Argument:
    return Argument(name, name, "bool", default=False)


def option(name: str, kind: str) -> Argument:
    return Argument(name, name, kind, optional=True)


TABLES = {name: [Argument(**row) for row in rows] for name, rows in _core.TABLES.items()}
