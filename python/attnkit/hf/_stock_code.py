"""Shows that a class still has the code which a shortcut was written to replace.

A *fingerprint* is a hash of a function's syntax, with the functions of its own file that it calls.
Formatting, comments and annotations are left out, so models that copy Llama's attention share its
fingerprint.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import torch

# transformers has some of its decorators from `kernels`, if that is installed.
_PACKAGES = ("transformers.", "kernels.")
_UNHASHED_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "type_params", "ctx", "kind")
# It is only the default of the attention interface, which never chooses it for us.
_NEVER_CALLED = "eager_attention_forward"


class PatchedError(Exception):
    """Names a function that is not transformers' own."""


class StockCode:
    """Some methods of a class as they are now. Raises PatchedError if any of their code is not stock."""

    def __init__(self, cls: type, *methods: str) -> None:
        self._bindings: list[
            tuple[Any, str, Any]
        ] = []  # a class or a Python module, a name, and what that was
        self.cls = cls
        self._words: list[str] = []
        for name in methods:
            self._add(cls, name, is_hashed=True)
        self.fingerprint = hashlib.sha256(" ".join(self._words).encode()).hexdigest()[:12]

    def patched_since(self) -> str | None:
        for owner, name, function in self._bindings:
            if getattr(owner, name) is not function:
                return f"{owner.__name__.rpartition('.')[2]}.{name}"
        return None

    def _add(self, owner: Any, name: str, is_hashed: bool) -> None:
        if any(owner is known and name == known_name for known, known_name, _ in self._bindings):
            return
        self._bindings.append((owner, name, getattr(owner, name)))
        function = _unwrapped(getattr(owner, name))
        if function is None or function.__name__ != name:
            raise PatchedError(f"{owner.__name__.rpartition('.')[2]}.{name}")
        if not is_hashed:
            return
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        except OSError:
            raise PatchedError(f"{name}, whose source is missing,") from None
        assert isinstance(tree, ast.FunctionDef)
        body = tree.body[1:] if ast.get_docstring(tree) else tree.body
        # Models differ in which of the forward pass's arguments have defaults.
        self._words += _words([*(tree.args.args if name == "forward" else [tree.args]), *body])
        source = inspect.getmodule(function)
        for used in function.__code__.co_names:
            value = function.__globals__.get(used)
            is_function = callable(value) and not isinstance(value, type) and not used.isupper()
            if is_function and used not in (_NEVER_CALLED, "Callable"):
                self._add(source, used, is_hashed=inspect.getmodule(_unwrapped(value)) is source)


def _unwrapped(function: Any) -> Any:
    """The function under transformers' own decorators, or None if any part of it comes from elsewhere."""
    if isinstance(function, torch.nn.Module) and type(function).__module__.startswith(_PACKAGES):
        # The `kernels` package makes a module of it, so that it can swap in a kernel for the same formula.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    while inspect.isfunction(function):
        is_no_grad = function.__code__ == _NO_GRAD
        if not (is_no_grad or function.__globals__.get("__name__", "").startswith(_PACKAGES)):
            return None
        if not hasattr(function, "__wrapped__"):
            return function
        function = function.__wrapped__
    return None


_NO_GRAD = torch.no_grad()(_unwrapped).__code__


def _words(node: Any) -> Iterator[str]:
    if isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if field not in _UNHASHED_FIELDS:
                yield from _words(value)
    elif isinstance(node, list):
        yield str(len(node))
        for item in node:
            yield from _words(item)
    else:
        yield repr(node)
