"""Folds any number of leading axes, which broadcast, into the one batch axis that the kernels have."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, is_array, is_compiling, library_of
from attnkit._ops.seeds import seed_from_row
from attnkit._ops.tables import Named

# The axes of each of dense attention's arrays that follow the leading ones.
_OWN_AXES = {"query": 3, "key": 3, "value": 3, "mask": 3, "alibi_slopes": 1}
_OPERANDS = ("query", "key", "value")
# Copying this many elements takes about as long as one more call.
_ELEMENTS_WORTH_A_CALL = 1 << 17


def with_rank(array: AnyArray, rank: int) -> AnyArray:
    return array if array.ndim >= rank else array[(None,) * (rank - array.ndim)]


def fold(array: AnyArray, leading: Sequence[int]) -> AnyArray:
    """Broadcasts the array's first axes to ``leading``, and merges them. It copies only if it has to."""
    own = array.shape[len(leading) :]
    return library_of(array).broadcast_to(array, (*leading, *own)).reshape(math.prod([*leading]), *own)


def is_cheaper_in_slices(arrays: Iterable[AnyArray], leading: Sequence[int]) -> bool:
    """Whether a call for each index of the first axis costs less than the copies that ``fold`` would make."""
    if is_compiling() or 0 in leading:  # a loop would fix the graph to one size
        return False
    copied = [math.prod(x.shape[len(leading) :]) for x in arrays if not _folds_to_a_view(x, leading)]
    return sum(copied) * math.prod(leading[1:]) >= _ELEMENTS_WORTH_A_CALL


def _folds_to_a_view(array: AnyArray, leading: Sequence[int]) -> bool:
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    axes = [(size, strides[i] if array.shape[i] > 1 else 0) for i, size in enumerate(leading) if size > 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))


def over_leading_axes(attend: Callable[..., Sequence[AnyArray]], arguments: Named) -> Sequence[AnyArray]:
    """Calls ``attend(**arguments)``, which takes one batch axis, on operands that have any leading axes."""
    arrays = {name: arguments[name] for name in _OWN_AXES if arguments.get(name) is not None}
    if not all(is_array(x) and library_of(x) is library_of(arrays["query"]) for x in arrays.values()):
        return attend(**arguments)  # which says what is wrong
    leading = _leading_shape(arrays)
    arrays = {name: with_rank(x, len(leading) + _OWN_AXES[name]) for name, x in arrays.items()}
    return _in_batches(attend, {**arguments, **arrays}, leading)


def _leading_shape(arrays: Named) -> list[int]:
    leading: list[int] = []
    for name, array in arrays.items():
        if name in _OPERANDS and array.ndim < 3:
            raise ValueError(f"attention: {name} has shape {list(array.shape)}, but needs [..., L, H, D]")
        own = list(array.shape[: -_OWN_AXES[name]])
        rank = max(len(own), len(leading))
        pairs = list(zip([1] * (rank - len(own)) + own, [1] * (rank - len(leading)) + leading, strict=True))
        if name in _OPERANDS:
            fits = all(size == 1 or so_far == 1 or size == so_far for size, so_far in pairs)
        else:
            fits = rank == len(leading) and all(size == 1 or size == so_far for size, so_far in pairs)
        if not fits:
            raise ValueError(
                f"attention: {name} has shape {list(array.shape)}, but needs leading axes that broadcast "
                f"{'with' if name in _OPERANDS else 'to'} {leading}"
            )
        leading = [size if so_far == 1 else so_far for size, so_far in pairs]
    return leading


def _in_batches(
    attend: Callable[..., Sequence[AnyArray]], arguments: Named, leading: list[int]
) -> Sequence[AnyArray]:
    arrays = {name: arguments[name] for name in _OWN_AXES if arguments.get(name) is not None}
    if len(leading) > 1 and is_cheaper_in_slices(arrays.values(), leading):
        parts = [_in_batches(attend, part, leading[1:]) for part in _slices(arguments, arrays, leading)]
        return [library_of(results[0]).stack(results) for results in zip(*parts, strict=True)]
    folded = {}
    for name, array in arrays.items():
        # A mask that all sequences share stays one mask, so that the kernel sums its gradient.
        is_shared = name == "mask" and all(size == 1 for size in array.shape[:-3])
        folded[name] = fold(array, array.shape[:-3] if is_shared else leading)
    return [x.reshape(*leading, *x.shape[1:]) for x in attend(**{**arguments, **folded})]


def _slices(arguments: Named, arrays: Named, leading: Sequence[int]) -> Iterable[Named]:
    """The arguments for each index of the first axis. Together they drop the weights that one call would."""
    # Iterating over a tensor unbinds it, so that its gradient is put together once.
    slices: dict[str, Any] = {name: list(x) * (leading[0] // len(x)) for name, x in arrays.items()}
    rows = math.prod([*leading[1:], *arrays["query"].shape[-3:-1]])
    for index in range(leading[0]):
        part = arguments | {name: x[index] for name, x in slices.items()}
        yield part | {"seed": seed_from_row(arguments.get("seed"), index * rows)}
