"""The six differentiable functions of attnkit.flash_attn against FlashAttention's formula in fp64."""

import inspect
import math

import pytest
import torch
from dense_cases import starts_of
from drawing import FLOATS, Draw
from drop_in_cases import (
    Plain,
    assert_drops_its_share,
    assert_lse_matches,
    assert_matches,
    draw_flash_options,
    flash_bias,
)
from error_bounds import assert_within, bound_of
from recorder import Recorder

from attnkit import flash_attn


def padded(tokens, lengths, heads):
    """Packed [T, H, ...] as [B, heads, the longest length, ...]."""
    rows = tokens[: sum(lengths)].repeat_interleave(heads // tokens.shape[1], 1).split(lengths)
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).transpose(1, 2)


def assert_signed_weights_match(signed, plain, dtype, label):
    roundings, (queries, keys) = plain.roundings(torch.float32), plain.bias.shape[2:]
    weights = roundings.weights
    # A weight is its share of a block times the block's share, which is the exp of two rounded lse.
    lse_error = (
        roundings.lse_bound()[..., None] + 2.0**-23 * plain.scores().detach().nan_to_num(neginf=0).abs()
    )
    bound = weights * (bound_of(roundings.relative) + 4 * lse_error.amax(-1, keepdim=True))
    assert signed.dtype == dtype
    assert signed.shape == (*weights.shape[:2], math.ceil(queries / 128) * 128, math.ceil(keys / 128) * 128)
    least = 2.0**-24 if dtype == torch.float16 else 0
    assert_within(signed[..., :queries, :keys].abs(), weights, bound + least, label)
    assert not signed[:, :, queries:].any()
    assert not signed[..., keys:].any()


def check_seed(seed):
    draw, label = Draw(seed), f"seed {seed}"
    dtype, varlen = draw.choice(FLOATS), draw.sometimes(0.6)
    packing, batch = draw.choice(("", "", "_kvpacked", "_qkvpacked")), draw.randint(1, 3)
    heads, kv_heads = (2, 2) if packing == "_qkvpacked" else draw.choice(((1, 1), (2, 2), (3, 1), (4, 2)))
    size = draw.choice((8, 26, 64))

    def draw_lengths():
        first, *others = (draw.randint(least, draw.choice((3, 40, 40, 140))) for least in (1, 0, 0)[:batch])
        return (
            (draw.sample([first, *others], batch), draw.choice((0, 0, 5))) if varlen else ([first] * batch, 0)
        )

    queries, spare_queries = draw_lengths()
    keys, spare_keys = (queries, spare_queries) if packing == "_qkvpacked" else draw_lengths()

    def leaf(lengths, spare, *row):
        tokens = [sum(lengths) + spare] if varlen else [batch, lengths[0]]
        return draw.view(torch.randn(*tokens, *row, size).to(dtype)).requires_grad_()

    kv_rows = {"": [(kv_heads,)] * 2, "_kvpacked": [(2, kv_heads)], "_qkvpacked": []}[packing]
    leaves = [leaf(queries, spare_queries, *[3] * (not kv_rows), heads)]
    leaves += [leaf(keys, spare_keys, *row) for row in kv_rows]
    lengths = [starts_of(queries), starts_of(keys), max(queries), max(keys)] if varlen else []
    options = draw_flash_options(draw, batch, heads) | {"deterministic": draw.sometimes()}
    chance = draw.choice((0.0, 0.0, 0.2))
    function = getattr(flash_attn, f"flash_attn{'_varlen' * varlen}{packing}_func")
    arguments = *leaves, *(lengths if kv_rows else lengths[::2]), chance

    torch.manual_seed(seed)
    out, lse, signed = function(*arguments, **options, return_attn_probs=True)
    torch.manual_seed(seed)
    assert torch.equal(function(*arguments, **options), out), label
    bias = flash_bias(queries, keys, heads, options)
    kept = signed[..., : max(queries), : max(keys)] >= 0 if chance else torch.tensor(True)

    def make_plain(*doubles):
        tokens = [x if varlen else x.flatten(0, 1) for x in doubles]
        operands = [y for x in tokens for y in (x.unbind(1) if x.ndim == 4 else [x])]
        operands = (padded(x, n, heads) for x, n in zip(operands, (queries, keys, keys), strict=True))
        scale = options.get("softmax_scale", size**-0.5)
        return Plain(*operands, bias, scale, max(options.get("softcap", 0), 0), kept.double() / (1 - chance))

    def pick(x, padding=0.0):
        """[B, H, Lq, ...] as the call's tokens."""
        x = x.transpose(1, 2)
        rows = [row[:length] for row, length in zip(x, queries, strict=True)]
        return torch.cat([*rows, x.new_full((spare_queries, *x.shape[2:]), padding)]) if varlen else x

    assert out.is_contiguous()
    assert_matches(out, leaves, make_plain, pick, label)
    plain = make_plain(*(x.detach().double() for x in leaves))
    assert_lse_matches(lse, plain, dtype, lambda x, padding: pick(x, padding).mT, label)
    if chance:
        assert_signed_weights_match(signed, plain, dtype, label)
        assert_drops_its_share(kept[plain.weights() > 1e-30], chance, label)
    else:
        assert signed.shape == (0,)


def test_results_and_gradients_match_fp64(seeds):
    for seed in seeds(120):
        check_seed(seed)


def test_varlen_reads_pages(seeds):
    for seed in seeds(20):
        draw = Draw(seed)
        queries, keys = ([draw.randint(1, 20), draw.randint(0, 20), draw.randint(0, 3)] for _ in range(2))
        q = torch.randn(sum(queries) + draw.choice((0, 2)), 4, 8)
        pages, table = torch.randn(2, 12, 5, 2, 8), torch.randperm(12).view(3, 4)
        k, v = (
            torch.cat([x[row].flatten(0, 1)[:n] for row, n in zip(table, keys, strict=True)]) for x in pages
        )
        arguments = starts_of(queries), starts_of(keys), max(queries), max(keys)
        options = draw_flash_options(draw, 3, 4) | {"return_attn_probs": True}
        torch.testing.assert_close(
            flash_attn.flash_attn_varlen_func(q, *pages, *arguments, **options, block_table=table),
            flash_attn.flash_attn_varlen_func(q, k, v, *arguments, **options),
        )


def test_a_longest_length_reaches_paged_attention():
    q, starts, table = torch.randn(4, 1, 8), starts_of([4]), torch.zeros(1, 9).int()
    with Recorder() as recorder:
        flash_attn.flash_attn_varlen_func(q, q[None], q[None], starts, starts, 4, 5, block_table=table)
        flash_attn.flash_attn_with_kvcache(q[None], q[None], q[None], cache_seqlens=3, block_table=table)
    named = [
        dict(zip((a.name for a in op._schema.arguments), x, strict=False)) for op, x, _ in recorder.calls
    ]
    assert [call["max_context_len"] for call in named] == [5, 3]


def test_pages_give_no_gradient_in_silence():
    q, starts, table = torch.randn(4, 1, 8, requires_grad=True), starts_of([4]), torch.zeros(1, 1).int()
    out = flash_attn.flash_attn_varlen_func(q, q[None], q[None], starts, starts, 4, 4, block_table=table)
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


def test_autocast_leaves_the_dtype_alone():
    qkv = torch.randn(1, 5, 3, 2, 8).half()
    with torch.autocast("cpu", torch.bfloat16):
        out = flash_attn.flash_attn_qkvpacked_func(qkv)
    assert torch.equal(out, flash_attn.flash_attn_qkvpacked_func(qkv))


def test_the_signatures_are_flash_attns():
    shared = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
    dense = f"dropout_p=0.0, {shared}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
    lengths = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
    cache = "k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table "
    wanted = {
        "flash_attn_func": f"q, k, v, {dense}",
        "flash_attn_kvpacked_func": f"q, kv, {dense}",
        "flash_attn_qkvpacked_func": f"qkv, {dense}",
        "flash_attn_varlen_func": f"q, k, v, {lengths}, {dense}, block_table=None",
        "flash_attn_varlen_kvpacked_func": f"q, kv, {lengths}, {dense}",
        "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {dense}",
        "flash_attn_with_kvcache": f"q, k_cache, v_cache, {cache.replace(' ', '=None, ')}{shared}, "
        "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False",
    }
    parameters = {
        n: inspect.signature(getattr(flash_attn, n)).parameters.values() for n in flash_attn.__all__
    }
    assert {
        n: ", ".join(str(p.replace(annotation=p.empty)) for p in x) for n, x in parameters.items()
    } == wanted


X, STARTS = torch.ones(6, 2, 8), starts_of([2, 4])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict.fromkeys("qkv", X.double()), ValueError, "float64"),
        ({"q": X[None]}, ValueError, r"q has shape \[1, 6, 2, 8\]"),
        ({"v": X[:5]}, ValueError, "v has shape"),
        ({"cu_seqlens_q": [0, 2, 6]}, TypeError, "cu_seqlens_q has type list"),
        ({"cu_seqlens_k": STARTS[:2]}, ValueError, "cu_seqlens_k has shape"),
        ({"cu_seqlens_k": STARTS.float()}, ValueError, "cu_seqlens_k has dtype"),
        ({"cu_seqlens_k": STARTS * 2}, ValueError, "cu_seqlens_k ends at 12"),
        ({"window_size": 4}, TypeError, "window_size is 4"),
        ({"window_size": (1.5, 0)}, TypeError, r"window_size\[0\] is 1.5"),
        ({"dropout_p": -0.5}, ValueError, "dropout_p is -0.5"),
        ({"dropout_p": 0.5, "block_table": STARTS[:2, None]}, ValueError, "dropout_p .* with block_table"),
        ({"dropout_p": 0.5, "return_attn_probs": True, "max_seqlen_k": 3}, ValueError, "max_seqlen_k is 3"),
        ({"block_table": STARTS[:2, None], "max_seqlen_k": 3}, ValueError, "max_seqlen_k is 3"),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes has shape"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, ValueError, "alibi_slopes requires grad"),
    ],
)
def test_a_bad_argument_is_refused_by_name(change, error, message):
    call = dict.fromkeys("qkv", X) | {"cu_seqlens_q": STARTS, "cu_seqlens_k": STARTS}
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_varlen_func(**call | {"max_seqlen_q": 4, "max_seqlen_k": 4} | change)
