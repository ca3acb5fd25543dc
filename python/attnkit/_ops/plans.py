"""``attnkit.Plan``, and how one reaches a kernel through PyTorch's dispatcher."""

import itertools
import os
import weakref
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from attnkit import _core
from attnkit._arrays import HAVE_TORCH, AnyArray
from attnkit._ops.tables import option

if TYPE_CHECKING or HAVE_TORCH:
    import torch

    from attnkit._ops.cuda import PlanStream

# A schema cannot take a Python object, and an integer would make torch.compile specialise on each plan. So a
# schema takes a handle: a CPU tensor that holds the plan's number. A plan is listed while its handle lives.
PLAN = option("plan", "Tensor")
_BY_NUMBER: dict[int, tuple[_core.Plan, "PlanStream | None"]] = {}
# The start is random, so that a handle that another process saved names no plan here.
_NUMBERS = itertools.count(int.from_bytes(os.urandom(7), "little"))


class Plan:
    """How one operator call is cut into work. :func:`attnkit.plan` makes it, and ``print`` shows it.

    It is immutable, holds none of the call's arrays, and may be used from several threads at once.
    """

    def __init__(self, native: _core.Plan, /) -> None:
        if not isinstance(native, _core.Plan):
            raise TypeError("a Plan is made by attnkit.plan(operator, *arguments, **options)")
        self._native = native
        self._handle = _make_handle(native) if HAVE_TORCH else None

    @property
    def workspace_bytes(self) -> int:
        """The scratch memory that each call takes, beside its arguments and results."""
        return self._native.workspace_bytes()

    def __str__(self) -> str:
        return self._native.describe().rstrip("\n")

    def __repr__(self) -> str:
        return f"<attnkit.Plan for {str(self).splitlines()[0]}>"

    def __copy__(self) -> "Plan":
        return self

    def __deepcopy__(self, memo: object) -> "Plan":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Plan cannot be pickled, as it serves one process: call attnkit.plan in the other")


def _make_handle(native: _core.Plan) -> "torch.Tensor":
    number = next(_NUMBERS)
    handle = torch.from_numpy(np.array(number, np.int64))  # on the CPU, whatever the default device is
    vars(handle)["plan_number"] = number  # quicker to read than the value, which only a clone needs
    on_gpu = native.memory is not None and native.memory.is_cuda
    _BY_NUMBER[number] = native, PlanStream(native.memory) if on_gpu else None
    weakref.finalize(handle, _BY_NUMBER.pop, number)
    return handle


def to_argument(operator: str, like: AnyArray, plan: Plan) -> Any:
    """What a form takes for a plan, in a call whose first array is ``like``."""
    if not isinstance(plan, Plan):
        raise TypeError(f"{operator}: plan has type {type(plan).__name__}, but needs to be an attnkit.Plan")
    return plan._native if isinstance(like, np.ndarray) else plan._handle


def from_argument(argument: Any) -> _core.Plan:
    """The plan for the kernel, ready to run on the current stream."""
    if type(argument) is _core.Plan:
        return argument
    try:
        native, stream = _BY_NUMBER[getattr(argument, "plan_number", 0) or argument.tolist()]
    except KeyError:
        raise ValueError(
            "attnkit: plan no longer exists. A graph that was saved or copied does not keep its plan alive"
        ) from None
    if stream is not None:
        stream.share_with_current_stream()
    return native
