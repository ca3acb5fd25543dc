"""Shares plans among the layers of one step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from attnkit._arrays import HAVE_TORCH, AnyArray
from attnkit._ops.planning import plan
from attnkit._ops.plans import Plan

if TYPE_CHECKING or HAVE_TORCH:
    import torch

# The options whose values a plan depends on. Of any other it may only matter that it is given.
_PLANNED_OPTIONS = ("causal", "window", "lookahead", "max_context_len", "top_k", "share_prefixes")


class StepPlans:
    """The plans of one step on one GPU. The first layer of each kind makes one, and those like it take it.

    On the CPU, passing a plan costs as much as it saves.
    """

    def __init__(self) -> None:
        self._plans: dict[Any, Plan] = {}

    def __reduce__(self) -> Any:
        return StepPlans, ()

    def run(self, operator: Callable[..., Any], query: AnyArray, **arguments: Any) -> Any:
        """All the calls of one operator have to have the same lengths."""
        given = {name: x for name, x in arguments.items() if x is not None}
        if "plan" in given or "query_positions" in given or not _may_share_plan(query):
            return operator(query, **arguments)
        caches = [(x.dtype, x.shape[2:]) for name, x in given.items() if name.endswith("_cache")]
        kind = operator, query.dtype, query.shape, *caches, *given, *map(given.get, _PLANNED_OPTIONS)
        if kind not in self._plans:
            self._plans[kind] = plan(operator, query, **arguments)
        return operator(query, **arguments | {"plan": self._plans[kind]})


def _may_share_plan(query: AnyArray) -> bool:
    """A tracer's tensors have no memory, and a plan made in a CUDA graph is filled only by a replay."""
    return type(query) is torch.Tensor and not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.cuda.is_current_stream_capturing()
    )
