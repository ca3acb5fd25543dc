"""Shows, without a GPU, that code keeps its tensors on the right device and does not wait for it.

Under `PretendGpu` a tensor that is sent to "cuda" stays in the host's memory, but says that it is on the GPU.
A call that mixes it with the host's tensors fails, as it would there, and one that would wait is listed.
"""

import contextlib
import sys
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from attnkit import _core
from attnkit._ops.forms import Form

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
_WHERE = {"device": GPU, "is_cuda": True, "is_cpu": False}
_READING = {"item", "tolist", "numpy", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
_SIZED_BY_VALUES = {"nonzero", "argwhere", "masked_select", "unique", "bincount"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}
_CPU_ONLY_CALLS = "hold_pages", "hold_tables", "attend_heads_first"


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _has(tensor, mark):
    with torch._C.DisableTorchFunction():
        return getattr(tensor.untyped_storage(), mark, False)


def place_on_gpu(tree):
    """Marks the memory, so that its views are there too."""
    with torch._C.DisableTorchFunction():
        for x in _tensors(tree):
            x.untyped_storage().on_gpu = True
    return tree


def _check_one_device(name, tensors):
    places = {_has(x, "on_gpu") for x in tensors if x.ndim or _has(x, "on_gpu")}
    assert len(places) < 2, f"{name} gets tensors of both the host and the GPU"


class PretendGpu(TorchFunctionMode):
    """Lists each wait with the module that made it, each upload's bytes, and attnkit's plans and calls."""

    def __init__(self):
        super().__init__()
        self.waits, self.uploads, self.plans, self.calls = [], [], [], []

    def clear(self):
        self.__init__()

    @contextlib.contextmanager
    def patches(self):
        """For the calls that PyTorch does not see. Unlike the mode, these hold in every thread."""

        def only_for_the_host(function):
            def checked(*arguments):
                assert not any(_has(x, "on_gpu") for x in _tensors(arguments))
                return function(*arguments)

            return checked

        def plan(form, arguments, threads, make=Form.plan):
            self.plans.append(form.operator)
            _check_one_device(form.operator, _tensors(arguments))
            return make(form, arguments, threads)

        calls = {name: only_for_the_host(getattr(_core, name)) for name in _CPU_ONLY_CALLS}
        with (
            mock.patch.multiple(_core, has_cuda=lambda: True, **calls),
            mock.patch.object(Form, "plan", plan),
            mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
        ):
            yield self

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any(kind.__name__ == "LazyTensor" for kind in types) and torch._C._is_torch_function_enabled():
            return NotImplemented  # it calls again, with what it stands for
        name, kwargs = func.__name__, dict(kwargs or {})
        if name == "__get__":
            attribute = getattr(func.__self__, "__name__", None)
            return _WHERE[attribute] if attribute in _WHERE and _has(args[0], "on_gpu") else func(*args)
        if name in ("to", "cpu", "cuda"):
            return self._move(args[0], *([name] if name != "to" else args[1:]), **kwargs)
        tensors = _tensors((args, kwargs))
        on_gpu = any(_has(x, "on_gpu") for x in tensors)
        if getattr(func, "namespace", None) == "attnkit":
            given = {p.name: x for p, x in zip(func._schema.arguments, args, strict=False) if x is not None}
            self.calls.append((name.partition(".")[0], given))
            assert len({_has(x, "on_gpu") for x in _tensors(given | {"plan": None})}) == 1, name
        elif name in _INDEXING and _has(args[0], "on_gpu"):
            self._check_index(name, *args[1:])
        elif name == "copy_" and _has(args[0], "on_gpu") != _has(args[1], "on_gpu"):
            self._wait(name)
            return func(*args, **kwargs)
        elif name not in ("__set__", "_has_compatible_shallow_copy_type"):
            _check_one_device(name, tensors)
        repeats_by_values = name == "repeat_interleave" and len(tensors) > 1 and "output_size" not in kwargs
        if on_gpu and (name in _READING | _SIZED_BY_VALUES or repeats_by_values):
            assert name != "numpy"
            self._wait(name)

        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", HOST
            if on_gpu and name in ("tensor", "as_tensor", "asarray") and not tensors:
                self._wait(name)
        is_pinned = kwargs.pop("pin_memory", False)
        result = func(*args, **kwargs)
        if is_pinned:
            result.untyped_storage().pinned = True
        return place_on_gpu(result) if on_gpu else result

    def _move(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        was_on_gpu = _has(tensor, "on_gpu")
        on_gpu = was_on_gpu if device is None else device.type == "cuda"
        if args and isinstance(args[0], torch.Tensor):
            on_gpu = _has(args[0], "on_gpu")
        if on_gpu and not was_on_gpu and non_blocking and _has(tensor, "pinned"):
            self.uploads.append(tensor.nbytes)
        elif on_gpu != was_on_gpu:
            self._wait("to")
        result = tensor.to(
            dtype or tensor.dtype,
            copy=copy or on_gpu != was_on_gpu,
            memory_format=memory_format or torch.preserve_format,
        )
        return place_on_gpu(result) if on_gpu else result

    def _check_index(self, name, index, *given):
        for part in index if isinstance(index, tuple) else [index]:
            is_tensor = isinstance(part, torch.Tensor)
            if is_tensor and given and not (torch.is_tensor(given[0]) and _has(given[0], "on_gpu")):
                self._wait(name)  # for the copy of what is assigned
            if isinstance(part, list) or (
                is_tensor and (part.dtype == torch.bool or not _has(part, "on_gpu"))
            ):
                self._wait(name)

    def _wait(self, name):
        frame = sys._getframe()
        while frame.f_globals["__name__"].startswith((__name__, "torch.")):
            frame = frame.f_back
        self.waits.append((name, frame.f_globals["__name__"]))
