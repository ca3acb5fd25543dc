"""Profiles and errors, and the descriptions that the rules in C++ read."""

import functools
import numbers
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from attnkit import _core
from attnkit._arrays import AnyArray, is_array, raise_if_out_of_memory

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_PROFILES = ("910B", "310P", "910A", "any")  # in the order of the enum in C++
NZ_PROFILES = ("310P", "910A")
_profile = "910B"
_is_strict = False


class AscendError(ValueError):
    """A refused call. ``status`` is ATB's name for the error, and ``rule`` is one of docs/ascend.md's."""

    def __init__(self, message: str, status: str = "ERROR_INVALID_PARAM", rule: str = "maths") -> None:
        super().__init__(message)
        self.status, self.rule = status, rule


def profile_number(profile: str) -> int:
    if profile not in _PROFILES:
        raise AscendError(f"profile is {profile!r}, but needs to be one of {', '.join(_PROFILES)}")
    return _PROFILES.index(profile)


def get_profile() -> str:
    return _profile


def set_profile(profile: str) -> None:
    """Chooses the chip whose rules torch_npu's functions keep, in this process: 910B, 310P, 910A or any."""
    global _profile
    profile_number(profile)
    _profile = profile


def set_strict(is_strict: bool) -> None:
    """Whether the few calls that a chip refuses, but attnkit's first release computed, raise or warn."""
    global _is_strict
    _is_strict = bool(is_strict)


def refuse_or_warn(error: AscendError, check_leniently: Callable[[], _Result]) -> _Result:
    """For a call that has failed its strict check."""
    if _is_strict:
        raise error
    try:
        result = check_leniently()
    except AscendError as refusal:
        raise refusal from None
    warnings.warn(f"an NPU would refuse this call, as set_strict(True) does: {error}", stacklevel=2)
    return result


def with_ascend_errors(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Turns the kernels' errors, such as for a bad block id, into ``AscendError``."""

    @functools.wraps(function)
    def wrapped(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> _Result:
        try:
            return function(*arguments, **options)
        except AscendError:
            raise
        except ValueError as error:
            raise AscendError(str(error), rule="kernel") from None
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            raise

    return wrapped


def integer(name: str, value: Any, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} has type {type(value).__name__}, but needs to be an integer") from None
    if number.bit_length() >= bits:
        raise AscendError(f"{name} is {number}, but needs to fit in {bits} bits")
    return number


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _describe_mapping(name: str, x: Mapping[str, Any]) -> _core.Description:
    layout, values = x.get("format", "nd"), x.get("values")
    if not (isinstance(x.get("dtype"), str) and isinstance(x.get("shape"), Sequence)):
        raise TypeError(f"{name} is {dict(x)}, but needs a dtype's name and a list as its shape")
    if layout not in ("nd", "fractal_nz"):
        message = f"{name} has the format {layout!r}, but needs nd or fractal_nz"
        raise AscendError(message, "ERROR_INVALID_TENSOR_INI_MATCH", "G4")
    shape = [integer(f"a size of {name}", size) for size in x["shape"]]
    if values is not None:
        values = [integer(f"a value of {name}", value) for value in values]
    return _core.Description(x["dtype"], shape, layout == "fractal_nz", values)


def describe(name: str, x: Any, is_nz: bool = False, with_values: bool = False) -> _core.Description:
    """What the rules read of ``x``, which is a tensor, an array or a mapping that describes one."""
    if not hasattr(x, "dtype"):
        if isinstance(x, Mapping):
            return _describe_mapping(name, x)
        raise TypeError(f"{name} has type {type(x).__name__}, but needs to be a tensor or an array")
    dtype, values = _name_of(x.dtype), None
    if with_values and dtype in ("int32", "int64"):
        values = (x if x.ndim == 1 else x.reshape(-1)).tolist()
    return _core.Description(dtype, x.shape, is_nz, values)


def refuse_descriptions(op: str, tensors: Sequence[Any]) -> None:
    if any(not hasattr(x, "dtype") and isinstance(x, Mapping) for x in tensors):
        raise TypeError(f"{op}: it got a description, but needs tensors to compute on")


_HOST_INPUTS = {"indice", "actual_seq_qlen", "actual_seq_lengths_query", "actual_seq_lengths_key"}
# The calls that have passed. Every layer repeats them, and a check costs more than a short kernel.
_PASSED: dict[Any, dict[str, list[int]]] = {}
_MOST_PASSED = 256


def _attribute(name: str, value: Any) -> object:
    if isinstance(value, (str, float)):
        return value
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, (numbers.Integral, np.bool_)):
        return integer(name, int(value))
    if isinstance(value, (list, tuple, np.ndarray)):
        return [integer(f"an entry of {name}", entry) for entry in value]
    raise TypeError(f"{name} has type {type(value).__name__}, but needs to be a number, a string or a list")


def cann_call(op: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any]) -> _core.CannCall:
    """Describes a call for CANN's rules. An input that is None counts as not given."""
    described = {n: describe(n, x, False, n in _HOST_INPUTS) for n, x in inputs.items() if x is not None}
    return _core.CannCall(op, described, {name: _attribute(name, x) for name, x in attributes.items()})


def check_cann(op: str, inputs: Mapping[str, AnyArray], **attributes: Any) -> dict[str, list[int]]:
    """Applies the profile's rules to tensors, and gives the outputs' shapes. Equal calls share the result."""
    key = _all_that_rules_read(op, inputs, attributes)
    if (shapes := _PASSED.get(key)) is not None:
        return shapes
    refuse_descriptions(op, list(inputs.values()))
    call = cann_call(op, inputs, attributes)
    try:
        shapes = dict(call.infer_shape(profile_number(_profile), True))
    except AscendError:
        return shapes_of(call)
    if key is not None:
        if len(_PASSED) >= _MOST_PASSED:
            _PASSED.clear()
        _PASSED[key] = shapes
    return shapes


def _all_that_rules_read(op: str, inputs: Mapping[str, AnyArray], attributes: Mapping[str, Any]) -> Any:
    """A key that equal calls share, or None for a call with unusual arguments."""
    key: list[Any] = [op, _profile]
    for name, x in attributes.items():
        parts = x if type(x) in (list, tuple) else (x,)
        if not {*map(type, parts)} <= {str, int, bool}:
            return None
        key.append((name, parts is x, *parts))
    for name, x in inputs.items():
        if x is not None:
            if not is_array(x):
                return None
            key += name, x.dtype, x.shape
            # The rules read a rope write's indices only for a contiguous cache.
            if name in _HOST_INPUTS and attributes.get("cache_mode") != "page":
                key += x.reshape(-1).tolist()
    return tuple(key)


def shapes_of(call: _core.CannCall) -> dict[str, list[int]]:
    profile = profile_number(_profile)
    try:
        return dict(call.infer_shape(profile, True))
    except AscendError as error:
        return dict(refuse_or_warn(error, lambda: call.infer_shape(profile, False)))


def require(condition: object, message: str) -> None:
    """A rule of the maths, for the functions whose rules are in Python."""
    if not condition:
        raise AscendError(message)


def require_of_chip(condition: object, message: str) -> None:
    if not condition and _profile != "any":
        raise AscendError(f"{message} on a {_profile}", rule="hardware")


def refuse_given(op: str, **arguments: Any) -> None:
    """Refuses, by name, the first argument that is not None. Each belongs to a mode that we lack."""
    for name, value in arguments.items():
        if value is not None:
            raise AscendError(f"{op}: {name} is given, but attnkit does not have that mode", rule="missing")


def require_mode(op: str, name: str, value: Any, *known: Any) -> None:
    if value not in known:
        listed = ", ".join(map(repr, known))
        raise AscendError(f"{op}: {name} is {value!r}, but attnkit has only {listed}", rule="missing")


def require_tensors(op: str, **arguments: Any) -> None:
    for name, x in arguments.items():
        if isinstance(x, np.ndarray) or not is_array(x):
            raise TypeError(f"{op}: {name} has type {type(x).__name__}, but needs to be a torch tensor")


def require_optional_tensors(op: str, **arguments: Any) -> None:
    require_tensors(op, **{name: x for name, x in arguments.items() if x is not None})


def require_indices(op: str, name: str, x: AnyArray) -> None:
    """A tensor of flags would index as a mask."""
    require_tensors(op, **{name: x})
    is_indices = str(x.dtype) in ("torch.int32", "torch.int64")
    require(is_indices, f"{op}: {name} has dtype {x.dtype}, but needs int32 or int64")


def require_shape(op: str, name: str, x: AnyArray, *shape: int | None) -> None:
    """None stands for any size."""
    if x.shape == shape:
        return
    if x.ndim != len(shape) or any(size not in (None, has) for size, has in zip(shape, x.shape, strict=True)):
        needed = ", ".join("any" if size is None else str(size) for size in shape)
        raise AscendError(f"{op}: {name} has shape {list(x.shape)}, but needs [{needed}]")
