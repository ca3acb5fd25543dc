"""Context-parallel decode: each rank attends over its shard of a KV sequence, and the results are merged."""

import contextlib
from typing import Any

import torch

import attnkit
from attnkit._arrays import as_array
from attnkit._ops.torch_library import without_gradient
from attnkit.distributed._ranks import Group, Ranks, describe, value_of

# A test checks that each of paged_attention's options is listed here. All ranks have to agree on the shared
# ones, of which some depend on a query's position in the whole sequence. The others describe a rank's own
# shard, except that the first rank's `sinks` and `query_scale` serve for all.
_POSITIONAL_OPTIONS = ("window", "alibi_slopes")
_SHARED_OPTIONS = ("scale", "causal", "lookahead", "softcap", "sequence_scale", *_POSITIONAL_OPTIONS)
_RANKS_OWN_OPTIONS = (
    *("query_lens", "query_positions", "max_context_len", "mask", "sinks", "slot_bias", "out_dtype", "plan"),
    *("key_scale", "key_zero", "value_scale", "value_zero", "query_scale", "probability_scale"),
    "share_prefixes",
)


def _check_out(out: torch.Tensor, part: torch.Tensor) -> None:
    if describe("out", out) != describe("out", part):
        raise ValueError(f"it got {describe('out', out)}, but needs {describe('out', part)}")
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is expanded, but needs memory of its own for each element")


def _positions(lengths: torch.Tensor, query_lens: torch.Tensor | None, tokens: int) -> torch.Tensor | None:
    """Each query's position in this rank's shard, given each sequence's length from that shard onward."""
    counts = torch.ones_like(lengths) if query_lens is None else query_lens.long()
    if counts.shape != lengths.shape or counts.sum() != tokens or (counts < 0).any():
        return None  # paged_attention words the error
    return (lengths - counts.cumsum(0)).repeat_interleave(counts) + torch.arange(
        tokens, device=lengths.device
    )


def _needs_positions(options: dict[str, Any]) -> bool:
    """Whether positions matter. They do not for a single new token with no window or ALiBi."""
    hides_later_keys = options["causal"] or options.get("lookahead") is not None
    uses = [*_POSITIONAL_OPTIONS, *(["query_lens"] if hides_later_keys else [])]
    return options.get("query_positions") is None and any(options.get(name) is not None for name in uses)


def _share_query(ranks: Ranks, query: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """Returns the first rank's query, and puts what belongs to it in the other ranks' options."""
    if ranks.rank > 0:
        options["sinks"] = None  # the merged softmax has to count them once
    if ranks.size > 1 and query.dtype == torch.int8:
        scale = query.new_zeros(query.shape[:2], dtype=torch.float32)
        if ranks.rank == 0:
            with contextlib.suppress(RuntimeError, TypeError):  # paged_attention words the error
                scale.copy_(as_array(query, options.get("query_scale")))
            ranks.from_first(scale)
        else:
            options["query_scale"] = ranks.from_first(scale)
    return ranks.from_first(query)


def context_parallel_decode(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    context_lens: torch.Tensor,
    *,
    group: Group = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    **options: Any,
) -> Any:
    """:func:`attnkit.paged_attention` over KV sequences of which each rank holds a shard, or nothing.

    The arguments describe this rank's shard. The query, its scale and the sinks are the first rank's, and
    every rank gets the same result. Unless ``query_positions`` says otherwise, the shards follow one another
    in the order of the ranks, and the new tokens end the whole sequence.
    """
    ranks = Ranks("context_parallel_decode", group)
    shard = {
        "key_cache": key_cache,
        "value_cache": value_cache,
        "block_tables": block_tables,
        "context_lens": context_lens,
    }
    arguments = [query, *shard.values(), *options.values()]
    tracked = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments)
    results = ranks.uncompiled(_decode)(ranks, query, shard, out, options, tracked)
    results = without_gradient(ranks.operator, results, arguments) if tracked else results
    out, lse = results
    return (out, lse) if return_lse else out


@torch.no_grad()
def _decode(
    ranks: Ranks,
    query: torch.Tensor,
    shard: dict[str, Any],
    out: torch.Tensor | None,
    options: dict[str, Any],
    tracked: bool,
) -> list[torch.Tensor]:
    context_lens = shard["context_lens"]
    options.setdefault("causal", True)
    with ranks.agreement() as claims:
        derives_positions = ranks.size > 1 and _needs_positions(options)
        claims += [describe("query", query), describe("context_lens", context_lens)]
        claims += [ranks.check_device("query", query), ranks.check_device("context_lens", context_lens)]
        claims.append(f"positions derived={derives_positions}")
        if derives_positions and context_lens.ndim != 1:
            raise ValueError(
                "query_positions is missing, but these options need it with a KV sequence per head"
            )
    query = _share_query(ranks, query, options)
    onward = ranks.gather(context_lens.long())[ranks.rank :].sum(0) if derives_positions else None

    with ranks.agreement() as claims:
        query_lens = options.get("query_lens")
        if query_lens is not None:
            claims.append(f"{describe('query_lens', query_lens)} {value_of(query_lens)}")
        if onward is not None and query.ndim == 3:
            options["query_positions"] = _positions(onward, query_lens, len(query))
        part, lse = attnkit.paged_attention(query, **shard, **options, return_lse=True)
        claims.append(describe("out", part))
        claims += [f"{name}={value_of(options.get(name))}" for name in _SHARED_OPTIONS]
        if out is not None:
            _check_out(out, part)
            if tracked:
                raise ValueError("out is given, but needs torch.no_grad() as a tensor requires grad")
        message = torch.cat([part.float(), lse[..., None]], -1)

    first, *others = ranks.gather(message)
    merged, lse = first[..., :-1], first[..., -1].contiguous()
    for other in others:
        merged, lse = attnkit.merge_attention(merged, lse, other[..., :-1], other[..., -1], out=merged)
    return [(part if out is None else out).copy_(merged), lse]
