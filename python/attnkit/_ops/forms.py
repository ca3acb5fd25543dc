"""A form of an operator: the arguments that it takes and the results that it allocates.

NumPy arrays go straight to the kernel. Tensors go through ``torch.ops.attnkit``, where a form is one schema.
"""

import functools
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from attnkit import _core
from attnkit._arrays import HAVE_TORCH, AnyArray, in_huge_pages, is_compiling
from attnkit._ops import plans
from attnkit._ops.codegen import call_by_name, define
from attnkit._ops.tables import TABLES, Argument, Gradient, Named, Schema

if TYPE_CHECKING or HAVE_TORCH:
    import torch

    from attnkit._ops import torch_library

# What the dispatcher, the allocation or the binding may raise for an object of the wrong kind.
_KIND_ERRORS = (AttributeError, ImportError, RuntimeError, TypeError, BufferError)
_SCALAR_KINDS: dict[str, tuple[Any, str]] = {
    "float": (numbers.Real, "a number"),
    "SymInt": (numbers.Integral, "an integer"),
    "bool": ((numbers.Integral, np.bool_), "True or False"),
    "str": (str, "a string"),
}


def _is_one_element_tensor(x: Any) -> bool:
    return HAVE_TORCH and isinstance(x, torch.Tensor) and x.numel() == 1


class Form:
    """Its parameters are the rows of the operator's table that are not results, and then ``extra``.

    Args:
        name: the operator's name, with ``_out`` if the caller gives ``out``, and any ``.overload``.
        results: for each row that the form allocates and returns, a function that makes the array. That
            function gets the arguments and the earlier results that its parameters name.
        only: leaves out all the rows that have a default, except these.
        without: leaves out these rows. The kernel gets the default of a row that is left out.
        extra: parameters that the kernel's table does not have.
        added: parameters that the schema did not have at first. They come last, in this order, with defaults.
    """

    def __init__(
        self,
        name: str,
        results: Mapping[str, Callable[..., AnyArray]],
        *,
        only: Collection[str] | None = None,
        without: Collection[str] = (),
        extra: Sequence[Argument] = (),
        added: Sequence[str] = (),
        gradient: Gradient | None = None,
    ) -> None:
        self.name = name
        self.operator = name.partition(".")[0].removesuffix("_out")
        table = TABLES[self.operator]
        if unknown := {*results, *(only or ()), *without} - {row.name for row in table}:
            raise TypeError(f"{name}: the operator's table has no {', '.join(unknown)}")
        self.results = tuple(results)
        rows = [row for row in table if only is None or row.required or row.name in only]
        parameters = {p.name: p for p in (*rows, *extra) if p.name not in (*results, *without)}
        last = [parameters.pop(parameter)._replace(added=True) for parameter in added]
        self.parameters = [*parameters.values(), *last]
        schema = Schema(name, self.parameters, self.results)
        self.takes_out = schema.takes_out
        self._differentiable = gradient is not None
        self._float_options = [i for i, p in enumerate(self.parameters) if p.kind == "float"]

        allocate, self._run, self._kernel_arguments = self._define_steps(table, results)
        self._torch_op = self._run
        if HAVE_TORCH:
            self._torch_op = torch_library.register(schema, self._run, allocate, gradient)

    def call(self, *arguments: Any) -> Any:
        """Takes the parameters in order. Returns None, the one result, or the results in order."""
        # Kinds are examined only once a call has failed, so that a good call pays nothing for the messages.
        try:
            if isinstance(arguments[0], np.ndarray):
                return self._run(*arguments)
            for index in self._float_options:
                x = arguments[index]
                if x is not None and type(x) is not float and _is_one_element_tensor(x):
                    return self._call_with_tensor_for_float(arguments, index)
            return self._torch_op(*arguments)
        except _KIND_ERRORS:
            self._check_kinds(arguments)
            raise

    def call_untracked(self, arguments: Sequence[Any]) -> Any:
        """Goes straight to the kernel, unseen by autograd, tracers and the arrays' version counters."""
        return self._run(*arguments)

    def _call_with_tensor_for_float(self, arguments: Sequence[Any], index: int) -> Any:
        """PyTorch would make it a number before the dispatcher sees it, and so drop its derivative."""
        tensor, name = arguments[index], self.parameters[index].name
        before, after = arguments[:index], arguments[index + 1 :]
        if self._differentiable or self.takes_out:
            return self.call(*before, float(torch_library.constant(tensor, self.operator, name)), *after)
        results = self.call(*before, float(tensor.detach()), *after)
        if len(self.results) == 1:
            return torch_library.depend_on(results, tensor.to(results.device), self.operator)
        return [torch_library.depend_on(x, tensor.to(x.device), self.operator) for x in results]

    def plan(self, arguments: Sequence[Any], threads: int | None) -> _core.Plan:
        """Checks and plans what ``call(*arguments)`` would run. Its results are allocated, not touched."""
        self._check_kinds(arguments)
        make_plan = getattr(_core, f"plan_{self.operator}")
        native: _core.Plan = make_plan(self._kernel_arguments(*arguments), threads)
        return native

    def item_timer(self, arguments: Sequence[Any], plan: _core.Plan) -> Callable[[], list[list[float]]]:
        """Returns a function that runs the call on one thread, and gives each item's seconds by phase."""
        return functools.partial(
            getattr(_core, f"time_{self.operator}"), self._kernel_arguments(*arguments), plan
        )

    def _define_steps(
        self, table: Sequence[Argument], results: Mapping[str, Callable[..., AnyArray]]
    ) -> list[Callable[..., Any]]:
        """Three functions of the parameters. Each allocates the results.

        The first returns them empty, the second has the kernel fill them, and the third returns the
        arguments that the kernel would get.
        """
        names = [parameter.name for parameter in self.parameters]
        values = ", ".join(r.name if r.name in (*names, *results) else repr(r.default) for r in table)
        plan = ", None if plan is None else native_plan(plan)" if "plan" in names else ""
        returned = f"return {', '.join(results)}"
        endings = {
            "allocate": [returned],
            "run": [*(f"in_huge_pages({name})" for name in results), f"kernel({values}{plan})", returned],
            "kernel_arguments": [f"return {values}"],
        }
        allocation = [f"{name} = {call_by_name(f'make_{name}', make)}" for name, make in results.items()]
        closure: Named = {f"make_{name}": make for name, make in results.items()}
        closure |= {"kernel": getattr(_core, self.operator), "in_huge_pages": in_huge_pages}
        closure |= {"native_plan": plans.from_argument}
        listed = ", ".join(p.name + f"={p.default!r}" * p.added for p in self.parameters)
        return [
            define(step, f"{self.name}, {step}", listed, allocation + ending, closure)
            for step, ending in endings.items()
        ]

    def _check_kinds(self, arguments: Sequence[Any]) -> None:
        first = self.parameters[0].name
        kinds = dict(_SCALAR_KINDS)
        if HAVE_TORCH and isinstance(arguments[0], torch.Tensor):
            kinds["Tensor"] = (torch.Tensor, f"a torch tensor, as {first} is")
            kinds["ScalarType"] = (torch.dtype, "a torch dtype")
        else:
            known = isinstance(arguments[0], np.ndarray)
            kinds["Tensor"] = (
                np.ndarray,
                f"a NumPy array, as {first} is" if known else "a tensor or an array",
            )
            kinds["ScalarType"] = ((np.dtype, type, str), "a NumPy dtype")
        for parameter, value in zip(self.parameters, arguments, strict=True):
            if (value is None and parameter.optional) or parameter is plans.PLAN:
                continue
            types, need = kinds[parameter.kind]
            subject = f"{self.operator}: {parameter.given_as}"
            if parameter.kind == "float" and _is_one_element_tensor(value) and not is_compiling():
                continue
            if not isinstance(value, types):
                raise TypeError(
                    f"{subject} has type {type(value).__name__}, but needs to be {need}"
                ) from None
            if isinstance(value, numbers.Integral) and int(value).bit_length() > 63:
                raise ValueError(f"{subject} is {value}, but needs to fit in 64 bits") from None
            if HAVE_TORCH and isinstance(value, torch.Tensor) and not torch_library.is_strided(value):
                raise TypeError(f"{subject} is sparse, nested or quantised, but needs to be plain") from None
