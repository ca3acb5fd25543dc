"""Profiles and errors, and the descriptions that the rules in C++ read."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np

from attnkit import _core
from attnkit._arrays import AnyArray, raise_if_out_of_memory

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

_PROFILES = ("910B", "310P", "910A", "any")  # in the order of the enum in C++
NZ_PROFILES = ("310P", "910A")
_profile = "910B"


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
        raise AscendError(f"{name} has the format {layout!r}, but needs nd or fractal_nz")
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
    """Applies the profile's rules to tensors, and gives the outputs' shapes."""
    refuse_descriptions(op, list(inputs.values()))
    return dict(cann_call(op, inputs, attributes).infer_shape(profile_number(_profile)))
