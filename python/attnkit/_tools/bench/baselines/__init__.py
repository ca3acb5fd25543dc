"""Other libraries' ways to run a workload. Each library is used where it is installed."""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

import attnkit
from attnkit._tools.bench.paged import Call, Form
from attnkit._tools.bench.workload import LibraryBaseline, Shape, relative_error

# Where each library's forms are: functions from a shape and a paged call to a Form.
_ATTENTION = {
    "onnxruntime": "onnx_runtime:FORMS",
    "openvino": "open_vino:FORMS",
    "zentorch": "zen_torch:FORMS",
    "torch.compile": "flex:FORMS",
    "torch.flash": "sdpa_back_ends:FLASH",
    "torch.cudnn": "sdpa_back_ends:CUDNN",
}
LIBRARIES = {
    "cpu": ("onnxruntime", "openvino", "zentorch", "torch.compile"),
    "cuda": ("torch.flash", "torch.cudnn", "torch.compile"),
}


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

    def forms(place: str) -> dict[str, Callable[[], Callable[[], object]]]:
        known = pkgutil.resolve_name(f"{__name__}.{place}")
        # A library may widen the workload's dtype, or take the other 16-bit one, but not narrow it.
        allowed = (name for name in known if s.dtype != "float32" or "16" not in name)
        return {name: functools.partial(prepare, known[name]) for name in allowed}

    return {library: functools.partial(forms, place) for library, place in _ATTENTION.items()}
