"""Describes the package's public names, and finds what a later description no longer offers.

At a release, `python python_api.py > python_api.json` records what it offers.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import pydoc
from collections.abc import Mapping
from typing import NamedTuple

MODULES = ("", ".ascend", ".cache", ".distributed", ".floydnet", ".hf", ".reference")


def is_ours(thing):
    return thing.__module__.partition(".")[0] == "attnkit"


def signature_of(function):
    """As source text, without the annotations, which no call depends on."""
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(signature.replace(parameters=bare, return_annotation=signature.empty))


def describe_class(path, cls):
    yield path, "class"
    for base in cls.__mro__[1:-1]:
        if not is_ours(base):
            yield f"{path} < {base.__module__.partition('.')[0]}.{base.__name__}", "base"
    if issubclass(cls, enum.Enum):
        yield from ((f"{path}.{name}", f"= {member.value!r}") for name, member in cls.__members__.items())
        return
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    yield from ((f"{path}.{name}", "attribute") for name in fields if not name.startswith("_"))
    # Only the library can construct a dataclass that has private fields.
    special = {"__call__"} if any(name.startswith("_") for name in fields) else {"__call__", "__init__"}
    names = {name for base in filter(is_ours, cls.__mro__) for name in vars(base)} - {*fields}
    for name in sorted(name for name in names if name in special or not name.startswith("_")):
        yield from describe(f"{path}.{name}", getattr(cls, name))


def describe(path, thing):
    """Yields a dotted name and its description, for `thing` and for everything public in it."""
    if inspect.isclass(thing):
        yield from describe_class(path, thing)
    elif inspect.isdatadescriptor(thing):
        yield path, "attribute"
    elif isinstance(thing, Mapping):
        for key, value in thing.items():
            yield from describe(f"{path}[{key!r}]", value)
    elif callable(thing):
        yield path, f"def {signature_of(thing)}"
        for name, overload in getattr(thing, "__dict__", {}).items():
            if not name.startswith("_") and callable(overload):  # as torch_npu's `.out`
                yield f"{path}.{name}", f"def {signature_of(overload)}"
    else:
        yield path, f"= {thing!r}"


def describe_package():
    names = {"attnkit.__version__": type(importlib.import_module("attnkit").__version__).__name__}
    for module in (importlib.import_module(f"attnkit{suffix}") for suffix in MODULES):
        for name in module.__all__:
            names.update(describe(f"{module.__name__}.{name}", getattr(module, name)))
    return names


def describe_inherited(paths):
    """Those of `paths` that are methods which a class of ours has from another package's base."""
    found = {path: pydoc.locate(path) for path in paths}
    methods = {path: x for path, x in found.items() if inspect.isfunction(x) and not is_ours(x)}
    return {path: f"def {signature_of(x)}" for path, x in methods.items()}


class Parameter(NamedTuple):
    position: int | None  # None if it is keyword-only
    by_keyword: bool
    default: str | None  # as source text; None if it is required


def parse(description):
    """Gives a function's parameters by name, and which of * and ** it takes."""
    arguments = ast.parse(description.replace("def ", "def f", 1) + ": ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = {
        x.arg: Parameter(
            positional.index(x) if x in positional else None,
            x not in arguments.posonlyargs,
            default and ast.unparse(default),
        )
        for x, default in zip(
            positional + arguments.kwonlyargs, defaults + arguments.kw_defaults, strict=True
        )
    }
    return parameters, {stars for stars, x in (("*", arguments.vararg), ("**", arguments.kwarg)) if x}


def broken_calls(released, current):
    (old, old_stars), (new, new_stars) = parse(released), parse(current)
    yield from (f"no longer takes {stars}" for stars in old_stars - new_stars)
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
        elif was.position not in (None, now.position):
            yield f"{name} has moved"
        elif was.by_keyword and not now.by_keyword:
            yield f"{name} is no longer a keyword"
        elif was.default not in (None, now.default):
            yield f"{name} has another default"
    for name in new.keys() - old.keys():
        if new[name].default is None:
            yield f"{name} is new and required"
        elif "*" in old_stars and new[name].position is not None:
            yield f"{name} takes an argument from *"


def breaks(released, current):
    """Lists every way in which code written for `released` could fail on `current`."""
    found = []
    for path, was in released.items():
        now = current.get(path, "nothing")
        if was.startswith("def ") and now.startswith("def "):
            found += [f"{path}: {problem}" for problem in broken_calls(was, now)]
        elif was != now:
            found.append(f"{path}: was {was}, but is {now}")
    return found


if __name__ == "__main__":
    print(json.dumps(describe_package(), indent=2))
