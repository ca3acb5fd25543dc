"""The workloads that write to a cache: `length` tokens, from views of one fused projection."""

import functools
from typing import Any

import torch

import attnkit
from attnkit import reference
from attnkit._tools.bench import baselines
from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance


def _projection(s: Shape) -> tuple[torch.Tensor, ...]:
    fused = s.random(s.batch * s.length, s.heads + 2 * s.kv_heads, s.head_size)
    return tuple(fused.split([s.heads, s.kv_heads, s.kv_heads], 1))


def caches_and_slots(s: Shape, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    pages = 4 * -(-s.batch * s.length // s.page_size)
    slots = torch.randperm(pages)[:, None] * s.page_size + torch.arange(s.page_size)
    caches = torch.zeros(2, pages, s.page_size, s.kv_heads, s.head_size, dtype=dtype)
    return caches, slots.flatten()[: s.batch * s.length]


def write(s: Shape) -> Trial:
    _, key, value = _projection(s)
    caches, slots = caches_and_slots(s, key.dtype)
    baseline_keys, baseline_values = caches.flatten(1, 2).clone()
    ours = functools.partial(attnkit.write_kv_cache, key, value, caches[0], caches[1], slots)

    def baseline() -> None:
        baseline_keys.index_copy_(0, slots, key)
        baseline_values.index_copy_(0, slots, value)

    def error() -> float:
        ours()
        baseline()
        return relative_error(caches.flatten(1, 2), torch.stack([baseline_keys, baseline_values]).double())

    return Trial(ours, baseline, error, tolerance=0, libraries=baselines.compiled(baseline))


def _rope_in_pytorch(*inputs: torch.Tensor, key_scale: torch.Tensor, value_scale: torch.Tensor) -> object:
    query, key, value, cos, sin, key_cache, value_cache, slots = inputs

    def rotate(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    query, key = rotate(query), rotate(key)
    for rows, cache, scale in (key, key_cache, key_scale), (value, value_cache, value_scale):
        cache[slots] = (rows / scale).round().clamp(-128, 127).to(torch.int8)
    return query, key


def rope(s: Shape) -> Trial:
    if s.head_size % 2:
        raise ValueError("rope needs an even head size")
    query, key, value = _projection(s)
    angles = (torch.rand(len(query), s.head_size // 2) * 7).repeat(1, 2)
    inputs = (query, key, value, angles.cos().to(query.dtype), angles.sin().to(query.dtype))
    caches, slots = caches_and_slots(s, torch.int8)
    scales: dict[str, Any] = {f"{n}_scale": (torch.rand(key.shape[1:]) + 1) / 40 for n in ("key", "value")}
    ours = functools.partial(attnkit.rope_quant_kvcache, *inputs, caches[0], caches[1], slots, **scales)

    def error() -> float:
        wanted = torch.zeros_like(caches)
        exact = reference.rope_quant_kvcache(*inputs, wanted[0], wanted[1], slots, **scales)
        errors = [relative_error(*pair) for pair in zip(ours(), exact, strict=True)]
        # A code may fall on the other side of a tie.
        return max(errors) if (caches.int() - wanted).abs().max() <= 1 else torch.inf

    baseline_caches = [cache.flatten(0, 1).clone() for cache in caches]
    baseline = functools.partial(_rope_in_pytorch, *inputs, *baseline_caches, slots, **scales)
    return Trial(
        ours, baseline, error, rounding_tolerance(query.dtype), libraries=baselines.compiled(baseline)
    )


def compress(s: Shape) -> Trial:
    """Each head merges all but the first and the last eighth of its tokens."""
    _, key, value = _projection(s)
    kept = s.length // 8
    stored = 2 * kept + 1
    caches = torch.zeros(2, s.batch * s.kv_heads, stored, 1, s.head_size, dtype=key.dtype)
    first_slots = torch.arange(s.batch * s.kv_heads).view(s.batch, -1) * stored
    indices = (
        first_slots,
        torch.full((s.batch,), s.length),
        torch.full_like(first_slots, s.length - 2 * kept),
    )
    starts = torch.full_like(first_slots, kept)
    ours = functools.partial(
        attnkit.compress_kv_cache, key, value, caches[0], caches[1], *indices, merge_starts=starts
    )
    baseline_caches = torch.zeros_like(caches)

    def baseline() -> None:
        for rows, cache in zip((key, value), baseline_caches, strict=True):
            by_head = rows.unflatten(0, (s.batch, -1)).transpose(1, 2)
            first, middle, last = by_head.split([kept, s.length - 2 * kept, kept], 2)
            torch.cat([first, middle.mean(2, True), last], 2, out=cache.view(s.batch, s.kv_heads, stored, -1))

    def error() -> float:
        ours()
        baseline()
        return relative_error(caches, baseline_caches.double())

    return Trial(ours, baseline, error, rounding_tolerance(key.dtype), libraries=baselines.compiled(baseline))
