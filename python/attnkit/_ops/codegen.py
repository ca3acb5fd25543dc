"""Makes functions from source text, as ``dataclasses`` does.

Passing a call's two dozen arguments through a dict or as keywords takes about 2 microseconds, which is a
third of a small call. So names are matched at import, in functions that then pass their arguments by
position. ``torch.compile`` traces those like any other, and a traceback shows their source.
"""

import inspect
import linecache
from collections.abc import Callable, Iterable, Mapping
from typing import Any


def define(
    name: str, label: str, parameters: str, body: Iterable[str], closure: Mapping[str, Any]
) -> Callable[..., Any]:
    """``def name(parameters): body``, which may use the names in ``closure``. ``label`` has to be unique."""
    lines = [
        f"def make({', '.join(closure)}):",
        f"    def {name}({parameters}):",
        *(f"        {line}" for line in body),
        f"    return {name}",
    ]
    source, filename = "\n".join(lines) + "\n", f"<attnkit {label}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    defined: dict[str, Any] = {}
    exec(compile(source, filename, "exec"), globals(), defined)
    function: Callable[..., Any] = defined["make"](**closure)
    function.__qualname__ = name
    return function


def call_by_name(alias: str, function: Callable[..., Any]) -> str:
    """Source that calls ``function``, as ``alias``, on the variables that its parameters name."""
    parameters = inspect.signature(function).parameters.values()
    return f"{alias}({', '.join(p.name for p in parameters if p.default is p.empty)})"
