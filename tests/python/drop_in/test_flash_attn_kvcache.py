"""flash_attn_with_kvcache against FlashAttention's formula in fp64."""

import math

import pytest
import torch
from drawing import FLOATS, Draw, junk, same_bits
from drop_in_cases import Plain, assert_lse_matches, assert_matches, draw_flash_options, flash_bias

from attnkit.flash_attn import flash_attn_with_kvcache


def rotated(x, cos, sin, positions, interleaved):
    """Turns the pairs of x [B, L, H, D], as complex numbers."""
    pairs = cos.shape[1]
    real, imaginary = (
        torch.arange(2 * pairs).view(pairs, 2).T if interleaved else torch.arange(2 * pairs).chunk(2)
    )
    turns = torch.complex(cos.double(), sin.double())[positions][:, :, None]
    turned, result = torch.complex(x[..., real].double(), x[..., imaginary].double()) * turns, x.clone()
    result[..., real], result[..., imaginary] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result


def check_seed(seed):
    draw, label = Draw(seed), f"seed {seed}"
    dtype, batch, size = draw.choice(FLOATS), draw.randint(1, 3), draw.choice((8, 26, 64))
    heads, kv_heads = draw.choice(((1, 1), (2, 2), (3, 1), (4, 2)))
    queries = draw.choice((1, 1, 3, 20, 70))
    appended = draw.choice((0, queries, queries, draw.randint(1, 9)))
    capacity = 7 * draw.randint(11, 24)

    def on_a_grid(*shape):
        """fp32 then holds a rotation exactly, so the rotated rows have known bits."""
        return draw.view(((torch.randn(shape) * 16).round() / 16).to(dtype))

    call = {"q": on_a_grid(batch, queries, heads, size)} | draw_flash_options(draw, batch, heads)
    positions, rows = torch.arange(capacity).expand(batch, -1), torch.arange(batch)
    if draw.sometimes(0.4):
        call["block_table"] = draw.indices(torch.randperm(batch * capacity // 7).view(batch, -1))
        shape, places = (
            (batch * capacity // 7, 7),
            (call["block_table"].repeat_interleave(7, 1), positions % 7),
        )
    else:
        if draw.sometimes(0.5):
            call["cache_batch_idx"] = rows = draw.indices(torch.randperm(batch + 1)[:batch])
        shape, places = (batch + 1, capacity), (rows[:, None].expand(-1, capacity), positions)
    starts = torch.randint(0 if appended else 1, capacity - appended + 1, (batch,))
    if draw.sometimes(0.2):
        starts[:] = call["cache_seqlens"] = int(starts[0])
    elif appended or draw.sometimes(0.8):
        call["cache_seqlens"] = draw.indices(starts.clone())
    else:
        starts[:] = capacity
    padding = torch.zeros_like(starts)
    if draw.sometimes():
        call["cache_leftpad"] = padding = draw.indices((torch.rand(batch) * starts).long())

    def tokens(begin, end):
        chosen = (begin[:, None] <= positions) & (positions < end[:, None])
        return tuple(x[chosen] for x in places)

    caches = [junk((*shape, kv_heads, size), dtype) for _ in range(2)]
    for cache in caches:
        cache[tokens(padding, starts)] = on_a_grid(int((starts - padding).sum()), kv_heads, size)
    query, wanted = call["q"], [cache.clone() for cache in caches]
    if appended:
        key, value = call["k"], call["v"] = [on_a_grid(batch, appended, kv_heads, size) for _ in range(2)]
        if draw.sometimes(0.6):
            pairs, interleaved = draw.randint(1, size // 2), draw.sometimes(0.5)
            cos, sin = (on_a_grid(capacity + queries, pairs).clamp(-1, 1) for _ in range(2))
            call |= {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
            step = call.get("causal") or [*call.get("window_size", (-1, -1))] != [-1, -1]
            query = rotated(query, cos, sin, starts[:, None] + step * torch.arange(queries), interleaved)
            key = rotated(key, cos, sin, starts[:, None] + torch.arange(appended), interleaved)
        for cache, new in zip(wanted, (key, value), strict=True):
            cache[tokens(starts, starts + appended)] = new.flatten(0, 1)

    call |= {"k_cache": caches[0], "v_cache": caches[1], "num_splits": draw.choice((0, 1, 4))}
    out, lse = flash_attn_with_kvcache(**call, return_softmax_lse=True)
    assert torch.equal(flash_attn_with_kvcache(**call), out), label
    torch.testing.assert_close(caches, wanted, rtol=0, atol=0, equal_nan=True)

    lengths = (starts + appended - padding).tolist()
    sequences = (cache[tokens(padding, starts + appended)].split(lengths) for cache in wanted)
    key, value = (torch.nn.utils.rnn.pad_sequence(x, batch_first=True) for x in sequences)
    plain = Plain(
        *(x.double().repeat_interleave(heads // x.shape[2], 2).transpose(1, 2) for x in (query, key, value)),
        flash_bias([queries] * batch, lengths, heads, call),
        call.get("softmax_scale", size**-0.5),
        max(call.get("softcap", 0), 0),
    )
    assert_matches(out, [], lambda: plain, lambda x: x.transpose(1, 2), label)
    assert_lse_matches(lse, plain, dtype, lambda x, padding: x, label)


def test_results_and_caches_match_fp64(seeds):
    for seed in seeds(150):
        check_seed(seed)


def good_call():
    q, k, v = torch.randn(3, 2, 3, 2, 8)
    caches = dict(zip(("k_cache", "v_cache"), torch.zeros(2, 2, 10, 2, 8), strict=True))
    rotary = dict(zip(("rotary_cos", "rotary_sin"), torch.randn(2, 10, 4), strict=True))
    return {"q": q, "k": k, "v": v, "cache_seqlens": torch.tensor([1, 7])} | caches | rotary


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": torch.tensor([8, 0])}, "cache_seqlens has 8, but needs to be from 0 to 7"),
        ({"cache_seqlens": -1}, "cache_seqlens has -1"),
        ({"cache_seqlens": None}, "cache_seqlens is missing"),
        ({"v": None}, "v is missing"),
        ({"k": None, "v": None}, "rotary_cos and rotary_sin are given, but need k and v"),
        ({"rotary_sin": None}, "only one of rotary_cos and rotary_sin"),
        (dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(9, 4)), "rotary_cos's last row"),
        (dict.fromkeys(("rotary_cos", "rotary_sin"), torch.ones(10, 5)), "rotary_cos has 5 pairs"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, "cache_batch_idx has 2"),
        ({"cache_batch_idx": torch.arange(2), "block_table": torch.eye(2).int()}, "cache_batch_idx is given"),
        ({"block_table": torch.tensor([[0], [2]])}, r"block_tables\[1, 0\] is 2"),
        ({"cache_leftpad": torch.tensor([0, -1])}, "cache_leftpad has -1"),
        ({"alibi_slopes": torch.ones(3)}, "alibi_slopes has shape"),
        ({"softmax_scale": math.inf}, "scale is inf"),
        ({"q": torch.ones(2, 3, 3, 8)}, "3 heads"),
        ({"v": torch.ones(2, 3, 2, 8).half()}, "value has dtype"),
        ({"num_splits": -1}, "num_splits is -1"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(change, message):
    call = good_call() | change
    with pytest.raises(ValueError, match=message) as raised:
        flash_attn_with_kvcache(**call)
    assert isinstance(raised.value, RuntimeError)  # as FlashAttention's is
    assert all(same_bits(call[name], torch.zeros(2, 10, 2, 8)) for name in ("k_cache", "v_cache"))


def test_a_gradient_is_not_dropped_in_silence():
    call = good_call()
    call["q"].requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient"):
        flash_attn_with_kvcache(**call).sum().backward()
