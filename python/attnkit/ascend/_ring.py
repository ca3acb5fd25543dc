"""CANN's RingAttentionUpdate."""

from attnkit._arrays import AnyArray
from attnkit._ops import training_operators
from attnkit.ascend._contracts import check_cann, with_ascend_errors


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
