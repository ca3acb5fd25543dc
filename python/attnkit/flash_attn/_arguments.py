"""FlashAttention's arguments in attnkit's terms, and the checks that name them as its callers do."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit._errors import check_number


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The keywords that dense and paged attention share."""
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise TypeError(f"flash_attn: window_size is {window_size}, but needs to be two integers") from None
    left, right = as_integer("window_size[0]", left), as_integer("window_size[1]", right)
    check_number("flash_attn: softcap", softcap)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": left + 1 if left >= 0 else None,
        "lookahead": right if right >= 0 and not causal else None,
        "softcap": None if softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def as_integer(name: str, x: Any) -> Any:
    """Takes a tensor of one integer too."""
    try:
        return x if isinstance(x, (int, torch.SymInt)) else operator.index(x)
    except TypeError:
        raise TypeError(f"flash_attn: {name} is {x}, but needs to be an integer") from None


def check_shape(name: str, x: Any, *axes: int | str) -> None:
    """An axis that is given by its name may have any size."""
    if not isinstance(x, Tensor):
        raise TypeError(f"flash_attn: {name} has type {type(x).__name__}, but needs to be a torch tensor")
    shape = x.shape
    fits = len(shape) == len(axes)
    for index, axis in enumerate(axes):
        fits = fits and (isinstance(axis, str) or shape[index] == axis)
    if not fits:
        raise ValueError(f"flash_attn: {name} has shape {[*shape]}, but needs [{', '.join(map(str, axes))}]")


def check_indices(name: str, x: Any, *axes: int | str) -> None:
    check_shape(name, x, *axes)
    if x.dtype != torch.int32 and x.dtype != torch.int64:
        raise ValueError(f"flash_attn: {name} has dtype {x.dtype}, but needs int32 or int64")


def check_range(name: str, x: Tensor, most: int, meaning: str) -> None:
    """Where the values cannot be read here, the operators that use them check their own bounds."""
    values = x.tolist() if is_readable(x) else []
    if values and not 0 <= min(values) <= max(values) <= most:
        wrong = min(values) if min(values) < 0 else max(values)
        raise ValueError(f"flash_attn: {name} has {wrong}, but needs to be from 0 to {most}, {meaning}")


def is_readable(x: Tensor) -> bool:
    """Whether Python can read the values without waiting for a GPU or breaking a trace."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def heads_first(lse: Tensor) -> Tensor:
    """Turns [..., L, H] into FlashAttention's [..., H, L], in which a row that sees no key has +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf).mT.contiguous()
