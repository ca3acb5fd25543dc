"""The training operators' forms and gradients. The functions here take keywords and return named tuples."""

from attnkit._arrays import AnyArray, empty, empty_like, library_of
from attnkit._ops.forms import Form, Gradient, Named
from attnkit._ops.functions import keyword_function
from attnkit._ops.tables import flag

# Asks for dense attention's output or gradients in fp32, so that ring attention can add up its parts.
_IN_FLOAT32 = flag("in_float32")


def _for_each_row(query: AnyArray) -> AnyArray:
    return empty(query, query.shape[:-1], library_of(query).float32)


def _dense_out(query: AnyArray, value: AnyArray, in_float32: bool) -> AnyArray:
    dtype = library_of(query).float32 if in_float32 else None
    return empty(query, (*query.shape[:-1], *value.shape[-1:]), dtype)


def _dense_gradient(operand: AnyArray, in_float32: bool) -> AnyArray:
    return empty_like(operand, library_of(operand).float32 if in_float32 else None)


def _merged_lse(out_a: AnyArray) -> AnyArray:
    return _for_each_row(out_a)


def _floyd_backward(arguments: Named, results: Named, gradients: Named) -> Named:
    return dict(floyd_attention_grad(**arguments, **results, grad_out=gradients["out"])._asdict())


def _dense_backward(arguments: Named, results: Named, gradients: Named) -> Named:
    found = attention_grad(
        **arguments | {"in_float32": False},
        out=results["out"],
        softmax_max=results["softmax_max"],
        softmax_sum=results["softmax_sum"],
        grad_out=gradients["out"].to(arguments["query"].dtype),
        grad_lse=gradients["lse"],
    )
    return dict(found._asdict())


def _merge_backward(arguments: Named, results: Named, gradients: Named) -> Named:
    out_a, lse_a, out_b, lse_b = (arguments[name] for name in ("out_a", "lse_a", "out_b", "lse_b"))
    grad_out, grad_lse = gradients["out"].float(), gradients["lse"]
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

floyd_attention = keyword_function(
    Form(
        "floyd_attention",
        {"out": lambda query: empty_like(query), **_STATISTICS},
        gradient=Gradient(_floyd_backward, ("query", "key1", "value1", "key2", "value2"), tuple(_STATISTICS)),
    )
)
floyd_attention_grad = keyword_function(
    Form(
        "floyd_attention_grad",
        {
            "grad_query": lambda query: empty_like(query),
            "grad_key1": lambda key1: empty_like(key1),
            "grad_value1": lambda value1: empty_like(value1),
            "grad_key2": lambda key2: empty_like(key2),
            "grad_value2": lambda value2: empty_like(value2),
        },
        without=["grad_mask"],
    )
)

attention = keyword_function(
    Form(
        "attention",
        {"out": _dense_out, "lse": _for_each_row, **_STATISTICS},
        extra=[_IN_FLOAT32],
        gradient=Gradient(_dense_backward, ("query", "key", "value", "sinks"), tuple(_STATISTICS)),
    )
)
_DENSE_GRADIENTS = {
    "grad_query": lambda query, in_float32: _dense_gradient(query, in_float32),
    "grad_key": lambda key, in_float32: _dense_gradient(key, in_float32),
    "grad_value": lambda value, in_float32: _dense_gradient(value, in_float32),
}
# The gradient uses the forward's two statistics, and not its lse.
attention_grad = keyword_function(
    Form("attention_grad", _DENSE_GRADIENTS, without=["lse", "sinks", "grad_sinks", "grad_mask"], extra=[_IN_FLOAT32]),
    Form(
        "attention_grad.with_sinks",
        {**_DENSE_GRADIENTS, "grad_sinks": lambda sinks, in_float32: _dense_gradient(sinks, in_float32)},
        without=["lse", "grad_mask"],
        extra=[_IN_FLOAT32],
    ),
)

MERGE_ATTENTION = [
    Form(
        "merge_attention",
        {"out": lambda out_a: empty_like(out_a), "lse": _merged_lse},
        gradient=Gradient(_merge_backward, ("out_a", "lse_a", "out_b", "lse_b"), needs_results=False),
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
