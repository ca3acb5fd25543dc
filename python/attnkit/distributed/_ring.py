"""Ring attention: queries stay where they are, and each rank's keys and values go once round the ring."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from attnkit._arrays import autocast
from attnkit._ops import training_operators as operators
from attnkit._ops.torch_library import without_gradient
from attnkit._ops.training import merge_attention
from attnkit.distributed._ranks import Group, Ranks, describe, value_of

_KEYS_TAG, _GRADIENTS_TAG = 1, 2


class _Step(NamedTuple):
    """One step: the queries that see some of the visiting shard, and the keys that they see."""

    queries: slice
    keys: slice
    key: torch.Tensor
    value: torch.Tensor
    causal: bool


def _steps(ranks: Ranks, key: torch.Tensor, value: torch.Tensor, causal: bool) -> Iterator[_Step]:
    """While the caller works on one shard, the next is on its way."""
    visitor = torch.cat([key, value], -1) if ranks.size > 1 else key
    sizes, half = (key.shape[-1], value.shape[-1]), key.shape[1] // 2
    for step in range(ranks.size):
        following = ranks.pass_on(visitor, _KEYS_TAG) if step + 1 < ranks.size else None
        queries = keys = slice(None)
        if causal and 0 < step <= ranks.rank:
            keys = slice(half)  # a lower rank's first chunk lies before both of ours, and its second after
        elif causal and step > 0:
            queries = slice(half, None)  # a higher rank's chunks lie between our two
        yield _Step(queries, keys, key[:, keys], value[:, keys], causal and step == 0)
        if following:
            visitor = following()
            key, value = visitor.split(sizes, -1)


@torch.no_grad()
def _gradients(
    tensors: Sequence[torch.Tensor], grad_out: torch.Tensor, causal: bool, scale: float | None, ranks: Ranks
) -> list[torch.Tensor]:
    """A shard's gradients follow it round the ring in fp32, one step behind, and end on its own rank."""
    query, key, value, out, lse = tensors
    sizes = (key.shape[-1], value.shape[-1])
    # Beside a maximum that is the lse, the softmax's sum is 1.
    by_query = {"query": query, "out": out, "grad_out": grad_out}
    by_query |= {"softmax_max": lse, "softmax_sum": lse.new_ones(()).expand_as(lse)}
    grad_query: Any = None
    arriving: Any = lambda: lse.new_zeros(*key.shape[:-1], sum(sizes))  # noqa: E731
    for step in _steps(ranks, key, value, causal):
        rows = {name: x[:, step.queries] for name, x in by_query.items()}
        parts = operators.attention_grad(
            **rows, key=step.key, value=step.value, causal=step.causal, scale=scale, in_float32=True
        )
        if grad_query is None:
            grad_query = parts.grad_query
        else:
            grad_query[:, step.queries] += parts.grad_query
        sums = arriving()
        grad_key, grad_value = sums[:, step.keys].split(sizes, -1)
        grad_key += parts.grad_key
        grad_value += parts.grad_value
        arriving = ranks.pass_on(sums, _GRADIENTS_TAG)
        del parts, grad_key, grad_value
    gradients = (grad_query, *arriving().split(sizes, -1))
    return [gradient.to(query.dtype) for gradient in gradients]


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        causal: bool,
        scale: float | None,
        ranks: Ranks,
    ) -> torch.Tensor:
        state: Any = None
        for step in _steps(ranks, key, value, causal):
            # Only the first part is fp32, as it becomes the running state.
            part = operators.attention(
                query=query[:, step.queries],
                key=step.key,
                value=step.value,
                causal=step.causal,
                scale=scale,
                in_float32=state is None,
            )
            if state is None:
                state = part
            else:
                rows, lse = state.out[:, step.queries], state.lse[:, step.queries]
                _, lse[...] = merge_attention(rows, lse, part.out, part.lse, out=rows)
            del part
        out: torch.Tensor = state.out.to(query.dtype)
        ctx.save_for_backward(query, key, value, out, state.lse)
        ctx.options = causal, scale, ranks
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = _gradients(saved, grad_out, *ctx.options)
        if torch.is_grad_enabled():
            gradients = without_gradient("ring_attention_grad", gradients, (*saved[:3], grad_out))
        return *gradients, None, None, None


def ring_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    group: Group = None,
) -> torch.Tensor:
    """:func:`attnkit.attention` over the whole sequence, from and to the shards that :func:`shard` cuts."""
    ranks = Ranks("ring_attention", group)
    with ranks.agreement() as claims:
        query, key, value = operands = autocast(query, key, value)
        claims += [describe(name, x) for name, x in zip(("query", "key", "value"), operands, strict=True)]
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        # A call with no queries checks the arguments and computes nothing.
        no_queries = query[:, :0] if query.ndim == 4 else query
        operators.attention(query=no_queries, key=key, value=value, causal=causal, scale=scale)
        claims.append(f"causal={bool(causal)}, scale={value_of(scale)}, gradients={tracked}")
        if causal and ranks.size > 1 and (query.shape[1] != key.shape[1] or key.shape[1] % 2):
            raise ValueError(
                f"the shard has {query.shape[1]} queries and {key.shape[1]} keys, "
                "but causal needs one even number of both, as shard cuts"
            )
    out: torch.Tensor = _RingAttention.apply(query, key, value, causal, scale, ranks)
    return out
