"""What ``torch.vmap`` does with each operator that writes none of its arguments.

A *sample* is one index of the axis that is mapped over. Where the samples can join the operator's own batch,
they take one call. Otherwise each takes its own.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnkit._ops.leading_axes import fold, is_cheaper_in_slices, with_rank
from attnkit._ops.tables import Named, Schema

# For each operator whose operands start with a batch axis, the axes that its mask broadcasts to.
_MASK_RANKS = {"attention": 4, "attention_grad": 4, "floyd_attention": 5, "floyd_attention_grad": 5}


def vmap_rule(schema: Schema, op: Any, allocate: Callable[..., Any]) -> Callable[..., Any]:
    def as_list(results: Any) -> Sequence[torch.Tensor]:
        return [results] if isinstance(results, torch.Tensor) else results

    def call(arguments: Named) -> Sequence[torch.Tensor]:
        return as_list(op(*arguments.values()))

    def rule(info: Any, axes: Sequence[int | None], *values: Any) -> tuple[Any, Any]:
        count, arguments = info.batch_size, schema.named(values)
        places = zip(arguments, axes, strict=False)
        mapped = {name: arguments[name].movedim(axis, 0) for name, axis in places if axis is not None}
        results: Sequence[torch.Tensor] | None = None
        if schema.operator == "merge_attention":  # it takes any leading axes
            results = call(
                {name: mapped.get(name, x.expand(count, *x.shape)) for name, x in arguments.items()}
            )
        elif schema.operator in _MASK_RANKS:
            results = _in_one_batch(schema, call, arguments, mapped, count)
        if results is None and count == 0:
            sample = arguments | {name: x.new_empty(x.shape[1:]) for name, x in mapped.items()}
            results = [x.new_empty(0, *x.shape) for x in as_list(allocate(*sample.values()))]
        if results is None:
            samples = zip(*(x.unbind() for x in mapped.values()), strict=True)
            parts = [call(arguments | dict(zip(mapped, sample, strict=True))) for sample in samples]
            results = [torch.stack(part) for part in zip(*parts, strict=True)]
        return (results[0], 0) if len(results) == 1 else (tuple(results), (0,) * len(results))

    return rule


def _in_one_batch(
    schema: Schema,
    call: Callable[[Named], Sequence[torch.Tensor]],
    arguments: Named,
    mapped: Named,
    count: int,
) -> list[torch.Tensor] | None:
    """The results, or None if one batch would compute something else or cost more."""
    # Dropout numbers the rows of a call, packed sequences have no batch axis, and a batch shares its sinks.
    if arguments["dropout"] or any(
        arguments.get(name) is not None for name in ("cu_seqlens_q", "cu_seqlens_k")
    ):
        return None
    if mapped.keys() & {"sinks", "seed"} or "grad_sinks" in schema.results:
        return None
    samples = {
        name: mapped.get(name, x[None])
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and name not in ("sinks", "seed")
    }
    ranks = {"mask": _MASK_RANKS[schema.operator], "alibi_slopes": 2}
    padded = {
        name: with_rank(x.movedim(0, -1), ranks.get(name, 1) + 1).movedim(-1, 0)
        for name, x in samples.items()
    }
    batch = padded["query"].shape[1]
    for name, x in padded.items():
        if name in ranks and x.ndim != ranks[name] + 1:
            return None  # a sample's own call says what is wrong
        # One batch would give a shared mask a gradient for each sequence.
        may_be_shared = name in ranks and f"grad_{name}" not in schema.results
        if x.shape[1] != batch and not (may_be_shared and x.shape[1] == 1):
            return None
    if "mask" in padded and "grad_mask" not in schema.results and padded["mask"].shape[:2] == (1, 1):
        arguments = arguments | {"mask": padded.pop("mask")[0]}
    if is_cheaper_in_slices(padded.values(), (count, batch)):
        return None
    results = call(arguments | {name: fold(x, (count, batch)) for name, x in padded.items()})
    return [
        x.reshape(count, *samples["mask"].shape[1:])
        if name == "grad_mask"
        else x.unflatten(0, (count, batch))
        for name, x in zip(schema.results, results, strict=True)
    ]
