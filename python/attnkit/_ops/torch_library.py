"""Registers the operators with PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

_LIBRARY = torch.library.Library("attnkit", "DEF")


def _fix_offset(written: torch.Tensor | None) -> None:
    """Specialises the graph on the sizes from which a written view's offset is computed.

    Inductor (seen in PyTorch 2.16) takes such an offset for 0, so a write to ``caches[1]`` lands in
    ``caches[0]``.
    """
    offset: Any = None if written is None else written.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Symbol:
        node: Any = offset.node
        for size in node.expr.free_symbols:
            node.shape_env.evaluate_expr(size)


def register(
    name: str, signature: str, written: list[int], run: Callable[..., Any], allocate: Callable[..., Any]
) -> Any:
    """Defines ``torch.ops.attnkit.<name>``, which changes the arguments at the indices ``written``."""

    def run_and_mark(*arguments: Any) -> Any:
        results = run(*arguments)
        # Lets autograd notice if a tensor that it saved has been overwritten.
        torch.autograd.graph.increment_version([arguments[i] for i in written if arguments[i] is not None])
        return results

    def trace(*arguments: Any) -> Any:
        devices = {str(argument.device) for argument in arguments if isinstance(argument, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(
                f"attnkit::{name}: the tensors are on {sorted(devices)}, but need to be on one device"
            )
        for index in written:
            _fix_offset(arguments[index])
        return allocate(*arguments)

    _LIBRARY.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run_and_mark if written else run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnkit::{name}", trace, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.attnkit, packet), overload or "default")


def refuse_tracked_option(name: str, parameter: str, x: Any) -> None:
    if isinstance(x, torch.Tensor) and x.requires_grad:
        raise ValueError(f"{name}: {parameter} requires grad, but gets no gradient and needs to be detached")


def register_gradient(
    name: str,
    parameters: list[str],
    backward: Callable[[Any, Any, Any], Any],
    operands: int,
    statistics: tuple[int, ...],
    needs_results: bool,
) -> None:
    """Takes the fields of a ``Gradient``."""

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        for parameter, x in zip(parameters[operands:], inputs[operands:], strict=True):
            refuse_tracked_option(name, parameter, x)
        ctx.mark_non_differentiable(*(output[index] for index in statistics))
        tensors = [x if isinstance(x, torch.Tensor) else None for x in inputs]
        ctx.save_for_backward(*tensors, *(output if needs_results else ()))
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in inputs]

    def differentiate(ctx: Any, *gradients: Any) -> Any:
        saved = ctx.saved_tensors
        arguments = [other if x is None else x for x, other in zip(saved, ctx.others, strict=False)]
        results = backward(arguments, saved[len(arguments) :], gradients)
        return *results, *[None] * (len(arguments) - len(results))

    torch.library.register_autograd(f"attnkit::{name}", differentiate, setup_context=save, lib=_LIBRARY)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _refuse(gradient: torch.Tensor, like: torch.Tensor, name: str) -> torch.Tensor:
    raise RuntimeError(f"{name} has no gradient")


# An operator, so that a compiled graph raises when its backward pass runs and not when it is traced.
_refuse_gradient = register(
    "_refuse_gradient",
    "(Tensor gradient, Tensor like, str name) -> Tensor",
    [],
    _refuse,
    lambda gradient, like, name: torch.empty_like(like),
)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        ctx.operator = name
        ctx.sources = [source.detach() for source in sources]
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(_refuse_gradient(gradient, source, ctx.operator) for source in ctx.sources)


def without_gradient(name: str, results: Any, arguments: Sequence[Any]) -> Any:
    """Makes a backward pass through the results raise. PyTorch would only warn, and drop the gradient."""
    if not isinstance(results, torch.Tensor):
        return [without_gradient(name, result, arguments) for result in results]
    if not results.is_floating_point():
        return results
    sources = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
    return _NoGradient.apply(name, results.detach(), *sources)


def refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    """PyTorch would take the derivative of a custom operator for zero."""
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments):
        raise NotImplementedError(f"{name} has no forward-mode derivative")
