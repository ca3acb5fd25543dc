"""CANN's FusedFloydAttention and its gradient. In torch_npu's names the pivot is j."""

from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, cast, dense_copy, library_of
from attnkit._ops import training_operators
from attnkit.ascend._contracts import check_cann, with_ascend_errors

_OPERANDS = ("query", "key1", "value1", "key2", "value2")
_EXCLUDED_SCORE = float(np.finfo(np.float32).min)


def _options(mask: AnyArray, scale: float | None) -> tuple[Any, ...]:
    """The mask is added, which in fp32 replaces the score, but lets a gradient through as CANN's does."""
    if scale is None:
        raise TypeError("scale_value is None, but needs to be a number")
    if mask is not None:
        library = library_of(mask)  # NumPy would turn a mask with no axes into a number
        mask = cast(library.atleast_1d(mask) != 0, library.float32) * _EXCLUDED_SCORE
    return mask, scale, None, None, 0.0, None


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
    operands = (query_ik, key_ij, value_ij, key_jk, value_jk)
    check_cann("fused_floyd_attention", dict(zip(_OPERANDS, operands, strict=True), atten_mask=atten_mask))
    out, largest, total = training_operators.floyd_attention(*operands, *_options(atten_mask, scale_value))
    return _widened(largest), _widened(total), out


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
    operands = (query_ik, key_ij, value_ij, key_jk, value_jk)
    inputs = dict(zip(_OPERANDS, operands, strict=True), atten_mask=atten_mask, dy=grad_output)
    inputs |= {"softmax_max": softmax_max, "softmax_sum": softmax_sum, "attention_in": attention_out}
    check_cann("fused_floyd_attention_grad", inputs)
    saved = (attention_out, softmax_max[..., 0], softmax_sum[..., 0])
    options = _options(atten_mask, scale_value)
    return tuple(training_operators.floyd_attention_grad(*operands, *options, *saved, grad_output))
