"""Fused infer attention and the prefill functions against fp64, in the forms that vllm-ascend calls."""

import pytest
import torch
from atb_cases import to_nz
from npu_cases import BLOCK, CAUSAL, EVERYTHING, TRIANGLE, Sequences, band, int32, padded, running

from attnkit import ascend
from attnkit.ascend import AscendError

pytestmark = pytest.mark.cpu_only
V2_NAMES = {
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}
V2_NAMES |= {"actual_seq_lengths": "actual_seq_qlen", "actual_seq_lengths_kv": "actual_seq_kvlen"}
MODES = [
    ({}, EVERYTHING),
    ({"sparse_mode": 2, "atten_mask": TRIANGLE}, band(top_left=True)),
    ({"sparse_mode": 3, "atten_mask": TRIANGLE}, CAUSAL),
    ({"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tokens": 9, "next_tokens": 0}, band(9)),
    ({"sparse_mode": 4, "atten_mask": TRIANGLE.bool(), "pre_tokens": 3, "next_tokens": 2}, band(3, 2)),
    ({"sparse_mode": 4, "atten_mask": TRIANGLE, "pre_tokens": 12, "next_tokens": -2}, band(12, -2)),
]


@pytest.fixture(params=["v1", "v2", "v1.out", "v2.out"])
def infer(request):
    """Each form of the function, with the first version's names."""
    suffix = "_v2" * request.param.startswith("v2")
    function = getattr(ascend, f"npu_fused_infer_attention_score{suffix}")

    def call(s, *operands, **options):
        options = {"num_heads": s.heads, "num_key_value_heads": s.kv_heads, "scale": s.scale} | options
        options = {V2_NAMES.get(name, name) if suffix else name: x for name, x in options.items()}
        if not request.param.endswith(".out"):
            return function(*operands, **options)
        helper = f"_npu_fused_infer_attention_score{suffix}_"
        workspace = getattr(ascend, helper + "get_max_workspace")(*operands, **options)
        shaping = ("input_layout", "block_table", "query_rope", "num_", "softmax_lse", "return_")
        shapes = {name: x for name, x in options.items() if name.startswith(shaping)}
        out = getattr(ascend, helper + "infer_output")(operands[0], operands[2], **shapes)
        function.out(*operands, **options, workspace=workspace, out=list(out))
        return out

    return call


def packed_lengths(s, is_paged=False):
    keys = s.key_lens if is_paged else running(s.key_lens)
    return {"actual_seq_lengths": running(s.query_lens), "actual_seq_lengths_kv": keys}


def paged(s):
    return {"block_table": s.table, "block_size": BLOCK}


@pytest.mark.parametrize(("mode", "sees"), MODES)
@pytest.mark.parametrize("form", [None, "BSH", "BNSD", "NZ"])
def test_packed_tokens(infer, form, mode, sees):
    s = Sequences([1, 19, 0, 33], [40, 19, 7, 70], dtype=torch.bfloat16)
    query, *kv = s.operands("TND")
    kv, pages = (kv, {}) if form is None else ([s.cache(s.keys, form), s.cache(s.values, form)], paged(s))
    options = packed_lengths(s, bool(form)) | pages | mode
    out, lse = infer(s, query, *kv, input_layout="TND", softmax_lse_flag=True, **options)
    s.check(out, "TND", sees, lse)


@pytest.mark.parametrize(("mode", "sees"), MODES)
@pytest.mark.parametrize("layout", ["BSH", "BSND", "BNSD", "BNSD_BSND", "BSH_BNSD", "BSND_NBSD", "NTD_TND"])
@pytest.mark.parametrize("lengths", [([20, 20], [35, 35]), ([20, 3], [21, 35])], ids=["full", "ragged"])
def test_layouts(isa, layout, lengths, mode, sees):
    s = Sequences(*lengths)
    source, target = layout.split("_")[0], layout.split("_")[-1]
    given = {"actual_seq_lengths": s.query_lens, "actual_seq_lengths_kv": s.key_lens}
    out, lse = ascend.npu_fused_infer_attention_score(
        *s.operands(source),
        **(packed_lengths(s) if "T" in layout else given) | mode,
        **{"num_heads": 4, "num_key_value_heads": 2, "scale": s.scale, "input_layout": layout},
        softmax_lse_flag=True,
    )
    s.check(out, target, sees, lse)
    assert not out.isnan().any()


def test_sinks_and_a_window():
    s = Sequences([1, 5], [40, 23], dtype=torch.bfloat16)
    sinks, caches = torch.randn(4).bfloat16(), (s.cache(s.keys, "BSH"), s.cache(s.values, "BSH"))
    out, lse = ascend.npu_fused_infer_attention_score_v2(
        *(s.operands("TND")[0], *caches),
        **{"num_query_heads": 4, "num_key_value_heads": 2, "softmax_scale": s.scale, "input_layout": "TND"},
        **paged(s) | MODES[3][0],
        actual_seq_qlen=running(s.query_lens),
        actual_seq_kvlen=s.key_lens,
        learnable_sink=sinks,
    )
    s.check(out, "TND", band(9), sinks=sinks)
    assert lse.numel() == 0


@pytest.mark.parametrize("queries", [1, 3])
def test_a_full_mask_over_a_cache_where_one_rank_has_no_keys(infer, queries):
    s = Sequences([queries] * 3, [30, 0, 9])
    hidden = torch.rand(3, 1, queries, 100) < 0.3
    out, lse = infer(
        *(s, s.operands("BSND")[0], s.cache(s.keys, "BSH"), s.cache(s.values, "BSH")),
        **paged(s),
        input_layout="BSND",
        atten_mask=hidden,
        actual_seq_lengths=s.query_lens,
        actual_seq_lengths_kv=torch.tensor(s.key_lens).numpy(),
        softmax_lse_flag=True,
    )
    s.check(out, "BSND", lambda b, q, k: ~hidden[b, :, :, :k].transpose(0, 1), lse)
    assert lse[1].isneginf().all()


def test_the_default_mode_keeps_to_its_band_and_the_next_does_not():
    s = Sequences([9, 9], [14, 14])
    hidden = torch.rand(9, 14) < 0.2
    options = {"num_heads": 4, "num_key_value_heads": 2, "scale": s.scale, "input_layout": "BNSD"}
    for mode, limits in (0, band(2, 3, top_left=True)), (1, EVERYTHING):
        out, _ = ascend.npu_fused_infer_attention_score(
            *s.operands("BNSD"), **options, atten_mask=hidden, sparse_mode=mode, pre_tokens=2, next_tokens=3
        )
        s.check(out, "BNSD", lambda *sizes, limits=limits: limits(*sizes) & ~hidden[:, None])


@pytest.mark.parametrize(
    ("layout", "queries", "form", "mode"),
    [
        ("BNSD_NBSD", [1, 1], "BNSD", 0),
        ("BSND_NBSD", [1, 1], "NZ", 0),
        ("TND_NTD", [2, 3], "BNSD", 2),
        ("BSND", [2, 2], "BSH", 0),
        ("TND", [17, 3], None, 2),
    ],
)
def test_mla_with_its_rotary_parts_apart(infer, layout, queries, form, mode):
    """With a cache the values are the latents. Without, it is the expanded prefill."""
    s = Sequences(queries, [37, 18], kv_heads=4 if form is None else 1, size=96, value_size=64)
    if form:
        s.values = [key[..., :64] for key in s.keys]
    source = layout.split("_")[0]
    query, query_rope = (
        padded([q[..., part] for q in s.queries], source) for part in (slice(64), slice(64, 96))
    )
    key, key_rope, value = (
        s.cache(rows, form) if form else padded(rows, source)
        for rows in ([k[..., :64] for k in s.keys], [k[..., 64:] for k in s.keys], s.values)
    )
    options = packed_lengths(s, bool(form)) if "T" in layout else {"actual_seq_lengths_kv": s.key_lens}
    options |= MODES[mode][0] | (paged(s) if form else {}) | {"query_rope": query_rope, "key_rope": key_rope}
    out, lse = infer(
        s, query, key, key if form else value, input_layout=layout, softmax_lse_flag=True, **options
    )
    s.check(out, layout.split("_")[-1], MODES[mode][1], lse)


def codes_like(rows):
    return [torch.randint(-16, 17, x.shape, dtype=torch.int8) for x in rows]


def test_mla_in_int8():
    s = Sequences([1, 1], [37, 18], kv_heads=1, size=96, value_size=64, dtype=torch.float32)
    query, latents = codes_like(q[..., :64] for q in s.queries), codes_like(s.values)
    query_scale, key_scale = 2.0 ** torch.randint(-4, -2, (2, 1, 4)), torch.tensor([0.125])
    query_rope = [
        (q[..., 64:] / scale[..., None] / key_scale).bfloat16()
        for q, scale in zip(s.queries, query_scale, strict=True)
    ]
    key_rope = [k[..., 64:].bfloat16() for k in s.keys]
    cache = s.cache(latents, "NZ")
    out, _ = ascend.npu_fused_infer_attention_score_v2(
        *(padded(query, "BSND"), cache, cache),
        **{"query_rope": padded(query_rope, "BSND"), "key_rope": s.cache(key_rope, "NZ")} | paged(s),
        **{
            "dequant_scale_query": query_scale,
            "dequant_scale_key": key_scale,
            "dequant_scale_value": key_scale,
        },
        **{"num_query_heads": 4, "num_key_value_heads": 1, "softmax_scale": s.scale, "query_quant_mode": 3},
        input_layout="BSND_NBSD",
        actual_seq_kvlen=s.key_lens,
    )
    for b in range(2):
        s.queries[b] = (
            torch.cat([query[b], query_rope[b].float() * key_scale], -1) * query_scale[b, ..., None]
        )
        s.values[b] = latents[b] * key_scale
        s.keys[b] = torch.cat([s.values[b], key_rope[b].float()], -1)
    assert out.dtype == torch.bfloat16
    s.check(out, "NBSD", EVERYTHING)


@pytest.mark.parametrize(
    ("mode", "is_paged", "has_offset"),
    [
        (0, True, False),
        (0, False, True),
        (2, True, True),
        (1, False, True),
        (3, False, False),
        (4, True, False),
        (5, True, True),
    ],
)
def test_an_int8_cache(mode, is_paged, has_offset):
    """The scales are powers of two, so the cache stands for floats that the query's dtype holds."""
    s, options, operands = Sequences([1, 1], [37, 18]), {}, []
    for side, rows in ("key", s.keys), ("value", s.values):
        codes = codes_like(rows)
        shape = {0: (1, 2, 32), 2: (1, 2, 1), 1: (37, 1, 1), 4: (37, 1, 1)}.get(mode, (37, 2, 1))
        scale, offset = 2.0 ** torch.randint(-5, -2, shape), torch.randint(-3, 4, shape).float() * has_offset
        rows[:] = [((x + offset[: len(x)]) * scale[: len(x)]).half() for x in codes]
        for name, x in ("scale", scale), *[("offset", offset)] * has_offset:
            own = [x[:length] for length in s.key_lens]
            x = (
                x.transpose(0, 1)
                if mode in (0, 2)
                else s.cache(own, "BNSD")
                if is_paged
                else padded(own, "BNSD")
            )
            options[f"{side}_antiquant_{name}"] = x
        operands.append(s.cache(codes, "NZ") if is_paged else padded(codes, "BNSD"))
    out, _ = ascend.npu_fused_infer_attention_score(
        *(s.operands("BNSD")[0], *operands),
        **options | (paged(s) if is_paged else {}),
        **{"num_heads": 4, "num_key_value_heads": 2, "scale": s.scale, "input_layout": "BNSD"},
        **{"key_antiquant_mode": mode, "value_antiquant_mode": mode, "inner_precise": 1},
        actual_seq_lengths_kv=s.key_lens,
    )
    s.check(out, "BNSD", EVERYTHING)


def test_decode_with_joint_scales_a_mask_for_each_sequence_and_an_int8_output():
    s = Sequences([1, 1], [20, 20])
    codes, hidden = [codes_like(s.keys), codes_like(s.values)], torch.rand(2, 20) < 0.3
    s.keys, s.values = (
        [(x * scale).half() for x in rows] for rows, scale in zip(codes, (0.125, 0.25), strict=True)
    )
    operands = s.operands("BSH")[0], *(padded(rows, "BSH") for rows in codes)
    options = {"num_heads": 4, "num_key_value_heads": 2, "scale_value": s.scale, "atten_mask": hidden}
    options["antiquant_scale"] = torch.tensor([0.125, 0.25]).half()
    out = ascend.npu_incre_flash_attention(*operands, **options)
    s.check(out, "BSH", lambda b, q, k: ~hidden[b, None, None])
    scale, offset = torch.rand(128) * 200, torch.randn(128)
    rounded = ascend.npu_incre_flash_attention(*operands, **options, quant_scale2=scale, quant_offset2=offset)
    assert torch.equal(rounded, (out.float() * scale + offset).round().clamp(-128, 127).to(torch.int8))


@pytest.mark.parametrize("has_bias", [False, True])
def test_prompt_attention_reads_next_tokens_only_beside_a_mask(has_bias):
    s = Sequences([25, 25], [25, 25], kv_heads=4)
    bias = torch.randn(2, 4, 25, 25).half() * has_bias
    options = {
        "input_layout": "BNSD",
        "scale_value": s.scale,
        "num_heads": 4,
        "pse_shift": bias if has_bias else None,
    }
    out = ascend.npu_prompt_flash_attention(*s.operands("BNSD"), **options)
    s.check(out, "BNSD", lambda b, q, k: bias[b].transpose(0, 1))
    out = ascend.npu_prompt_flash_attention(
        *s.operands("BNSD"), **options, atten_mask=torch.zeros(25, 25).bool()
    )
    s.check(out, "BNSD", lambda b, q, k: bias[b].transpose(0, 1).masked_fill(~CAUSAL(b, q, k), -torch.inf))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key_shared_prefix": torch.ones(1)}, "key_shared_prefix is given, but attnkit does not have"),
        ({"kv_padding_size": torch.ones(1)}, "kv_padding_size is given"),
        ({"dequant_scale1": torch.ones(1)}, "dequant_scale1 is given"),
        ({"sparse_mode": 9}, "sparse_mode is 9, but attnkit has only 0, 1, 2, 3, 4"),
        ({"input_layout": "NSD"}, "input_layout is 'NSD'"),
        ({"atten_mask": None}, "sparse_mode is 3, which needs atten_mask"),
        ({"atten_mask": TRIANGLE[:64, :64]}, r"needs \[2048, 2048\]"),
        ({"atten_mask": 1 - TRIANGLE}, "0 on and below its diagonal"),
        ({"atten_mask": TRIANGLE.half()}, "needs bool, int8 or uint8"),
        ({"actual_seq_lengths": [5, 3]}, "running totals that rise to at most 8"),
        ({"actual_seq_lengths_kv": [9, 999]}, "needs 2 lengths from 0 to 48"),
        ({"actual_seq_lengths_kv": [9, 48]}, "block_tables"),
        ({"block_size": 128}, "block_size is 128, but key's is 16"),
        ({"num_heads": 8}, "query has 4 heads, but needs 8"),
        ({"query_rope": torch.ones(8, 4, 8)}, "need each other"),
        ({"key_antiquant_scale": torch.ones(1)}, "has a scale, but its dtype is"),
    ],
)
def test_a_bad_or_missing_mode_is_refused_before_anything_is_written(changes, message):
    s = Sequences([5, 3], [9, 20])
    options = {"num_heads": 4, "num_key_value_heads": 2, "input_layout": "TND"} | paged(s) | MODES[2][0]
    out = [torch.zeros(8, 4, 32).half(), torch.zeros(1)]
    with pytest.raises(AscendError, match=message):
        ascend.npu_fused_infer_attention_score.out(
            *(s.operands("TND")[0], s.cache(s.keys, "BSH"), s.cache(s.values, "BSH")),
            **options | packed_lengths(s, True) | changes,
            out=out,
        )
    assert not out[0].any()


def test_only_the_chips_refuse_float32(profile):
    s = Sequences([3], [3], heads=1, kv_heads=1, dtype=torch.float32)
    with pytest.raises(AscendError, match="float16 or bfloat16 on a 910B"):
        ascend.npu_fused_infer_attention_score(*s.operands("BSH"))
    profile("any")
    s.check(ascend.npu_fused_infer_attention_score(*s.operands("BSH"), scale=s.scale)[0], "BSH", EVERYTHING)


def prefill(name, s, *arguments, **options):
    out = torch.full_like(padded(s.queries, "TND"), torch.nan)
    heads = {"scale_value": s.scale, "num_heads": s.heads, "num_kv_heads": s.kv_heads}
    getattr(ascend, name)(*arguments, **heads, **options, out=out)
    return out


@pytest.mark.parametrize(("name", "options"), [("unpad", {}), ("unpad_v2", {"kernel_type": 2})])
def test_prefill_without_a_mask(name, options):
    s = Sequences([30, 5], [30, 5])
    out = prefill(f"_npu_flash_attention_{name}", s, *s.operands("TND"), int32([30, 5]), **options)
    s.check(out, "TND", EVERYTHING)


@pytest.mark.parametrize(
    ("chip", "dtype"), [("910B", torch.float16), ("910B", torch.bfloat16), ("310P", torch.float16)]
)
def test_causal_prefill(profile, chip, dtype):
    profile(chip)
    s = Sequences([30, 5], [30, 5], dtype=dtype)
    square = TRIANGLE.to(dtype) if dtype == torch.bfloat16 else TRIANGLE.half() * -60000
    for name, mask in ("_npu_flash_attention", square[:32, :32]), ("_npu_flash_attention_v3", square):
        out = prefill(
            name, s, *s.operands("TND"), to_nz(mask[None]) if chip == "310P" else mask, int32([30, 5])
        )
        s.check(out, "TND", CAUSAL)


@pytest.mark.parametrize("mask_type", [2, 4, 5])
def test_prefill_with_alibi(mask_type):
    s = Sequences([30, 5], [30, 5])
    slopes, distances = -torch.rand(4), (torch.arange(30) - torch.arange(30)[:, None]).abs()
    bias = slopes[:, None, None] * (distances.sqrt() if mask_type == 5 else distances)
    bias = bias.half() if mask_type == 2 else bias
    options = {"mask": bias} if mask_type == 2 else {"mask": distances.half(), "slopes": slopes}
    out = prefill("_npu_flash_attention_v2", s, *s.operands("TND"), [30, 5], mask_type=mask_type, **options)
    s.check(
        out, "TND", lambda b, q, k: bias[:, :q, :k].transpose(0, 1).masked_fill(~CAUSAL(b, q, k), -torch.inf)
    )


@pytest.mark.parametrize("name", ["_npu_flash_attention_qlens", "_npu_flash_attention_prefix_v2"])
def test_prefill_over_a_cached_prefix(name):
    s = Sequences([30, 5], [46, 37], dtype=torch.bfloat16)
    caches, mask = (s.cache(s.keys), s.cache(s.values)), TRIANGLE[:128, :128].bfloat16()
    out = prefill(name, s, s.operands("TND")[0], *caches, s.table, mask, int32([30, 5]), int32([46, 37]))
    s.check(out, "TND", CAUSAL)


@pytest.mark.parametrize("is_nz", [False, True])
def test_splitfuse_with_a_compressed_mask(profile, is_nz):
    s = Sequences([30, 1], [46, 37])
    caches, mask = [to_nz(s.cache(rows, "BSH")) for rows in (s.keys, s.values)], TRIANGLE.half() * -60000
    arguments = s.operands("TND")[0], *caches, s.table, int32([46, 37]), to_nz(mask[None]) if is_nz else mask
    with pytest.raises(AscendError, match="only the 310P has the NORM_COMPRESS mask"):
        prefill("_npu_paged_attention_splitfuse_v2", s, *arguments, int32([30, 1]))
    profile("310P")
    s.check(prefill("_npu_paged_attention_splitfuse_v2", s, *arguments, int32([30, 1])), "TND", CAUSAL)
