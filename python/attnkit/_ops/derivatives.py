"""What autograd does with each operator: it gets the right derivative, or it raises.

This is the operator's kernel for the dispatcher's Autograd key. Every route passes through it: an exported
graph, which has lost the Python around the operator, and each level of nested ``torch.func`` transforms,
which hide the outer levels' tensors from that Python. ``torch.library.register_autograd`` would not do: it
does not run under ``torch.func.grad``, and it takes a forward-mode derivative for zero.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from attnkit._ops.tables import Gradient, Named, Schema

# The dispatch keys of plain tensors, for which nothing lies between autograd and the kernel.
_PLAIN_KEYS = {
    DispatchKeySet(backend).add(autograd).raw_repr()
    for backend, autograd in (
        (DispatchKey.CPU, DispatchKey.AutogradCPU),
        (DispatchKey.CUDA, DispatchKey.AutogradCUDA),
    )
}


def autograd_kernel(
    schema: Schema, op: Any, run: Callable[..., Any], gradient: Gradient | None
) -> Callable[..., Any]:
    """``run`` is the kernel of ``op``. Without a ``gradient``, a backward pass through the results raises."""
    node = _node_type(schema, op, gradient)
    any_requires_grad = getattr(torch._C, "_any_requires_grad", _any_requires_grad)  # PyTorch 2.6 has none

    def kernel(keys: DispatchKeySet, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(schema.named(arguments), schema.operator)
        if torch.is_grad_enabled() and any_requires_grad(*arguments):
            named = schema.named(arguments)
            _refuse_untrackable(schema, named, gradient)
            _mark_overwritten(schema, named)
            if schema.results:
                return node.add(*named.values(), torch._C._is_fwd_grad_enabled())
        if keys.raw_repr() in _PLAIN_KEYS:
            return run(*arguments)  # a second trip through the dispatcher would double a small call's time
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return kernel


class _Node(torch.autograd.function._SingleLevelFunction):
    """A node in the graph of one level of ``torch.func``, as a built-in operator's is.

    A ``torch.autograd.Function`` would start over from the innermost level.
    """

    @classmethod
    def add(cls, *inputs: Any) -> Any:
        with enable_single_level_autograd_function():
            return cls.apply(*inputs)  # type: ignore[attr-defined]

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> Any:
        return torch.autograd.Function._compiled_autograd_key(ctx)


def _any_requires_grad(*arguments: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments)


def _subject(arguments: Named, operator: str) -> str:
    """What an error names. An operator that only guards another is told that one's name."""
    subject: str = arguments.get("name", operator)
    return subject


def _refuse_tangents(arguments: Named, operator: str) -> None:
    tensors = (x for x in arguments.values() if isinstance(x, torch.Tensor))
    if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError(f"{_subject(arguments, operator)} has no forward-mode derivative")


def _refuse_untrackable(schema: Schema, arguments: Named, gradient: Gradient | None) -> None:
    if schema.takes_out:
        raise ValueError(
            f"{schema.operator}: out is given, but needs torch.no_grad() as a tensor requires grad"
        )
    for name, x in arguments.items():
        if gradient and isinstance(x, torch.Tensor) and x.requires_grad and name not in gradient.operands:
            raise ValueError(
                f"{_subject(arguments, schema.operator)}: {arguments.get('option', name)} requires grad, "
                "but gets no gradient and needs to be detached"
            )


class _Overwritten(_Node):
    """Stands between a tensor that an operator writes and what the tensor was computed from."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, operator: str) -> torch.Tensor:
        ctx.mark_dirty(tensor)
        ctx.operator = operator
        return tensor

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.ops.attnkit._refuse_gradient(gradient, gradient, ctx.operator), None


def _mark_overwritten(schema: Schema, arguments: Named) -> None:
    """Otherwise the old contents would get the new ones' gradient. A leaf's are not in the graph."""
    for parameter in schema.parameters:
        x = arguments[parameter.name]
        if parameter.written and x is not None and not (x if x._base is None else x._base).is_leaf:
            _Overwritten.add(x, schema.operator)


def _node_type(schema: Schema, op: Any, gradient: Gradient | None) -> Any:
    """The operator's node in autograd's graph."""
    names = [parameter.name for parameter in schema.parameters]

    def forward(ctx: Any, *inputs: Any) -> Any:
        *values, tracks_tangents = inputs
        arguments = dict(zip(names, values, strict=True))
        # A node's forward pass starts with both modes off, which would hide it from the outer levels.
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(tracks_tangents),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            if gradient and gradient.forward:
                found, kept = gradient.forward(arguments)
                results = [found[name] for name in schema.results]
            else:
                results, kept = op(*values) if len(schema.results) > 1 else [op(*values)], {}
        if gradient:
            _save(ctx, arguments | kept)
            ctx.mark_non_differentiable(
                *(kept[name] for name in gradient.statistics if name in schema.results)
            )
            ctx.set_materialize_grads(False)
        else:
            # They are not saved for the backward pass, since a cache is soon overwritten.
            ctx.sources = [x.detach() if getattr(x, "requires_grad", False) else None for x in values]
            ctx.subject = _subject(arguments, schema.operator)
        return tuple(results) if len(results) > 1 else results[0]

    def differentiate(ctx: Any, *gradients: Any) -> Sequence[Any]:
        assert gradient is not None
        saved = ctx.options | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        wanted = {name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed}
        found = gradient.backward(saved, dict(zip(schema.results, gradients, strict=True)), wanted)
        return *(found[f"grad_{name}"] if name in wanted else None for name in names), None

    def refuse(ctx: Any, *gradients: Any) -> Sequence[Any]:
        refusal = torch.ops.attnkit._refuse_gradient
        return *(None if x is None else refusal(gradients[-1], x, ctx.subject) for x in ctx.sources), None

    methods = {
        "forward": staticmethod(forward),
        "backward": staticmethod(differentiate if gradient else refuse),
    }
    name = schema.operator.title().replace("_", "")
    return type(name, (_Node,), methods)


def _save(ctx: Any, values: Named) -> None:
    tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
    ctx.options = {name: x for name, x in values.items() if name not in tensors}
    ctx.saved_names = list(tensors)
    ctx.save_for_backward(*tensors.values())
