"""CANN's RingAttentionUpdate and AttentionUpdate, which merge attention over parts of the keys."""

import math
from collections.abc import Sequence

import attnkit
from attnkit._arrays import AnyArray
from attnkit._ops import training_operators
from attnkit.ascend._contracts import (
    check_cann,
    require,
    require_mode,
    require_of_chip,
    require_shape,
    require_tensors,
    with_ascend_errors,
)


@with_ascend_errors
def npu_ring_attention_update(
    prev_attn_out: AnyArray,
    prev_softmax_max: AnyArray,
    prev_softmax_sum: AnyArray,
    cur_attn_out: AnyArray,
    cur_softmax_max: AnyArray,
    cur_softmax_sum: AnyArray,
    *,
    actual_seq_qlen: AnyArray = None,
    input_layout: str = "SBH",
    input_softmax_layout: str = "",
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Returns attn_out, softmax_max and softmax_sum.

    Under TND the statistics are head-major within each sequence, unless ``input_softmax_layout`` is "TND".
    """
    inputs = {
        "prev_attn_out": prev_attn_out,
        "prev_softmax_max": prev_softmax_max,
        "prev_softmax_sum": prev_softmax_sum,
        "cur_attn_out": cur_attn_out,
        "cur_softmax_max": cur_softmax_max,
        "cur_softmax_sum": cur_softmax_sum,
        "actual_seq_qlen": actual_seq_qlen,
    }
    check_cann(
        "ring_attention_update", inputs, input_layout=input_layout, input_softmax_layout=input_softmax_layout
    )
    layout = "SBH"
    if input_layout == "TND":
        layout = "TND-token-major" if input_softmax_layout == "TND" else "TND-head-major"
    results = training_operators.ring_attention_update(
        prev_out=prev_attn_out,
        prev_max=prev_softmax_max,
        prev_sum=prev_softmax_sum,
        cur_out=cur_attn_out,
        cur_max=cur_softmax_max,
        cur_sum=cur_softmax_sum,
        layout=layout,
        sequence_starts=actual_seq_qlen if layout == "TND-head-major" else None,
    )
    return results.out, results.softmax_max, results.softmax_sum


@with_ascend_errors
def npu_attention_update(
    lse: Sequence[AnyArray], local_out: Sequence[AnyArray], update_type: int
) -> tuple[AnyArray, AnyArray]:
    """Merges parts [R, D] by their log-sum-exps [R]. Only ``update_type`` 1 returns the merged one too."""
    op = "npu_attention_update"
    require_mode(op, "update_type", update_type, 0, 1)
    if not all(isinstance(x, list | tuple) or getattr(x, "ndim", 0) for x in (lse, local_out)):
        raise TypeError(f"{op}: lse and local_out need to be lists of tensors, or stacks of them")
    require(
        len(lse) == len(local_out) > 0, f"{op}: lse and local_out need the same number of parts, at least 1"
    )
    for part_lse, part in zip(lse, local_out, strict=True):
        require_tensors(op, lse=part_lse, local_out=part)
        require_shape(
            op, "local_out", part, *(local_out[0].shape if local_out[0].ndim == 2 else (None, None))
        )
        require_shape(op, "lse", part_lse, len(part))
    width = local_out[0].shape[1]
    fits = len(lse) <= 16 and width % 8 == 0 and width <= 512
    require_of_chip(fits, f"{op}: it takes up to 16 parts, whose head size is 8, 16, ... or 512")
    # An NPU's attention gives +inf, where we give -inf, for a row that sees no key.
    totals = [x.masked_fill(x == math.inf, -math.inf) for x in lse]
    dtype = local_out[0].dtype
    # Between merges the sum stays in fp32, so that it is rounded once.
    parts = [x.float() for x in local_out] if len(lse) > 2 else local_out
    out, total = parts[0].clone() if len(lse) == 1 else parts[0], totals[0]
    for part, part_lse in zip(parts[1:], totals[1:], strict=True):
        out, total = attnkit.merge_attention(out, total, part, part_lse)
    return out.to(dtype), total if update_type else None
