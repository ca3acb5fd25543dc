"""Ring attention: queries stay where they are, and each rank's keys and values go once round the ring."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from attnkit._arrays import autocast
from attnkit._ops import training_operators as operators
from attnkit._ops.torch_library import without_gradient
from attnkit.distributed._ranks import Group, Ranks, describe, value_of

_KEYS_TAG, _GRADIENTS_TAG = 1, 2


class _Step(NamedTuple):
    """The rows of the queries that see any of a visiting shard, and the rows of that which they see."""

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
            keys = slice(half)  # a lower rank's chunks lie before and after both of ours
        elif causal and step > 0:
            queries = slice(half, None)  # a higher rank's lie between ours
        yield _Step(queries, keys, key[:, keys], value[:, keys], causal and step == 0)
        if following:
            visitor = following()
            key, value = visitor.split(sizes, -1)


@torch.no_grad()
def _gradients(
    tensors: Sequence[torch.Tensor], grad_out: torch.Tensor, causal: bool, scale: float | None, ranks: Ranks
) -> list[torch.Tensor]:
    """Each shard's gradients follow it round the ring in fp32, one step behind, and so arrive home."""
    query, key, value, out, lse = tensors
    sizes = (key.shape[-1], value.shape[-1])
    by_query = (query, out, lse, lse.new_ones(()).expand_as(lse), grad_out)
    grad_query: Any = None
    arriving: Any = lambda: lse.new_zeros(*key.shape[:-1], sum(sizes))  # noqa: E731
    for step in _steps(ranks, key, value, causal):
        rows, *saved = (x[:, step.queries] for x in by_query)
        options = (None, None, step.causal, scale, None, None)
        parts = operators.attention_grad(rows, step.key, step.value, *options, *saved, None, True)
        if grad_query is None:
            grad_query = parts[0]
        else:
            grad_query[:, step.queries] += parts[0]
        sums = arriving()
        for total, part in zip(sums[:, step.keys].split(sizes, -1), parts[1:], strict=True):
            total += part
        arriving = ranks.pass_on(sums, _GRADIENTS_TAG)
        del parts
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
            operands = (query[:, step.queries], step.key, step.value)
            # Only the first part is fp32, as it becomes the running state.
            part = operators.attention(*operands, None, None, step.causal, scale, None, None, not state)[::3]
            if state:
                rows = [x[:, step.queries] for x in state]
                operators.merge_attention_out(*rows, *part, *rows)
            state = state or part
            del part
        out: torch.Tensor = state[0].to(query.dtype)
        ctx.save_for_backward(query, key, value, out, state[1])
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
    with ranks.agreement() as facts:
        query, key, value = operands = autocast(query, key, value)
        facts += [describe(name, x) for name, x in zip(("query", "key", "value"), operands, strict=True)]
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        # With no queries the operator only checks.
        no_queries = query[:, :0] if query.ndim == 4 else query
        operators.attention(no_queries, key, value, None, None, causal, scale, None, None, False)
        facts.append(f"causal={bool(causal)}, scale={value_of(scale)}, gradients={tracked}")
        if causal and ranks.size > 1 and (query.shape[1] != key.shape[1] or key.shape[1] % 2):
            raise ValueError(
                f"the shard has {query.shape[1]} queries and {key.shape[1]} keys, "
                "but causal needs one even number of both, as shard cuts"
            )
    out: torch.Tensor = _RingAttention.apply(query, key, value, causal, scale, ranks)
    return out
