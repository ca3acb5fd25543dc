"""Registers the operators with PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnkit._ops.batching import vmap_rule
from attnkit._ops.derivatives import autograd_kernel
from attnkit._ops.plans import PLAN
from attnkit._ops.tables import Argument, Gradient, Schema

_LIBRARY = torch.library.Library("attnkit", "DEF")


def _fix_offset(written: torch.Tensor) -> None:
    """Specialises the graph on the sizes from which a written view's offset is computed.

    Inductor (seen in PyTorch 2.16) takes such an offset for 0, so a write to ``caches[1]`` lands in
    ``caches[0]``.
    """
    offset: Any = written.storage_offset()
    if isinstance(offset, torch.SymInt) and not offset.node.expr.is_Symbol:
        node: Any = offset.node
        for size in node.expr.free_symbols:
            node.shape_env.evaluate_expr(size)


def _declaration(schema: Schema) -> str:
    declarations = [
        f"{p.kind}{f'(a{index}!)' * p.written}{'?' * p.optional} {p.name}{f'={p.default}' * p.added}"
        for index, p in enumerate(schema.parameters)
    ]
    returns = "Tensor" if len(schema.results) == 1 else f"({', '.join('Tensor' for _ in schema.results)})"
    return f"{schema.name}({', '.join(declarations)}) -> {returns}"


def register(
    schema: Schema, run: Callable[..., Any], allocate: Callable[..., Any], gradient: Gradient | None = None
) -> Any:
    """Defines the overload and returns it. ``allocate`` makes ``run``'s results without computing them."""
    name, parameters, _ = schema
    written = [index for index, parameter in enumerate(parameters) if parameter.written]

    def written_among(arguments: Sequence[Any]) -> list[int]:
        """The dispatcher leaves out the last arguments if they are the defaults."""
        return [index for index in written if index < len(arguments) and arguments[index] is not None]

    def run_and_mark(*arguments: Any) -> Any:
        results = run(*arguments)
        # Lets autograd notice if a tensor that it saved has been overwritten.
        torch.autograd.graph.increment_version([arguments[index] for index in written_among(arguments)])
        return results

    def trace(*arguments: Any) -> Any:
        operands = [x for parameter, x in zip(parameters, arguments, strict=False) if parameter is not PLAN]
        devices = {str(x.device) for x in operands if isinstance(x, torch.Tensor)}
        if len(devices) > 1:
            raise ValueError(
                f"attnkit::{name}: the tensors are on {sorted(devices)}, but need to be on one device"
            )
        for index in written_among(arguments):
            _fix_offset(arguments[index])
        return allocate(*arguments)

    def resolve_negations(*arguments: Any) -> Any:
        """PyTorch's own handling of lazily negated views fails on an operator that writes."""
        negated = [isinstance(x, torch.Tensor) and x.is_neg() for x in arguments]
        for index in written_among(arguments):
            if negated[index]:
                raise ValueError(
                    f"{schema.operator}: {parameters[index].given_as} is a view with the negative bit, "
                    "but needs to be plain, as it is written"
                )
        return op(*(x.resolve_neg() if is_neg else x for x, is_neg in zip(arguments, negated, strict=True)))

    _LIBRARY.define(_declaration(schema), tags=(torch.Tag.pt2_compliant_tag,))
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.attnkit, packet), overload or "default")
    kernel = run_and_mark if written else run
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, autograd_kernel(schema, op, kernel, gradient), "Autograd", with_keyset=True)
    torch.library.register_fake(f"attnkit::{name}", trace, lib=_LIBRARY)
    if written:
        _LIBRARY.impl(name, resolve_negations, "Negative")
    else:
        torch.library.register_vmap(op, vmap_rule(schema, op, allocate), lib=_LIBRARY)
    return op


def is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _guard_schema(name: str, /, **kinds: str) -> Schema:
    return Schema(
        name, [Argument(parameter, parameter, kind) for parameter, kind in kinds.items()], ["result"]
    )


def _refuse(gradient: torch.Tensor, like: torch.Tensor, name: str) -> torch.Tensor:
    raise RuntimeError(f"{name} has no gradient")


def _copy(tensor: torch.Tensor, *_: Any) -> torch.Tensor:
    return tensor.clone()


# This is an operator so that a compiled graph raises when its backward pass runs, not when it is traced.
register(
    _guard_schema("_refuse_gradient", gradient="Tensor", like="Tensor", name="str"),
    _refuse,
    lambda gradient, like, name: torch.empty_like(like),
)
# A copy of ``result`` that depends on ``source``, in a way that has no derivative.
depend_on = register(_guard_schema("_depend_on", result="Tensor", source="Tensor", name="str"), _copy, _copy)
# A copy of ``tensor``, which is refused if it needs a derivative.
constant = register(
    _guard_schema("_constant", tensor="Tensor", name="str", option="str"),
    _copy,
    _copy,
    Gradient(lambda saved, gradients, wanted: {}, operands=()),
)


def without_gradient(name: str, results: Any, arguments: Sequence[Any]) -> Any:
    """Makes a backward pass raise, through results that were computed from detached arguments."""
    if not isinstance(results, torch.Tensor):
        return [without_gradient(name, result, arguments) for result in results]
    if not results.is_floating_point():
        return results
    results = results.detach()
    for source in arguments:
        if isinstance(source, torch.Tensor) and source.requires_grad:
            results = depend_on(results, source, name)
    return results
