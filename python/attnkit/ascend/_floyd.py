"""CANN's FusedFloydAttention and its gradient. In torch_npu's names the pivot is j."""

from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, cast, dense_copy, library_of
from attnkit._ops import training_operators
from attnkit.ascend._contracts import check_cann, with_ascend_errors

_EXCLUDED_SCORE = float(np.finfo(np.float32).min)


def _options(mask: AnyArray, scale: float | None) -> dict[str, Any]:
    """CANN's mask adds the lowest float. That replaces an fp32 score, but still lets a gradient through."""
    if scale is None:
        raise TypeError("scale_value is None, but needs to be a number")
    if mask is not None:
        library = library_of(mask)  # NumPy would turn a mask with no axes into a number
        mask = cast(library.atleast_1d(mask) != 0, library.float32) * _EXCLUDED_SCORE
    return {"mask": mask, "scale": scale}


def _widened(statistic: AnyArray) -> AnyArray:
    return dense_copy(library_of(statistic).broadcast_to(statistic[..., None], (*statistic.shape, 8)))


@with_ascend_errors
def npu_fused_floyd_attention(
    query_ik: AnyArray,
    key_ij: AnyArray,
    value_ij: AnyArray,
    key_jk: AnyArray,
    value_jk: AnyArray,
    *,
    atten_mask: AnyArray = None,
    scale_value: float = 1.0,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Returns softmax_max, softmax_sum and then the output, which alone is differentiable."""
    operands = {"query": query_ik, "key1": key_ij, "value1": value_ij, "key2": key_jk, "value2": value_jk}
    check_cann("fused_floyd_attention", dict(operands, atten_mask=atten_mask))
    # Autograd then gives the same bits as the backward function, which has only the rounded output.
    options = {**_options(atten_mask, scale_value), "saves_rounded": True}
    results = training_operators.floyd_attention(**operands, **options)
    return _widened(results.softmax_max), _widened(results.softmax_sum), results.out


@with_ascend_errors
def npu_fused_floyd_attention_backward(
    grad_output: AnyArray,
    query_ik: AnyArray,
    key_ij: AnyArray,
    value_ij: AnyArray,
    key_jk: AnyArray,
    value_jk: AnyArray,
    attention_out: AnyArray,
    softmax_max: AnyArray,
    softmax_sum: AnyArray,
    *,
    atten_mask: AnyArray = None,
    scale_value: float = 1.0,
) -> tuple[AnyArray, ...]:
    """Returns dq, dk_1, dv_1, dk_2 and dv_2."""
    operands = {"query": query_ik, "key1": key_ij, "value1": value_ij, "key2": key_jk, "value2": value_jk}
    inputs = dict(operands, atten_mask=atten_mask, dy=grad_output)
    inputs |= {"softmax_max": softmax_max, "softmax_sum": softmax_sum, "attention_in": attention_out}
    check_cann("fused_floyd_attention_grad", inputs)
    gradients = training_operators.floyd_attention_grad(
        **operands,
        **_options(atten_mask, scale_value),
        out=attention_out,
        softmax_max=softmax_max[..., 0],
        softmax_sum=softmax_sum[..., 0],
        grad_out=grad_output,
    )
    return tuple(getattr(gradients, f"grad_{name}") for name in operands)
