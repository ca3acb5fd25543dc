"""Holds every slot of a cache to what a write has to leave there."""

import math

import torch
from drawing import same_bits
from error_bounds import U, assert_within, code_bound, mean_bound, rope_bound
from write_cases import WRITTEN

from attnkit import reference


def with_own_caches(call):
    return {name: x.clone() if name in WRITTEN and torch.is_tensor(x) else x for name, x in call.items()}


def placed(rows, call, pool):
    """An fp64 cache that holds the rows [T, Hkv, X] where the call sends them, and NaN elsewhere."""
    cache = torch.full((*pool, rows.shape[2]), math.nan, dtype=torch.float64)
    if "slots" in call:
        reference.write_kv_cache(rows, None, cache, None, call["slots"])
    else:
        indices = (call[name] for name in ("first_slots", "sequence_lens", "windows"))
        reference.compress_kv_cache(rows, None, cache, None, *indices, merge_starts=call.get("merge_starts"))
    return cache


def holds_a_mean(call, pool):
    marks = torch.zeros(pool[0] * pool[1], pool[2], 1, dtype=torch.bool)
    if (starts := call.get("merge_starts")) is not None:
        merges = (starts >= 0) & (call["first_slots"] >= 0) & (call["windows"] > 1)
        marks[(call["first_slots"] + starts)[merges], merges.nonzero()[:, 1] % pool[2]] = True
    return marks.unflatten(0, pool[:2])


def assert_cache_written(before, after, name, label):
    cache, scale = after[f"{name}_cache"].flatten(3), after.get(f"{name}_scale")
    pool, is_per_token = cache.shape[:3], getattr(scale, "ndim", 0) == 4
    quotients = before[name].double() / (1 if scale is None or is_per_token else scale)
    both = placed(torch.cat([quotients + before.get(f"{name}_zero", 0), quotients.abs()], 2), before, pool)
    written = ~both[..., 0].isnan()
    exact, magnitudes = both[written].chunk(2, 1)
    bound = mean_bound(magnitudes) * holds_a_mean(before, pool)[written]
    assert same_bits(cache[~written], before[f"{name}_cache"].flatten(3)[~written]), label
    if scale is None:
        return assert_within(cache[written], exact, bound, label)

    if is_per_token:
        assert same_bits(scale[~written], before[f"{name}_scale"][~written]), label
        scale, exact_scale = scale[written], exact.abs().amax(1, keepdim=True) / 127
        through_fp32 = U * exact_scale * (scale.dtype != torch.float32)
        assert_within(scale, exact_scale, bound.amax(1, keepdim=True) / 127 + through_fp32, label)
        # The codes are made with the scale as it is stored.
        exact, magnitudes, bound = (torch.where(scale == 0, 0, x / scale) for x in (exact, magnitudes, bound))
    distance = (cache[written] - exact.clamp(-128, 127)).abs()
    assert (distance <= 0.5 + bound + code_bound(magnitudes, exact)).all(), (
        f"{label}: {name} has a wrong code"
    )


def assert_written(before, after, label=""):
    """Takes the arguments of write_kv_cache or compress_kv_cache, from before the call and after it."""
    for name in "key", "value":
        if before[name] is not None:
            assert_cache_written(before, after, name, label)


def rope_terms(x, cos, sin, interleaved):
    """The two products whose sum is the rotated x, in its dtype."""
    turned, rest = x.split([cos.shape[1], x.shape[2] - cos.shape[1]], -1)
    first, second = (turned[..., ::2], turned[..., 1::2]) if interleaved else turned.tensor_split(2, -1)
    partners = torch.stack([-second, first], -1 if interleaved else -2).flatten(-2)
    direct, crossed = turned * cos[:, None].to(x.dtype), partners * sin[:, None].to(x.dtype)
    return torch.cat([direct, rest], -1), torch.cat([crossed, torch.zeros_like(rest)], -1)


def assert_rotated(result, x, cos, sin, interleaved=False, label=""):
    direct, crossed = rope_terms(x.double(), cos, sin, interleaved)
    assert result.dtype == x.dtype, label
    assert_within(result, direct + crossed, rope_bound(direct.abs() + crossed.abs()), label)
