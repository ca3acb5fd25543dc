"""Registers the operators with PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from attnkit._ops.plans import PLAN
from attnkit._ops.tables import Argument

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


def _schema(parameters: Sequence[Argument], result_count: int) -> str:
    declarations = [
        f"{p.kind}{f'(a{index}!)' * p.written}{'?' * p.optional} {p.name}"
        for index, p in enumerate(parameters)
    ]
    returns = "Tensor" if result_count == 1 else f"({', '.join(['Tensor'] * result_count)})"
    return f"({', '.join(declarations)}) -> {returns}"


def register(
    name: str,
    parameters: Sequence[Argument],
    result_count: int,
    run: Callable[..., Any],
    allocate: Callable[..., Any],
) -> Any:
    """Defines ``torch.ops.attnkit.<name>``. ``allocate`` makes ``run``'s results without computing them."""
    written = [index for index, parameter in enumerate(parameters) if parameter.written]

    def run_and_mark(*arguments: Any) -> Any:
        results = run(*arguments)
        # Lets autograd notice if a tensor that it saved has been overwritten.
        torch.autograd.graph.increment_version([arguments[i] for i in written if arguments[i] is not None])
        return results

    def trace(*arguments: Any) -> Any:
        operands = [x for parameter, x in zip(parameters, arguments, strict=True) if parameter is not PLAN]
        devices = {str(x.device) for x in operands if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(
                f"attnkit::{name}: the tensors are on {sorted(devices)}, but need to be on one device"
            )
        for index in written:
            _fix_offset(arguments[index])
        return allocate(*arguments)

    _LIBRARY.define(name + _schema(parameters, result_count), tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run_and_mark if written else run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"attnkit::{name}", trace, lib=_LIBRARY)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.attnkit, packet), overload or "default")


def refuse_tracked_option(name: str, parameter: str, x: Any) -> None:
    if isinstance(x, torch.Tensor) and x.requires_grad:
        raise ValueError(f"{name}: {parameter} requires grad, but gets no gradient and needs to be detached")


def refuse_tracked_out(name: str, arguments: Sequence[Any]) -> None:
    """Autograd cannot follow a result that is written to ``out``."""
    if torch.is_grad_enabled():
        for x in arguments:
            if x is not None and getattr(x, "requires_grad", False):
                raise ValueError(f"{name}: out is given, but needs torch.no_grad() as a tensor requires grad")


def register_gradient(
    name: str,
    parameters: Sequence[Argument],
    results: Sequence[str],
    *,
    backward: Callable[[Any, Any, Any], dict[str, Any]],
    operands: Sequence[str],
    statistics: Sequence[str],
    needs_results: bool,
) -> None:
    """The keywords are the fields of a ``Gradient``. Autograd's positions become names here."""
    names = [parameter.name for parameter in parameters]

    def save(ctx: Any, inputs: Any, output: Any) -> None:
        arguments, outputs = dict(zip(names, inputs, strict=True)), dict(zip(results, output, strict=True))
        for parameter, x in arguments.items():
            if parameter not in operands:
                refuse_tracked_option(name, parameter, x)
        ctx.mark_non_differentiable(*(outputs[result] for result in statistics))
        tensors = {key: x for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        ctx.options = {key: x for key, x in arguments.items() if key not in tensors}
        tensors |= outputs if needs_results else {}
        ctx.saved_names = list(tensors)
        ctx.save_for_backward(*tensors.values())

    def differentiate(ctx: Any, *gradients: Any) -> Any:
        saved = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        outputs = {result: saved.pop(result) for result in results if needs_results}
        found = backward(saved | ctx.options, outputs, dict(zip(results, gradients, strict=True)))
        return tuple(found[f"grad_{parameter}"] if parameter in operands else None for parameter in names)

    torch.library.register_autograd(f"attnkit::{name}", differentiate, setup_context=save, lib=_LIBRARY)


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _refuse(gradient: torch.Tensor, like: torch.Tensor, name: str) -> torch.Tensor:
    raise RuntimeError(f"{name} has no gradient")


# This is an operator so that a compiled graph raises when its backward pass runs, not when it is traced.
_refuse_gradient = register(
    "_refuse_gradient",
    [
        Argument(name, name, kind)
        for name, kind in (("gradient", "Tensor"), ("like", "Tensor"), ("name", "str"))
    ],
    1,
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
