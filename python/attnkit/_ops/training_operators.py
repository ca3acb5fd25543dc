"""The training operators' schemas and gradients. The binding reads arguments in this order."""

from typing import Any

from attnkit import _core
from attnkit._arrays import AnyArray, empty, empty_like, library_of
from attnkit._ops.dispatch import Gradient, Operator, filled_by, no_results

_FLOYD = """Tensor query, Tensor key1, Tensor value1, Tensor key2, Tensor value2, Tensor? mask,
    float? scale, float? softcap, float? excluded_score, float dropout, Tensor? seed"""
_DENSE = """Tensor query, Tensor key, Tensor value, Tensor? sinks, Tensor? mask,
    bool causal, float? scale, SymInt? window, float? softcap"""
_SAVED = "Tensor out, Tensor softmax_max, Tensor softmax_sum"
_STATES = "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b"


def _statistics(query: AnyArray, count: int) -> list[AnyArray]:
    return [empty(query, query.shape[:-1], library_of(query).float32) for _ in range(count)]


def _floyd_results(query: AnyArray, *others: Any) -> tuple[AnyArray, ...]:
    return empty_like(query), *_statistics(query, 2)


def _floyd_gradients(*arguments: Any) -> tuple[AnyArray, ...]:
    return tuple(empty_like(operand) for operand in arguments[:5])


def _dense_results(query: AnyArray, key: AnyArray, value: AnyArray, *others: Any) -> tuple[AnyArray, ...]:
    """The last argument asks for the output in fp32."""
    dtype = library_of(query).float32 if others[-1] else None
    return empty(query, (*query.shape[:-1], *value.shape[-1:]), dtype), *_statistics(query, 3)


def _dense_gradients(*arguments: Any) -> list[AnyArray]:
    dtype = library_of(arguments[0]).float32 if arguments[-1] else None
    return [empty_like(operand, dtype) for operand in arguments[:4] if operand is not None]


def _merge_results(out_a: AnyArray, *others: Any) -> tuple[AnyArray, ...]:
    return empty_like(out_a), *_statistics(out_a, 1)


def _floyd_backward(arguments: Any, results: Any, gradients: Any) -> Any:
    return floyd_attention_grad(*arguments, *results, gradients[0])


def _dense_backward(arguments: Any, results: Any, gradients: Any) -> Any:
    grad_out = gradients[0].to(arguments[0].dtype)
    return attention_grad(*arguments[:-1], *results[:3], grad_out, gradients[3], False)


def _merge_backward(arguments: Any, results: Any, gradients: Any) -> Any:
    out_a, lse_a, out_b, lse_b = arguments
    grad_out, grad_lse = gradients[0].float(), gradients[1]
    empty_a, empty_b = lse_a.isneginf(), lse_b.isneginf()
    difference = (lse_a - lse_b).masked_fill(empty_a & empty_b, 0)
    share_a = difference.sigmoid().masked_fill(empty_a, 0)
    share_b = (-difference).sigmoid().masked_fill(empty_b, 0)
    # A side without weight may hold anything.
    apart = (out_a.float() - out_b).masked_fill((share_a * share_b == 0)[..., None], 0)
    pull = share_a * share_b * (grad_out * apart).sum(-1)
    return (
        (grad_out * share_a[..., None]).to(out_a.dtype),
        share_a * grad_lse + pull,
        (grad_out * share_b[..., None]).to(out_b.dtype),
        share_b * grad_lse - pull,
    )


floyd_attention = Operator(
    "floyd_attention",
    _FLOYD,
    "(Tensor, Tensor, Tensor)",
    *filled_by(_core.floyd_attention, _floyd_results),
    Gradient(_floyd_backward, operands=5, statistics=(1, 2)),
)
floyd_attention_grad = Operator(
    "floyd_attention_grad",
    f"{_FLOYD}, {_SAVED}, Tensor grad_out",
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    *filled_by(_core.floyd_attention_grad, _floyd_gradients),
)
attention = Operator(
    "attention",
    f"{_DENSE}, bool in_float32",
    "(Tensor, Tensor, Tensor, Tensor)",
    *filled_by(_core.attention, _dense_results, 1),
    Gradient(_dense_backward, operands=4, statistics=(1, 2)),
)
attention_grad = Operator(
    "attention_grad",
    f"{_DENSE}, {_SAVED}, Tensor grad_out, Tensor? grad_lse, bool in_float32",
    "Tensor[]",
    *filled_by(_core.attention_grad, _dense_gradients, 1),
)
merge_attention = Operator(
    "merge_attention",
    _STATES,
    "(Tensor, Tensor)",
    *filled_by(_core.merge_attention, _merge_results),
    Gradient(_merge_backward, operands=4, needs_results=False),
)
merge_attention_out = Operator(
    "merge_attention_out",
    f"{_STATES}, Tensor(a!) out, Tensor(b!) lse",
    "()",
    _core.merge_attention,
    no_results,
)
# TND if `packed`, whose statistics are head-major if there are `sequence_starts`.
ring_attention_update = Operator(
    "ring_attention_update",
    """Tensor prev_out, Tensor prev_max, Tensor prev_sum, Tensor cur_out, Tensor cur_max, Tensor cur_sum,
    bool packed, Tensor? sequence_starts""",
    "(Tensor, Tensor, Tensor)",
    *filled_by(_core.ring_attention_update, lambda *arguments: tuple(map(empty_like, arguments[:3]))),
)
