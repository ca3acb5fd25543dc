"""The training operators' forms and gradients. The functions here take keywords and return named tuples."""

from collections.abc import Callable, Collection
from typing import Any

from attnkit._arrays import AnyArray, empty, empty_like, library_of
from attnkit._ops.forms import Form
from attnkit._ops.functions import keyword_function
from attnkit._ops.tables import Gradient, Named, flag

# Asks for the output or the gradients in fp32, for the backward pass or for ring attention's sums.
_IN_FLOAT32 = flag("in_float32")
# Asks for an output whose axes lie in memory as in PyTorch's own attention: mostly as the query's do.
_LIKE_QUERY = flag("like_query")
# Asks that the backward pass get the output as it is returned, as CANN's gradient of Floyd attention does.
_SAVES_ROUNDED = flag("saves_rounded")
_FORWARD_ONLY = {_IN_FLOAT32.name, _LIKE_QUERY.name, _SAVES_ROUNDED.name}
_WITH_GRAD_MASK = flag("with_grad_mask")


def _for_each_row(query: AnyArray) -> AnyArray:
    return empty(query, query.shape[:-1], library_of(query).float32)


def _like(operand: AnyArray, in_float32: bool) -> AnyArray:
    return empty_like(operand, library_of(operand).float32 if in_float32 else None)


def _dense_out(query: AnyArray, value: AnyArray, in_float32: bool, like_query: bool) -> AnyArray:
    dtype = library_of(query).float32 if in_float32 else None
    shape = (*query.shape[:-1], *value.shape[-1:])
    if not like_query or query.ndim != 4 or value.ndim != 4:
        return empty(query, shape, dtype)
    if shape == query.shape and query.stride(3) == 1:
        return empty_like(query, dtype)
    # PyTorch's unfused attention, which serves these calls, gives a contiguous [B, H, L, Dv].
    dtype = dtype or query.dtype
    return library_of(query).empty_permuted(shape, (0, 2, 1, 3), dtype=dtype, device=query.device)


def _grad_mask(query: AnyArray, mask: AnyArray) -> AnyArray:
    return empty(query, () if mask is None else mask.shape, library_of(query).float32)


def _merged_lse(out_a: AnyArray) -> AnyArray:
    return _for_each_row(out_a)


def _keeping_float32(operator: Callable[..., Any], arguments: Named) -> tuple[Named, Named]:
    """Runs the forward pass with an fp32 output, which is kept, and returns its rounding.

    The backward pass subtracts ``grad_out . out`` from each ``grad_out . value``. Where the values share an
    offset those nearly cancel, and a 16-bit output's rounding would be all that is left.
    """
    widened = {} if arguments.get("saves_rounded") else {"in_float32": True}
    results = operator(**arguments | widened)._asdict()
    kept = {name: results[name] for name in ("out", *_STATISTICS)}
    dtype = arguments["query"].dtype
    if results["out"].dtype != dtype and not arguments.get("in_float32"):
        results["out"] = results["out"].to(dtype)
    return results, kept


def _fused_backward(
    operator: Callable[..., Any], saved: Named, gradients: Named, wanted: Collection[str]
) -> Named:
    arguments = {name: x for name, x in saved.items() if name not in _FORWARD_ONLY}
    if "lse" in gradients:
        arguments["grad_lse"] = gradients["lse"]
    grad_out = _or_zeros(gradients["out"], saved["out"]).to(saved["query"].dtype)
    return dict(operator(**arguments, grad_out=grad_out, with_grad_mask="mask" in wanted)._asdict())


def _or_zeros(gradient: AnyArray, like: AnyArray) -> AnyArray:
    return like.new_zeros(like.shape) if gradient is None else gradient


def _merge_backward(arguments: Named, gradients: Named, wanted: Collection[str]) -> Named:
    out_a, lse_a, out_b, lse_b = (arguments[name] for name in ("out_a", "lse_a", "out_b", "lse_b"))
    grad_out, grad_lse = _or_zeros(gradients["out"], out_a).float(), _or_zeros(gradients["lse"], lse_a)
    empty_a, empty_b = lse_a.isneginf(), lse_b.isneginf()
    difference = (lse_a - lse_b).masked_fill(empty_a & empty_b, 0)
    share_a = difference.sigmoid().masked_fill(empty_a, 0)
    share_b = (-difference).sigmoid().masked_fill(empty_b, 0)
    # A side whose share is 0 may hold NaN, which must not reach the gradient.
    apart = (out_a.float() - out_b).masked_fill((share_a * share_b == 0)[..., None], 0)
    pull = share_a * share_b * (grad_out * apart).sum(-1)
    return {
        "grad_out_a": (grad_out * share_a[..., None]).to(out_a.dtype),
        "grad_lse_a": share_a * grad_lse + pull,
        "grad_out_b": (grad_out * share_b[..., None]).to(out_b.dtype),
        "grad_lse_b": share_b * grad_lse - pull,
    }


_STATISTICS = {"softmax_max": _for_each_row, "softmax_sum": _for_each_row}

floyd_attention: Callable[..., Any] = keyword_function(
    Form(
        "floyd_attention",
        {"out": lambda query, in_float32: _like(query, in_float32), **_STATISTICS},
        extra=[_IN_FLOAT32, _SAVES_ROUNDED],
        added=["in_float32", "saves_rounded"],
        gradient=Gradient(
            lambda *arguments: _fused_backward(floyd_attention_grad, *arguments),
            ("query", "key1", "value1", "key2", "value2", "mask"),
            lambda arguments: _keeping_float32(floyd_attention, arguments),
            tuple(_STATISTICS),
        ),
    )
)
_FLOYD_GRADIENTS = {
    "grad_query": lambda query: empty_like(query),
    "grad_key1": lambda key1: empty_like(key1),
    "grad_value1": lambda value1: empty_like(value1),
    "grad_key2": lambda key2: empty_like(key2),
    "grad_value2": lambda value2: empty_like(value2),
}
floyd_attention_grad: Callable[..., Any] = keyword_function(
    Form("floyd_attention_grad", _FLOYD_GRADIENTS, without=["grad_mask"]),
    Form(
        "floyd_attention_grad.with_mask",
        {**_FLOYD_GRADIENTS, "grad_mask": _grad_mask},
        extra=[_WITH_GRAD_MASK],
    ),
)

_DENSE_GRADIENT = Gradient(
    lambda *arguments: _fused_backward(attention_grad, *arguments),
    ("query", "key", "value", "mask", "sinks"),
    lambda arguments: _keeping_float32(attention, arguments),
    tuple(_STATISTICS),
)
_ADDED_TO_DENSE = ["top_left", "lookahead", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "dropout", "seed"]
attention: Callable[..., Any] = keyword_function(
    Form(
        "attention",
        {"out": _dense_out, "lse": _for_each_row, **_STATISTICS},
        extra=[_IN_FLOAT32, _LIKE_QUERY],
        added=["like_query", *_ADDED_TO_DENSE],
        gradient=_DENSE_GRADIENT,
    )
)
# Most calls want only the output, and need no statistics unless they are differentiated.
attention_output = keyword_function(
    Form(
        "attention.output",
        {"out": lambda query, value, like_query: _dense_out(query, value, False, like_query)},
        without=["lse", *_STATISTICS],
        extra=[_LIKE_QUERY],
        gradient=_DENSE_GRADIENT,
    )
)


def _dense_gradient_form(name: str, *, sinks: bool = False, mask: bool = False) -> Form:
    results: dict[str, Callable[..., AnyArray]] = {
        "grad_query": lambda query, in_float32: _like(query, in_float32),
        "grad_key": lambda key, in_float32: _like(key, in_float32),
        "grad_value": lambda value, in_float32: _like(value, in_float32),
    }
    without = ["lse"]  # the gradient uses the forward's two statistics instead
    if sinks:
        results["grad_sinks"] = lambda sinks, in_float32: _like(sinks, in_float32)
    else:
        without += ["sinks", "grad_sinks"]
    if mask:
        results["grad_mask"] = _grad_mask
    else:
        without += ["grad_mask"]
    extra = [_IN_FLOAT32, _WITH_GRAD_MASK] if mask else [_IN_FLOAT32]
    return Form(name, results, without=without, extra=extra, added=_ADDED_TO_DENSE)


attention_grad: Callable[..., Any] = keyword_function(
    _dense_gradient_form("attention_grad"),
    _dense_gradient_form("attention_grad.with_sinks", sinks=True),
    _dense_gradient_form("attention_grad.with_mask", mask=True),
    _dense_gradient_form("attention_grad.with_sinks_and_mask", sinks=True, mask=True),
)

MERGE_ATTENTION = [
    Form(
        "merge_attention",
        {"out": lambda out_a: empty_like(out_a), "lse": _merged_lse},
        gradient=Gradient(_merge_backward, ("out_a", "lse_a", "out_b", "lse_b")),
    ),
    Form("merge_attention_out", {"lse": _merged_lse}),
]
ring_attention_update = keyword_function(
    Form(
        "ring_attention_update",
        {
            "out": lambda prev_out: empty_like(prev_out),
            "softmax_max": lambda prev_max: empty_like(prev_max),
            "softmax_sum": lambda prev_sum: empty_like(prev_sum),
        },
    )
)
