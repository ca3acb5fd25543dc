"""torch_npu's functions for inference attention. Each gives its own names to the fields of ``Inference``."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

from attnkit._arrays import HAVE_TORCH, AnyArray
from attnkit.ascend._contracts import (
    refuse_given,
    require,
    require_mode,
    require_shape,
    require_tensors,
    with_ascend_errors,
)
from attnkit.ascend._inference.call import Dequantisation, Inference
from attnkit.ascend._sequences import NO_LIMIT

if TYPE_CHECKING or HAVE_TORCH:
    import torch

_Parameters = ParamSpec("_Parameters")
Results = tuple[AnyArray, AnyArray]
_V2_DTYPES = {
    "query",
    "key",
    "value",
    "query_rope",
    "key_rope",
    "key_shared_prefix",
    "value_shared_prefix",
    "out",
}
_V2_DTYPES |= {f"dequant_scale_{name}" for name in ("query", "key", "value", "key_rope")}


def _first_version(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    *,
    pse_shift: AnyArray = None,
    atten_mask: AnyArray = None,
    actual_seq_lengths: Any = None,
    actual_seq_lengths_kv: Any = None,
    dequant_scale1: AnyArray = None,
    quant_scale1: AnyArray = None,
    dequant_scale2: AnyArray = None,
    quant_scale2: AnyArray = None,
    quant_offset2: AnyArray = None,
    antiquant_scale: AnyArray = None,
    antiquant_offset: AnyArray = None,
    key_antiquant_scale: AnyArray = None,
    key_antiquant_offset: AnyArray = None,
    value_antiquant_scale: AnyArray = None,
    value_antiquant_offset: AnyArray = None,
    block_table: AnyArray = None,
    query_padding_size: AnyArray = None,
    kv_padding_size: AnyArray = None,
    key_shared_prefix: AnyArray = None,
    value_shared_prefix: AnyArray = None,
    actual_shared_prefix_len: Any = None,
    query_rope: AnyArray = None,
    key_rope: AnyArray = None,
    key_rope_antiquant_scale: AnyArray = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = NO_LIMIT,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> Inference:
    """Returns attention_out, and softmax_lse, which is empty unless ``softmax_lse_flag``."""
    op = "npu_fused_infer_attention_score"
    refuse_given(
        op,
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        key_rope_antiquant_scale=key_rope_antiquant_scale,
    )
    refuse_given(
        op,
        query_padding_size=query_padding_size,
        kv_padding_size=kv_padding_size,
        actual_shared_prefix_len=actual_shared_prefix_len,
    )
    refuse_given(op, key_shared_prefix=key_shared_prefix, value_shared_prefix=value_shared_prefix)
    key_codes = Dequantisation(key_antiquant_scale, key_antiquant_offset, key_antiquant_mode)
    value_codes = Dequantisation(value_antiquant_scale, value_antiquant_offset, value_antiquant_mode)
    if key_antiquant_scale is None and value_antiquant_scale is None:  # as in CANN, these two come first
        key_codes, value_codes = _split(op, antiquant_scale, antiquant_offset, antiquant_mode)
    return Inference(
        *(op, query, key, value, num_heads, num_key_value_heads, scale, input_layout),
        query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv,
        atten_mask=atten_mask,
        pse_shift=pse_shift,
        sparse_mode=sparse_mode,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        inner_precise=inner_precise,
        block_table=block_table,
        block_size=block_size,
        query_rope=query_rope,
        key_rope=key_rope,
        key_codes=key_codes,
        value_codes=value_codes,
        out_scale=quant_scale2,
        out_offset=quant_offset2,
        returns_lse=softmax_lse_flag,
    )


def _second_version(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    *,
    query_rope: AnyArray = None,
    key_rope: AnyArray = None,
    pse_shift: AnyArray = None,
    atten_mask: AnyArray = None,
    actual_seq_qlen: Any = None,
    actual_seq_kvlen: Any = None,
    block_table: AnyArray = None,
    dequant_scale_query: AnyArray = None,
    dequant_scale_key: AnyArray = None,
    dequant_offset_key: AnyArray = None,
    dequant_scale_value: AnyArray = None,
    dequant_offset_value: AnyArray = None,
    dequant_scale_key_rope: AnyArray = None,
    quant_scale_out: AnyArray = None,
    quant_offset_out: AnyArray = None,
    quant_scale_p: AnyArray = None,
    learnable_sink: AnyArray = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = NO_LIMIT,
    input_layout: str = "BSH",
    sparse_mode: int = 0,
    block_size: int = 0,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    value_quant_mode: int = 0,
    inner_precise: int = 0,
    return_softmax_lse: bool = False,
    **dtypes: Any,
) -> Inference:
    """Returns attention_out, and softmax_lse, which is empty unless ``return_softmax_lse``."""
    op = "npu_fused_infer_attention_score_v2"
    if unknown := dtypes.keys() - {f"{name}_dtype" for name in _V2_DTYPES}:
        raise TypeError(f"{op}() got an unexpected keyword argument {min(unknown)!r}")
    refuse_given(op, dequant_scale_key_rope=dequant_scale_key_rope, quant_scale_p=quant_scale_p, **dtypes)
    require_mode(op, "query_quant_mode", query_quant_mode, 0 if dequant_scale_query is None else 3)
    return Inference(
        *(op, query, key, value, num_query_heads, num_key_value_heads, softmax_scale, input_layout),
        query_lengths=actual_seq_qlen,
        key_lengths=actual_seq_kvlen,
        atten_mask=atten_mask,
        pse_shift=pse_shift,
        sparse_mode=sparse_mode,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        inner_precise=inner_precise,
        block_table=block_table,
        block_size=block_size,
        query_rope=query_rope,
        key_rope=key_rope,
        sinks=learnable_sink,
        query_scale=dequant_scale_query,
        key_codes=Dequantisation(dequant_scale_key, dequant_offset_key, key_quant_mode),
        value_codes=Dequantisation(dequant_scale_value, dequant_offset_value, value_quant_mode),
        out_scale=quant_scale_out,
        out_offset=quant_offset_out,
        returns_lse=return_softmax_lse,
    )


def _split(op: str, scale: AnyArray, offset: AnyArray, mode: int) -> list[Dequantisation]:
    """``antiquant_scale`` and its offset hold the key's, and then the value's."""
    for name, x in ("antiquant_scale", scale), ("antiquant_offset", offset):
        if x is not None:
            require_tensors(op, **{name: x})
            require(x.shape[:1] == (2,), f"{op}: {name} has shape {list(x.shape)}, but needs [2, ...]")
    require_mode(op, "antiquant_mode", mode, 0, 1)
    scales, offsets = ((None, None) if x is None else x for x in (scale, offset))
    return [Dequantisation(scales[side], offsets[side], mode) for side in (0, 1)]


def _forms(
    name: str, describe: Callable[_Parameters, Inference]
) -> tuple[Callable[_Parameters, Results], Callable[_Parameters, AnyArray]]:
    """The function, which has its ``.out`` form as an attribute, and the one that makes its workspace."""

    @functools.wraps(describe)
    def function(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> Results:
        return describe(*arguments, **options).run()

    def into(
        *arguments: Any, out: Sequence[AnyArray] = (), workspace: AnyArray = None, **options: Any
    ) -> Results:
        out = out or (options.pop("attention_out", None), options.pop("softmax_lse", None))
        require(len(out) == 2, f"{name}: out needs to be [attention_out, softmax_lse]")
        call = describe(*arguments, **options)
        # Without the flag, callers pass any small tensor for the log-sum-exp.
        targets = list(zip(("attention_out", "softmax_lse"), out, strict=True))[: 1 + bool(call.returns_lse)]
        results = call.run()
        for (target, x), result in zip(targets, results, strict=False):
            require_tensors(name, **{target: x})
            require_shape(name, target, x, *result.shape)
            require(
                x.dtype == result.dtype, f"{name}: {target} has dtype {x.dtype}, but needs {result.dtype}"
            )
        for (_, x), result in zip(targets, results, strict=False):
            x.copy_(result)
        return out[0], out[1]

    def workspace(*arguments: _Parameters.args, **options: _Parameters.kwargs) -> AnyArray:
        """It has no bytes, since the kernels keep their own."""
        return describe(*arguments, **options).query.new_empty(0, dtype=torch.uint8)

    function.__name__ = function.__qualname__ = name
    public = with_ascend_errors(function)
    public.out = with_ascend_errors(into)  # type: ignore[attr-defined]
    return public, with_ascend_errors(workspace)


npu_fused_infer_attention_score, _npu_fused_infer_attention_score_get_max_workspace = _forms(
    "npu_fused_infer_attention_score", _first_version
)
npu_fused_infer_attention_score_v2, _npu_fused_infer_attention_score_v2_get_max_workspace = _forms(
    "npu_fused_infer_attention_score_v2", _second_version
)


@with_ascend_errors
def _npu_fused_infer_attention_score_infer_output(
    query: AnyArray, value: AnyArray, **options: Any
) -> Results:
    """Empty results for the ``.out`` form. The options are those of the function's that shape them."""
    return _first_version(query, value, value, **_enough_to_describe(value, options)).empty_results()


@with_ascend_errors
def _npu_fused_infer_attention_score_v2_infer_output(
    query: AnyArray, value: AnyArray, **options: Any
) -> Results:
    return _second_version(query, value, value, **_enough_to_describe(value, options)).empty_results()


def _enough_to_describe(value: AnyArray, options: dict[str, Any]) -> dict[str, Any]:
    require_tensors("infer_output", value=value)
    options = options | {"key_rope": options.get("query_rope")}
    is_paged = options.get("block_table") is not None and value.ndim > 2
    return options | {"block_size": value.shape[-2]} if is_paged else options


@with_ascend_errors
def npu_prompt_flash_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    *,
    padding_mask: AnyArray = None,
    atten_mask: AnyArray = None,
    pse_shift: AnyArray = None,
    actual_seq_lengths: Any = None,
    deq_scale1: AnyArray = None,
    quant_scale1: AnyArray = None,
    deq_scale2: AnyArray = None,
    quant_scale2: AnyArray = None,
    quant_offset2: AnyArray = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    pre_tokens: int = NO_LIMIT,
    next_tokens: int = 0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    actual_seq_lengths_kv: Any = None,
    sparse_mode: int = 0,
) -> AnyArray:
    op = "npu_prompt_flash_attention"
    refuse_given(
        op, padding_mask=padding_mask, deq_scale1=deq_scale1, quant_scale1=quant_scale1, deq_scale2=deq_scale2
    )
    return Inference(
        *(op, query, key, value, num_heads, num_key_value_heads, scale_value, input_layout),
        query_lengths=actual_seq_lengths,
        key_lengths=actual_seq_lengths_kv,
        atten_mask=atten_mask,
        pse_shift=pse_shift,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        sparse_mode=sparse_mode - 10 if sparse_mode in range(10, 15) else sparse_mode,  # the precise forms
        out_scale=quant_scale2,
        out_offset=quant_offset2,
        decodes_apart=False,
    ).run()[0]


@with_ascend_errors
def npu_incre_flash_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    *,
    padding_mask: AnyArray = None,
    atten_mask: AnyArray = None,
    pse_shift: AnyArray = None,
    actual_seq_lengths: Any = None,
    antiquant_scale: AnyArray = None,
    antiquant_offset: AnyArray = None,
    block_table: AnyArray = None,
    dequant_scale1: AnyArray = None,
    quant_scale1: AnyArray = None,
    dequant_scale2: AnyArray = None,
    quant_scale2: AnyArray = None,
    quant_offset2: AnyArray = None,
    kv_padding_size: AnyArray = None,
    num_heads: int = 1,
    scale_value: float = 1.0,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    block_size: int = 0,
    inner_precise: int = 1,
) -> AnyArray:
    """Decode. Here ``actual_seq_lengths`` are the keys' lengths."""
    op = "npu_incre_flash_attention"
    refuse_given(
        op,
        padding_mask=padding_mask,
        dequant_scale1=dequant_scale1,
        quant_scale1=quant_scale1,
        dequant_scale2=dequant_scale2,
        kv_padding_size=kv_padding_size,
    )
    key_codes, value_codes = _split(op, antiquant_scale, antiquant_offset, 0)
    return Inference(
        *(op, query, key, value, num_heads, num_key_value_heads, scale_value, input_layout),
        key_lengths=actual_seq_lengths,
        atten_mask=atten_mask,
        pse_shift=pse_shift,
        inner_precise=inner_precise,
        block_table=block_table,
        block_size=block_size,
        key_codes=key_codes,
        value_codes=value_codes,
        out_scale=quant_scale2,
        out_offset=quant_offset2,
    ).run()[0]
