"""The data of a paged attention call, and the same data as a baseline wants it: contiguous, its best case."""

from collections.abc import Callable
from typing import Any

import torch

from attnkit._tools.bench.workload import Shape

Call = dict[str, Any]
# A call to time, and a function that takes its result to our layout.
Form = tuple[Callable[[], Any], Callable[[Any], torch.Tensor]]


def paged_call(s: Shape, latent_size: int = 0) -> Call:
    """The arguments of a call with this shape, whose pages lie in a random order."""
    width = -(-s.length // s.page_size)
    keys = s.random(s.batch * width, s.page_size, s.kv_heads, s.head_size)
    call = {
        "query": s.random(s.batch * s.queries, s.heads, s.head_size) * 2,
        "key_cache": keys,
        "value_cache": keys[..., :latent_size] if latent_size else s.random(*keys.shape),
        "block_tables": torch.randperm(len(keys), dtype=torch.int32).view(s.batch, width),
        "context_lens": torch.full((s.batch,), s.length, dtype=torch.int32),
    }
    return call | {"query_lens": torch.full((s.batch,), s.queries)} if s.queries > 1 else call


def ragged_call(s: Shape) -> Call:
    """The lengths fall by equal factors, from the shape's to a sixteenth of it."""
    call = paged_call(s)
    call["context_lens"] = (s.length * torch.logspace(0, -4, s.batch, base=2)).ceil().int()
    call["query_lens"] = call["context_lens"].clamp(max=s.queries)
    call["query"] = call["query"][: call["query_lens"].sum()]
    return call


def query_lens(call: Call) -> torch.Tensor:
    return call.get("query_lens", torch.ones_like(call["context_lens"])).long()  # type: ignore[no-any-return]


def contiguous(call: Call, cache: str) -> torch.Tensor:
    """A copy of a cache's sequences as [B, Hkv, the longest length, D]."""
    rows: torch.Tensor = call[cache][call["block_tables"]].flatten(1, 2)
    return rows[:, : call["context_lens"].max()].transpose(1, 2).contiguous()


def uniform_parts(call: Call) -> list[Call]:
    """The call itself, or one for each sequence if their lengths differ."""
    if len(call["context_lens"].unique()) == 1:
        return [call]
    sequences = ("block_tables", "context_lens", "query_lens")
    return [
        call | {"query": query} | {name: call[name][index : index + 1] for name in sequences}
        for index, query in enumerate(call["query"].split(query_lens(call).tolist()))
    ]


def part_by_part(form: Callable[[Call], Form], call: Call) -> Form:
    """Runs a ragged batch one sequence at a time, which is faster than padding it."""
    forms = [form(part) for part in uniform_parts(call)]
    if len(forms) == 1:
        return forms[0]
    return (
        lambda: [run() for run, _ in forms],
        lambda results: torch.cat([as_rows(x) for (_, as_rows), x in zip(forms, results, strict=True)]),
    )


def folded_query(call: Call) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each group's heads as rows of their KV head, and the causal mask of those rows if they need one."""
    query = call["query"].unflatten(0, (len(call["context_lens"]), -1))
    query = query.unflatten(2, (call["key_cache"].shape[2], -1)).transpose(1, 2)
    queries, group = query.shape[2:4]
    keys = torch.arange(call["context_lens"][0], device=query.device)
    mask = keys <= keys[-queries:].repeat_interleave(group)[:, None] if queries > 1 else None
    return query.flatten(2, 3).contiguous(), mask


def dense_form(attend: Callable[..., torch.Tensor], call: Call) -> Form:
    """Adapts ``attend(query, key, value, mask, causal)``, such as SDPA, to a paged call.

    A whole prompt is passed as it is. Any other query is folded, as by ``folded_query``.
    """

    def uniform(part: Call) -> Form:
        keys, values = contiguous(part, "key_cache"), contiguous(part, "value_cache")
        queries = len(part["query"]) // len(keys)
        causal = queries == keys.shape[2]
        if causal:
            query, mask = part["query"].unflatten(0, (len(keys), -1)).transpose(1, 2).contiguous(), None
        else:
            query, mask = folded_query(part)

        def as_rows(out: torch.Tensor) -> torch.Tensor:
            return torch.unflatten(out, 2, (queries, -1)).transpose(1, 2).flatten(2).flatten(0, 1)

        return lambda: attend(query, keys, values, mask, causal), as_rows

    return part_by_part(uniform, call)
