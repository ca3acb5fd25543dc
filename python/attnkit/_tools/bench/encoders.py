"""The workloads of programs that call SDPA: encoders, vision models, and training on packed documents."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnkit
from attnkit import reference
from attnkit._tools.bench.training import Tensors, step
from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance


def _projections(s: Shape, queries: int) -> list[torch.Tensor]:
    """The query, key, value and output's gradient as models hand them over: [B, L, H, D], transposed."""
    sizes = (queries, s.heads), (s.length, s.kv_heads), (s.length, s.kv_heads), (queries, s.heads)
    return [s.random(s.batch, tokens, heads, s.head_size).transpose(1, 2) for tokens, heads in sizes]


def _error(
    results: Tensors, tensors: Tensors, mask: torch.Tensor | None = None, causal: bool = False
) -> float:
    """The error of the output and any gradients, in the last KV head of the first and the last sequence."""
    query, key = tensors[:2]
    group = query.shape[1] // key.shape[1]
    # A key's gradient needs every query. The output alone is checked in about 64 of them.
    rows = slice(None, None, max(query.shape[2] // 64, 1) if len(results) == 1 else 1)

    def sample(x: torch.Tensor, by_query: bool = True) -> torch.Tensor:
        return x[[0, -1], -group:, rows] if by_query else x[[0, -1], -1:]

    def exact(*operands: torch.Tensor) -> torch.Tensor:
        options: dict[str, Any] = {"mask": None if mask is None else sample(mask), "causal": causal}
        out: torch.Tensor = reference.attention(*(x.transpose(1, 2) for x in operands), **options)
        return out.transpose(1, 2)

    *operands, grad_out = (sample(x, index in (0, 3)).double() for index, x in enumerate(tensors))
    wanted = step(exact, operands, grad_out) if len(results) > 1 else [exact(*operands)]
    pairs = enumerate(zip(results, wanted, strict=True))
    return max(relative_error(sample(result, index < 2), value) for index, (result, value) in pairs)


def padding(s: Shape) -> torch.Tensor:
    """Leaves each sequence from a quarter of its keys to all of them."""
    lengths = torch.randint(max(s.length // 4, 1), s.length + 1, (s.batch, 1, 1, 1))
    return torch.arange(s.length) < lengths


def bias_for_each_head(s: Shape) -> torch.Tensor:
    return s.random(1, s.heads, s.queries, s.length)


def encoder(
    s: Shape, make_mask: Callable[[Shape], torch.Tensor] | None = None, *, train: bool = False
) -> Trial:
    *operands, grad_out = tensors = _projections(s, s.queries)
    mask = make_mask(s) if make_mask else None
    is_padded = mask is not None and mask.dtype == torch.bool
    keys = int(mask.sum()) if mask is not None and is_padded else s.batch * s.length

    def run(function: Callable[..., torch.Tensor]) -> Tensors:
        attend = functools.partial(function, attn_mask=mask, enable_gqa=s.heads != s.kv_heads)
        return step(attend, operands, grad_out) if train else [attend(*operands)]

    return Trial(
        ours=lambda: run(attnkit.scaled_dot_product_attention),
        baseline=lambda: run(sdpa),
        error=lambda: _error(run(attnkit.scaled_dot_product_attention), tensors, mask),
        tolerance=rounding_tolerance(grad_out.dtype),
        operand=grad_out,
        bytes_read=grad_out.nbytes + 2 * keys * s.kv_heads * s.head_size * grad_out.itemsize,
        operations=(14 if train else 4) * s.heads * s.head_size * s.queries * keys,
    )


def packed_step(s: Shape, *, by_mask: bool) -> Trial:
    """`batch` causal documents of `length` tokens in one sequence, beside our call on them as a batch."""
    tensors = _projections(s, s.length)
    *batch, grad_out = (x.transpose(1, 2) for x in tensors)
    *packed, packed_grad = (x.flatten(0, 1) for x in (*batch, grad_out))
    attend: Callable[..., torch.Tensor]
    if by_mask:
        documents = torch.arange(s.batch).repeat_interleave(s.length)
        mask = (documents[:, None] == documents).tril()[None, None]
        *packed, packed_grad = (x[None].transpose(1, 2) for x in (*packed, packed_grad))
        attend = functools.partial(attnkit.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    else:
        starts = torch.arange(s.batch + 1, dtype=torch.int32) * s.length
        attend = functools.partial(attnkit.attention, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts)
    ours = functools.partial(step, attend, packed, packed_grad)

    def as_batch(x: torch.Tensor) -> torch.Tensor:
        tokens = x[0].transpose(0, 1) if by_mask else x
        return tokens.reshape(s.batch, s.length, -1, s.head_size).transpose(1, 2)

    return Trial(
        ours=ours,
        baseline=functools.partial(step, functools.partial(attnkit.attention, causal=True), batch, grad_out),
        error=lambda: _error([as_batch(x) for x in ours()], tensors, causal=True),
        tolerance=rounding_tolerance(grad_out.dtype),
        operand=grad_out,
        operations=7 * grad_out.numel() * (s.length + 1),
    )
