"""Other libraries' ways to run a workload. Each library is used where it is installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit._tools.bench.paged import Call, Form
from attnkit._tools.bench.workload import LibraryBaseline, Shape, relative_error

# Each module has FORMS: functions from a shape and a paged call to a Form.
_ATTENTION = {
    "onnxruntime": "onnx_runtime",
    "openvino": "open_vino",
    "zentorch": "zen_torch",
    "torch.compile": "flex",
}
LIBRARIES = tuple(_ATTENTION)


def is_installed(library: str) -> bool:
    return importlib.util.find_spec(library.partition(".")[0]) is not None


def compiled(baseline: Callable[[], object]) -> dict[str, LibraryBaseline]:
    def prepare() -> Callable[[], object]:
        torch.compiler.reset()  # or a sweep would reach the limit on one function's versions
        run = torch.compile(baseline, dynamic=False)
        run()
        return run

    return {"torch.compile": lambda: {"the baseline": prepare}}


def of_attention(s: Shape, call: Call) -> dict[str, LibraryBaseline]:
    def prepare(form: Callable[[Shape, Call], Form]) -> Callable[[], Any]:
        run, as_rows = form(s, call)
        wanted = attnkit.paged_attention(**call).double()
        if not relative_error(as_rows(run()).reshape(wanted.shape), wanted) < 0.05:
            raise ValueError("its result is wrong")
        return run

    def forms(module: str) -> dict[str, Callable[[], Callable[[], object]]]:
        known = importlib.import_module(f"{__name__}.{module}").FORMS
        # A library may widen the workload's dtype, or take the other 16-bit one, but not narrow it.
        allowed = (name for name in known if s.dtype != "float32" or "16" not in name)
        return {name: functools.partial(prepare, known[name]) for name in allowed}

    return {library: functools.partial(forms, module) for library, module in _ATTENTION.items()}
