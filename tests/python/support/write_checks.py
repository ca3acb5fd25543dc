"""Holds every slot of a cache to what a write has to leave there."""

import math

import torch
from drawing import CODE_RANGES, FP8, same_bits, unpacked
from error_bounds import U, assert_within, code_bound, half_ulp, mean_bound, rope_bound
from write_cases import WRITTEN

from attnkit import reference
from attnkit._arrays import picked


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


def page_values(call, name):
    """What a cache with scales for each page stands for, and its scales, each [P, S, Hkv, D]."""
    scale, zero = call[f"{name}_scale"].double().unbind(3)
    codes = unpacked(call[f"{name}_cache"].flatten(3))
    return (codes - zero) * scale, scale.expand_as(codes)


def assert_pages_written(before, after, name, label):
    """Every slot that holds something is within half a step of it, unless a 4-bit fit has clipped it."""
    cache = after[f"{name}_cache"]
    new = placed(before[name].double(), before, cache.shape[:3])
    (old, old_step), (values, step) = (page_values(call, name) for call in (before, after))
    written = ~new.isnan()
    touched = written.any(1, True).expand_as(new)
    assert torch.equal(values[~touched], old[~touched]), label
    # The range may shrink by 12%, which at each end is 1.03 of the new steps. Residuals add half an old step.
    steps = 1.53 if cache.dtype == torch.uint8 else 0.5
    with_residuals = name == "key" and "key_residuals" in before
    wanted = new.where(written, old)
    allowed = steps * step + 0.5 * with_residuals * old_step * ~written + 8 * U * (wanted.abs() + 128 * step)
    allowed += mean_bound(placed(before[name].double().abs(), before, cache.shape[:3]).nan_to_num())
    wrong = ~((values - wanted).abs() <= allowed) & touched & (written | (old_step != 0))
    assert not wrong.any(), f"{label}: {name} has a wrong code at {wrong.nonzero()[0].tolist()}"
    # A grid is no wider than the old one and the new rows need, with an eighth more at each end.
    least, most = CODE_RANGES[cache.dtype]
    old_ends = [
        (end - before[f"{name}_scale"][:, :, :, 1]) * old_step[:, :1] for end in (least - 1, most + 1)
    ]
    reach = torch.cat([new, *(x.where(old_step[:, :1] != 0, math.nan) for x in old_ends)], 1)
    low, high = reach.nan_to_num(math.inf).amin(1, True), reach.nan_to_num(-math.inf).amax(1, True)
    widest = (1.25 * (high - low) / (most - least)).maximum(low.abs().maximum(high.abs()) * 2**-15) + 2**-100
    assert (step <= 1.001 * widest)[touched].all(), f"{label}: {name} has too wide a grid"


def assert_token_scales(rows, bound, code_dtype, scale, zero, label):
    least, most = CODE_RANGES[code_dtype]
    bound, largest = bound.amax(1, keepdim=True), rows.abs().amax(1, keepdim=True)
    if zero is None:
        through_fp32 = U * largest / most * (scale.dtype != torch.float32)
        return assert_within(scale, largest / most, bound / most + through_fp32, label)
    low, high = rows.aminmax(dim=1, keepdim=True)
    exact = ((high - low) / (most - least)).maximum(largest * 2**-16).clamp(min=2**-100)
    assert_within(scale, exact, 2 * bound / (most - least) + U * exact, label)
    assert_within(zero, least - low / scale, (bound + U * largest) / scale, label)


def assert_cache_written(before, after, name, label):
    cache, scale, zero = (
        after[f"{name}_cache"].flatten(3),
        after.get(f"{name}_scale"),
        after.get(f"{name}_zero"),
    )
    if getattr(scale, "ndim", 0) == 5:
        return assert_pages_written(before, after, name, label)
    pool, is_per_token = cache.shape[:3], getattr(scale, "ndim", 0) == 4
    quotients = before[name].double() / (1 if scale is None or is_per_token else scale)
    shifted = quotients + (0 if zero is None or is_per_token else zero)
    both = placed(torch.cat([shifted, quotients.abs()], 2), before, pool)
    written = ~both[..., 0].isnan()
    exact, magnitudes = both[written].chunk(2, 1)
    bound = mean_bound(magnitudes) * holds_a_mean(before, pool)[written]
    assert same_bits(picked(cache, ~written), picked(before[f"{name}_cache"].flatten(3), ~written)), label
    if cache.dtype not in CODE_RANGES:
        return assert_within(cache[written], exact, bound, label)

    if is_per_token:
        for part in ("scale",) if zero is None else ("scale", "zero"):
            assert same_bits(after[f"{name}_{part}"][~written], before[f"{name}_{part}"][~written]), label
        scale, zero = scale[written], None if zero is None else zero[written]
        assert_token_scales(exact, bound, cache.dtype, scale, zero, label)
        # The codes are made with the scale and the zero point as they are stored.
        exact, magnitudes, bound = (torch.where(scale == 0, 0, x / scale) for x in (exact, magnitudes, bound))
        exact = exact + (0 if zero is None else zero)
    clamped = exact.clamp(*CODE_RANGES[cache.dtype])
    half_step = half_ulp(clamped, cache.dtype) if cache.dtype in FP8 else 0.5
    distance = (unpacked(picked(cache, written)) - clamped).abs()
    assert (distance <= half_step + bound + code_bound(magnitudes, exact)).all(), (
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
