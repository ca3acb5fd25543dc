"""CANN's RingAttentionUpdate."""

from attnkit._arrays import AnyArray
from attnkit._ops import training_operators
from attnkit.ascend._contracts import check_cann, with_ascend_errors

_STATES = [
    f"{side}_{part}" for side in ("prev", "cur") for part in ("attn_out", "softmax_max", "softmax_sum")
]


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
    states = (
        prev_attn_out,
        prev_softmax_max,
        prev_softmax_sum,
        cur_attn_out,
        cur_softmax_max,
        cur_softmax_sum,
    )
    inputs = dict(zip(_STATES, states, strict=True), actual_seq_qlen=actual_seq_qlen)
    check_cann(
        "ring_attention_update", inputs, input_layout=input_layout, input_softmax_layout=input_softmax_layout
    )
    packed = input_layout == "TND"
    starts = actual_seq_qlen if packed and input_softmax_layout != "TND" else None
    out, largest, total = training_operators.ring_attention_update(*states, packed, starts)
    return out, largest, total
