"""The training workloads. A step is a forward and a backward pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnkit
from attnkit import reference
from attnkit._tools.bench import baselines
from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance

Tensors = Sequence[torch.Tensor]


@torch.enable_grad()
def step(function: Callable[..., torch.Tensor], operands: Tensors, grad_out: torch.Tensor) -> Tensors:
    """The output, and each operand's gradient."""
    leaves = [operand.detach().requires_grad_() for operand in operands]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, grad_out.to(out.dtype))


def _einsum_floyd(*operands: torch.Tensor) -> torch.Tensor:
    query, key1, value1, key2, value2 = operands
    query = query * (2 * query.shape[-1]) ** -0.5
    scores = torch.einsum("bhnmd,bhnkd->bhnmk", query, key1) + torch.einsum("bhnmd,bhkmd->bhnmk", query, key2)
    weights = scores.softmax(-1)
    return torch.einsum("bhnmk,bhnkd->bhnmd", weights, value1) + torch.einsum(
        "bhnmk,bhkmd->bhnmd", weights, value2
    )


def _floyd_error(results: Tensors, operands: Tensors, grad_out: torch.Tensor) -> float:
    """The error in the last head, over the results that depend only on its last n or only on its last m."""
    errors = []
    for axis, indices in (2, (1, 2)), (3, (3, 4)):

        def sample(x: torch.Tensor, cut: bool = True, axis: int = axis) -> torch.Tensor:
            return x[-1:, -1:].narrow(axis, -1, 1) if cut else x[-1:, -1:]

        inputs = [sample(x, index in (0, *indices)).double() for index, x in enumerate(operands)]
        exact = step(reference.floyd_attention, inputs, sample(grad_out))
        checked = (0, 1, *(index + 1 for index in indices))[: len(results)]
        errors += [relative_error(sample(results[index]), exact[index]) for index in checked]
    return max(errors)


def floyd(s: Shape, *, train: bool, with_baseline: bool = True) -> Trial:
    """`length` is N, M and K."""
    *operands, grad_out = (s.random(s.batch, s.heads, s.length, s.length, s.head_size) for _ in range(6))

    def run(function: Callable[..., torch.Tensor]) -> Tensors:
        return step(function, operands, grad_out) if train else [function(*operands)]

    baseline = functools.partial(run, _einsum_floyd)
    return Trial(
        ours=lambda: run(attnkit.floyd_attention),
        baseline=baseline if with_baseline else None,
        libraries=baselines.compiled(baseline) if with_baseline else {},
        error=lambda: _floyd_error(run(attnkit.floyd_attention), operands, grad_out),
        tolerance=rounding_tolerance(grad_out.dtype),
        operand=grad_out,
        bytes_read=5 * grad_out.nbytes,
        operations=2 * (14 if train else 4) * grad_out.numel() * s.length,
        held_bytes=(6 if train else 5) * grad_out.nbytes,
    )


def dense_step(s: Shape) -> Trial:
    query, grad_out = (s.random(s.batch, s.length, s.heads, s.head_size) for _ in range(2))
    operands = [query, *(s.random(s.batch, s.length, s.kv_heads, s.head_size) for _ in range(2))]
    *head_major, head_major_grad = (x.transpose(1, 2).contiguous() for x in (*operands, grad_out))
    ours = functools.partial(step, functools.partial(attnkit.attention, causal=True), operands, grad_out)

    def error() -> float:
        """The error in the last 64 tokens, whose keys no other query sees."""
        inputs = [query[-1:, -64:].double(), *(x[-1:].double() for x in operands[1:])]
        exact = step(functools.partial(reference.attention, causal=True), inputs, grad_out[-1:, -64:])
        return max(relative_error(x[-1:, -64:], y[:, -64:]) for x, y in zip(ours(), exact, strict=True))

    return Trial(
        ours=ours,
        baseline=lambda: step(
            functools.partial(sdpa, is_causal=True, enable_gqa=True), head_major, head_major_grad
        ),
        error=error,
        tolerance=rounding_tolerance(query.dtype),
        operand=query,
        operations=7 * query.numel() * (s.length + 1),
    )


def dropout_step(s: Shape) -> Trial:
    """dense_step with a tenth of the weights dropped, beside the same call without."""
    heads = s.heads, s.kv_heads, s.kv_heads, s.heads
    *operands, grad_out = (s.random(s.batch, s.length, count, s.head_size) for count in heads)
    options: dict[str, Any] = {"causal": True, "dropout": 0.1, "seed": torch.tensor(1)}
    attend = functools.partial(attnkit.attention, **options)

    def error() -> float:
        """The error in the first 256 tokens, which drop the same weights without the rest.

        The other tokens get no gradient here, as they would add to these keys'.
        """
        early = torch.zeros_like(grad_out)
        early[:1, :256] = grad_out[:1, :256]
        inputs = [x[:1, :256].double() for x in operands]
        exact = step(functools.partial(reference.attention, **options), inputs, early[:1, :256])
        results = step(attend, operands, early)
        return max(relative_error(x[:1, :256], y) for x, y in zip(results, exact, strict=True))

    return Trial(
        ours=functools.partial(step, attend, operands, grad_out),
        baseline=functools.partial(
            step, functools.partial(attnkit.attention, causal=True), operands, grad_out
        ),
        error=error,
        tolerance=rounding_tolerance(grad_out.dtype),
        operand=grad_out,
        operations=7 * grad_out.numel() * (s.length + 1),
    )


def merge(s: Shape) -> Trial:
    first, second, out = (s.random(s.batch * s.length, s.heads, s.head_size) for _ in range(3))
    first_lse, second_lse = torch.randn(2, *out.shape[:2])
    states = (first, first_lse, second, second_lse)
    weight = (second_lse - first_lse).sigmoid()[..., None].to(out.dtype)
    ours = functools.partial(attnkit.merge_attention, *states, out=out)

    def error() -> float:
        exact = reference.merge_attention(*(x[::61] for x in states))
        return max(relative_error(x[::61], y) for x, y in zip(ours(), exact, strict=True))

    def baseline() -> object:
        return torch.lerp(first, second, weight, out=out)

    return Trial(
        ours=ours,
        baseline=baseline,
        libraries=baselines.compiled(baseline),
        error=error,
        tolerance=rounding_tolerance(out.dtype),
        operand=out,
        bytes_read=3 * out.nbytes,
    )
