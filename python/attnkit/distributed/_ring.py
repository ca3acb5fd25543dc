"""Ring attention: queries stay where they are, and each rank's keys and values go once round the ring."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch

from attnkit._arrays import autocast
from attnkit._ops import training_operators as operators
from attnkit._ops.torch_library import without_gradient
from attnkit._ops.training import attention, merge_attention
from attnkit.distributed._packing import Packing
from attnkit.distributed._ranks import Group, Ranks, Relay, describe
from attnkit.distributed._steps import BatchedSteps, PackedSteps, Step, Steps

_Visit = tuple[Step, dict[str, Any]]  # a step, and its arguments for attention other than the queries'


class _Call(NamedTuple):
    ranks: Ranks
    steps: Steps
    scale: float | None


class _Round:
    """One trip of the shards round the ring. Making it takes the messages' memory, and sends nothing."""

    def __init__(self, call: _Call, key: torch.Tensor, value: torch.Tensor, *, with_gradients: bool) -> None:
        self._call, self._channels = call, (key.shape[-1], value.shape[-1])
        shape = (*call.steps.message_shape, sum(self._channels))
        self._shards = Relay(call.ranks, key.new_zeros(shape))
        for room, own in zip(self._split(self._shards.held()[: len(key)]), (key, value), strict=True):
            room.copy_(own.detach())
        self._sums = Relay(call.ranks, key.new_zeros(shape, dtype=torch.float32)) if with_gradients else None

    def gradient_sums(self, keys: tuple[slice, ...]) -> Sequence[torch.Tensor]:
        """The sums for the visiting keys and values, or after the round for this rank's own.

        They follow their shard one step behind, in fp32.
        """
        assert self._sums
        return self._split(self._sums.held()[keys])

    @contextlib.contextmanager
    def visits(self) -> Iterator[Iterator[_Visit]]:
        """If the block fails, this rank still passes every message on, and then all the ranks raise."""
        with self._call.ranks.agreement():
            visits = self._circulate()
            try:
                yield (self._visit(*visit) for visit in visits)
            except Exception:
                for _ in visits:
                    pass
                raise

    def _circulate(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields each shard's owner and message. While the caller works on one, the next is on its way."""
        ranks = self._call.ranks
        for distance in range(ranks.size):
            message = self._shards.held()
            if distance + 1 < ranks.size:
                self._shards.pass_on()
            yield (ranks.rank - distance) % ranks.size, message
            if self._sums:
                self._sums.pass_on()
        if self._sums:
            self._sums.held()

    def _visit(self, owner: int, message: torch.Tensor) -> _Visit:
        step = self._call.steps.at(owner)
        key, value = self._split(message[step.keys])
        return step, {"key": key, "value": value, "scale": self._call.scale, **step.options}

    def _split(self, message: torch.Tensor) -> Sequence[torch.Tensor]:
        parts: Sequence[torch.Tensor] = message.split(self._channels, -1)
        return parts


@torch.no_grad()
def _gradients(ctx: Any, grad_out: torch.Tensor) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
    """Returns the gradients, and the operands that they belong to."""
    call: _Call = ctx.call
    with call.ranks.agreement() as claims:
        claims.append(f"the gradient of call {call.ranks.call_number}")
        query, key, value, out, lse = ctx.saved_tensors
        trip = _Round(call, key, value, with_gradients=True)
    with trip.visits() as visits:
        # Beside a maximum that is the lse, the softmax's sum is 1.
        by_query = {"query": query, "out": out, "grad_out": grad_out}
        by_query |= {"softmax_max": lse, "softmax_sum": lse.new_ones(()).expand_as(lse)}
        grad_query: Any = None
        for step, arguments in visits:
            rows = {name: x[step.queries] for name, x in by_query.items()}
            parts = operators.attention_grad(**rows, **arguments, in_float32=True)
            if grad_query is None:
                grad_query = parts.grad_query
            else:
                grad_query[step.queries].add_(parts.grad_query)
            grad_key, grad_value = trip.gradient_sums(step.keys)
            grad_key += parts.grad_key
            grad_value += parts.grad_value
            del parts
        sums = (grad_query, *trip.gradient_sums((slice(len(key)),)))
        gradients = [total.to(query.dtype) for total in sums]
    return gradients, (query, key, value)


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: _Call, trip: _Round
    ) -> torch.Tensor:
        with trip.visits() as visits:
            state: Any = None
            for step, arguments in visits:
                part = operators.attention(query=query[step.queries], **arguments, in_float32=True)
                if state is None:
                    state = part
                else:
                    rows, lse = state.out[step.queries], state.lse[step.queries]
                    _, lse[...] = merge_attention(rows, lse, part.out, part.lse, out=rows)
                del part
            out: torch.Tensor = state.out.to(query.dtype)
        # The gradients need the output unrounded: values with an offset would magnify its rounding.
        ctx.save_for_backward(query, key, value, state.out, state.lse)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, operands = _gradients(ctx, grad_out)
        if torch.is_grad_enabled():
            gradients = without_gradient("ring_attention_grad", gradients, (*operands, grad_out))
        return *gradients, None, None


def _batched_steps(ranks: Ranks, query: torch.Tensor, key: torch.Tensor, causal: bool) -> Steps:
    if causal and ranks.size > 1 and (query.shape[1] != key.shape[1] or key.shape[1] % 2):
        raise ValueError(
            f"the shard has {query.shape[1]} queries and {key.shape[1]} keys, "
            "but causal needs one even number of both, as shard cuts"
        )
    return BatchedSteps(ranks.rank, causal, key)


def _packed_steps(
    ranks: Ranks, query: torch.Tensor, key: torch.Tensor, causal: bool, queries: Packing, keys: Packing
) -> Steps:
    if queries.sequences != keys.sequences:
        raise ValueError(
            f"cu_seqlens_k lists {keys.sequences} sequences, but needs cu_seqlens_q's {queries.sequences}"
        )
    if causal and ranks.size > 1 and queries.values != keys.values:
        raise ValueError("cu_seqlens_q and cu_seqlens_k differ, but causal needs them equal")
    queries.check_shard("query", query, ranks.rank)
    keys.check_shard("key", key, ranks.rank)
    return PackedSteps(ranks.rank, causal, key, queries, keys)


def _check_operands(operands: Sequence[torch.Tensor], packed: bool, **options: Any) -> None:
    """A call with no queries checks the arguments and computes nothing."""
    query, key, value = operands
    if packed:
        query = query[:0] if query.ndim == 3 else query
        ends = torch.arange(2, device=query.device)
        options |= {"cu_seqlens_q": ends * 0, "cu_seqlens_k": ends * (len(key) if key.ndim else 0)}
    elif query.ndim == 4:
        query = query[:, :0]
    operators.attention(query=query, key=key, value=value, **options)


def _ring_attention(
    ranks: Ranks, operands: Sequence[torch.Tensor], causal: bool, scale: float | None, starts: dict[str, Any]
) -> torch.Tensor:
    packed = any(x is not None for x in starts.values())
    with ranks.agreement() as claims:
        query, key, value = operands = autocast(*operands)
        for name, x in zip(("query", "key", "value"), operands, strict=True):
            claims.append(describe(name, x, packed=packed))
        claims.append(ranks.check_device("key", key, relayed=True))
        _check_operands(operands, packed, causal=causal, scale=scale)
        causal, scale = bool(causal), None if scale is None else float(scale)
        tracked = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
        claims.append(f"causal={causal}, scale={scale}, gradients={tracked}")
        if packed:
            packings = [Packing(name, x, ranks.size, key.device) for name, x in starts.items()]
            claims += [f"{packing.name}={packing.values}" for packing in packings]
            steps = _packed_steps(ranks, query, key, causal, *packings)
        else:
            steps = _batched_steps(ranks, query, key, causal)
        call = _Call(ranks, steps, scale)
        trip = _Round(call, key, value, with_gradients=False) if ranks.size > 1 else None
    if trip:
        return cast(torch.Tensor, _RingAttention.apply(query, key, value, call, trip))
    starts = {name: x.to(key.device) for name, x in starts.items() if packed}
    return cast(torch.Tensor, attention(query, key, value, causal=causal, scale=scale, **starts))


def ring_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    group: Group = None,
) -> torch.Tensor:
    """:func:`attnkit.attention` over whole sequences, from and to the shards that :func:`shard` cuts.

    Args:
        cu_seqlens_q, cu_seqlens_k: [B + 1] each, for packed sequences. They are what :func:`shard` was given:
            the cumulative lengths of the whole sequences. Under ``causal`` they are equal.
    """
    ranks = Ranks("ring_attention", group)
    starts = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return ranks.uncompiled(_ring_attention)(ranks, (query, key, value), causal, scale, starts)
