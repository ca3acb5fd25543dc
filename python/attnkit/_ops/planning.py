"""``attnkit.plan``."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from attnkit import _core
from attnkit._arrays import HAVE_TORCH
from attnkit._ops import serving
from attnkit._ops.functions import CHOOSERS
from attnkit._ops.plans import Plan

if TYPE_CHECKING or HAVE_TORCH:
    import torch

_PLANNED = [
    f for f in vars(serving).values() if inspect.isfunction(f) and "plan" in inspect.signature(f).parameters
]


def plan(operator: Callable[..., Any], /, *arguments: Any, **options: Any) -> Plan:
    """Checks ``operator(*arguments, **options)`` and cuts it into work, but computes and writes nothing.

    Pass the result as ``plan=`` to every call of that operator with the same shapes, dtypes, lengths, slots,
    query positions, causality, window and lookahead, such as all the like layers of a step. Such a call gives
    the same bits as without a plan. One that it does not serve raises ``ValueError`` and writes nothing.

    A plan fixes the number of threads, so a later ``torch.set_num_threads`` affects only later plans. On a
    GPU it queues a kernel on the current stream, and a call on another stream waits for that kernel. For
    ``torch.compile(fullgraph=True)``, make the plan outside the compiled function and pass it in.

    Args:
        operator: an operator that takes ``plan=``, such as :func:`paged_attention`.
    """
    if not any(operator is known for known in _PLANNED):
        raise TypeError(
            f"plan: operator is {getattr(operator, '__name__', repr(operator))}, but needs to be one of "
            f"attnkit's {', '.join(known.__name__ for known in _PLANNED)}"
        )
    if options.get("plan") is not None:
        raise ValueError("plan: the call has a plan already, but needs to have none")
    make = _make_plan
    if HAVE_TORCH and torch.compiler.is_compiling():
        # Planning cannot be traced. This is not a decorator, which would make every import load the compiler.
        make = torch.compiler.disable(make)
    return make(operator, arguments, options)


def _make_plan(operator: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]) -> Plan:
    return Plan(native_plan(operator, arguments, options))


def native_plan(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    threads: int | None = None,
) -> _core.Plan:
    """Plans a call of any operator's function. Without ``threads``, for as many as the call would use."""
    form, form_arguments = CHOOSERS[function](*arguments, **options)
    return form.plan(form_arguments, threads)
