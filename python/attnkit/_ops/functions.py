"""Makes the function that calls an operator, from its forms.

The function sends a call to the first form that has a parameter for every argument given, so no form can
drop an argument. For ``paged_attention``, in short::

    def paged_attention(query, key_cache, ..., *, window=None, key_scale=None, ..., out=None):
        if key_scale is not None: key_scale = as_array(query, key_scale)
        if window is None and key_scale is None and ... and not return_lse and out is None:
            out = form_0(query, key_cache, ..., query_lens, scale, causal, plan)
            return out
        if not return_lse and out is None:
            out = form_1(query, key_cache, ..., window, ..., key_scale, ..., plan)
            return out
        ...
"""

import collections
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

from attnkit._arrays import AnyArray, as_array
from attnkit._ops import plans
from attnkit._ops.codegen import call_by_name, define
from attnkit._ops.forms import Form
from attnkit._ops.tables import Argument

Function = TypeVar("Function", bound=Callable[..., Any])

# For each function made here, one with the same signature that returns the form and the form's arguments.
CHOOSERS: dict[Any, Callable[..., tuple[Form, tuple[Any, ...]]]] = {}


def implemented_by(*forms: Form, **checks: Callable[..., None]) -> Callable[[Function], Function]:
    """Gives a public function, which has only a signature and a docstring, its body.

    It returns ``out`` if the caller gave that, and the form's results. Each of ``checks`` runs if the
    argument of its keyword is given, and gets the arguments that its parameters name.
    """

    def implement(declaration: Function) -> Function:
        declared = inspect.signature(declaration).parameters.values()
        if differing := {p.name for p in declared} ^ {p.given_as for p in _parameters_of(forms)}:
            names = ", ".join(sorted(differing))
            raise TypeError(f"{declaration.__name__}: its signature and its forms differ in {names}")
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in declared])
        function = _define_function(forms, signature, checks, None)
        return cast(Function, functools.update_wrapper(function, declaration))

    return implement


def keyword_function(*forms: Form) -> Callable[..., Any]:
    """For use inside the package. It takes keywords, with the table's defaults, and returns a named tuple."""
    keyword, no_default = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    signature = inspect.Signature(
        [
            inspect.Parameter(p.name, keyword, default=no_default if p.required else p.default)
            for p in _parameters_of(forms)
        ]
    )
    names = dict.fromkeys(name for form in forms for name in form.results)
    return _define_function(forms, signature, {}, collections.namedtuple("Results", names))


def _parameters_of(forms: Sequence[Form]) -> list[Argument]:
    return list({parameter.name: parameter for form in forms for parameter in form.parameters}.values())


def _split_scale(like: AnyArray, scale: Any) -> tuple[Any, Any]:
    """Returns (per channel, per token or page). Only the second is written, so a schema has both."""
    return (None, scale) if getattr(scale, "ndim", 0) > 2 else (as_array(like, scale), None)


def _conversions(parameters: Sequence[Argument], operator: str) -> Iterator[str]:
    """The statements that turn a function's arguments into what its forms take."""
    like = parameters[0].name
    token_scales = {p.given_as: p.name for p in parameters if p.given_as != p.name}
    for parameter in parameters:
        name = parameter.name
        if name in token_scales:
            yield f"{token_scales[name]} = None"
            yield f"if {name} is not None: {name}, {token_scales[name]} = split_scale({like}, {name})"
        elif parameter.takes_number:
            yield f"if {name} is not None: {name} = as_array({like}, {name})"
        elif parameter is plans.PLAN:
            yield f"if plan is not None: plan = plan_argument({operator!r}, {like}, plan)"


def _is_left_out(parameter: Argument) -> str:
    if parameter.default is None:
        return f"{parameter.name} is None"
    return (
        f"not {parameter.name}"
        if parameter.default is False
        else f"{parameter.name} == {parameter.default!r}"
    )


def _define_function(
    forms: Sequence[Form],
    signature: inspect.Signature,
    checks: dict[str, Callable[..., None]],
    results_type: Any,
) -> Callable[..., Any]:
    operator, parameters = forms[0].operator, _parameters_of(forms)
    start = [f"if {name} is not None: {call_by_name(f'check_{name}', f)}" for name, f in checks.items()]
    start += _conversions(parameters, operator)
    calling, choosing = [], []
    for index, form in enumerate(forms):
        names = [p.name for p in form.parameters]
        fits = " and ".join(_is_left_out(p) for p in parameters if p.name not in names) or "True"
        arguments = ", ".join(names)
        assignment = f"{', '.join(form.results)} = " if form.results else ""
        if results_type is None:
            returned = ", ".join(["out"] * form.takes_out + [*form.results])
        else:
            fields = (name if name in form.results else "None" for name in results_type._fields)
            returned = f"Results({', '.join(fields)})"
        calling += [f"if {fits}:", f"    {assignment}form_{index}({arguments})", f"    return {returned}"]
        choosing += [f"if {fits}: return forms[{index}], ({arguments})"]
    end = [f"raise ValueError('{operator}: these arguments cannot be given together')"]

    closure: dict[str, Any] = {"forms": forms, "Results": results_type, "as_array": as_array}
    closure |= {"split_scale": _split_scale, "plan_argument": plans.to_argument}
    closure |= {f"check_{name}": check for name, check in checks.items()}
    closure |= {f"form_{index}": form.call for index, form in enumerate(forms)}
    listed = str(signature)[1:-1]
    label = forms[0].name
    function = define(operator, label, listed, start + calling + end, closure)
    CHOOSERS[function] = define(operator, f"{label}, choice of form", listed, start + choosing + end, closure)
    return function
