"""npu_fusion_attention, the merges that take its statistics, and the indexer's gradient, against fp64."""

import pytest
import torch
from npu_cases import CAUSAL, EVERYTHING, TRIANGLE, Sequences, band, int32, padded, running, unpadded

from attnkit import ascend
from attnkit.ascend import AscendError

pytestmark = pytest.mark.cpu_only
HIDDEN = TRIANGLE.bool()
# The operands are of order 1 in fp32, and no sum has more than 128 terms.
CLOSE = {"atol": 128 * 2**-22, "rtol": 128 * 2**-22}


def prefixed(lengths):
    return lambda b, q, k: CAUSAL(b, q, k) | (torch.arange(k) < lengths[b])


MODES = [
    ({"sparse_mode": 3, "next_tockens": 0}, EVERYTHING),  # without a mask, CANN does not read these
    ({"atten_mask": HIDDEN[:40, :40], "next_tockens": 0}, band(top_left=True)),
    ({"sparse_mode": 2, "atten_mask": HIDDEN}, band(top_left=True)),
    ({"sparse_mode": 3, "atten_mask": HIDDEN}, CAUSAL),
    ({"sparse_mode": 4, "atten_mask": HIDDEN, "pre_tockens": 5, "next_tockens": 1}, band(5, 1)),
    ({"sparse_mode": 6, "atten_mask": HIDDEN, "prefix": [25, 18]}, prefixed([25, 18])),
]


def sequences_for(layout, **sizes):
    lengths = ([19, 7], [33, 20]) if layout == "TND" else ([19, 19], [33, 33])
    s = Sequences(*lengths, **{"dtype": torch.float32} | sizes)
    ends = {"actual_seq_qlen": running(s.query_lens), "actual_seq_kvlen": running(s.key_lens)}
    return s, ends if layout == "TND" else {}


def exact(s, sees, pse=None, sink=None):
    """Each sequence's output, and its scores [heads, queries, keys], through which gradients flow."""
    outs, all_scores = [], []
    for b, (query, key, value) in enumerate(zip(s.queries, s.keys, s.values, strict=True)):
        key, value = (x.double().repeat_interleave(s.heads // s.kv_heads, 1) for x in (key, value))
        scores = torch.einsum("qhd,khd->hqk", query.double(), key)
        scores = (
            scores if pse is None else scores + pse[b % len(pse), :, : len(query), : len(key)]
        ) * s.scale
        scores = scores.masked_fill(~sees(b, len(query), len(key))[:, 0], -torch.inf)
        logits = (
            scores if sink is None else torch.cat([scores, sink[:, None, None].expand(-1, len(query), 1)], 2)
        )
        outs.append(torch.einsum("hqk,khd->qhd", logits.softmax(2)[..., : len(key)], value))
        all_scores.append(logits)
    return outs, all_scores


@pytest.mark.parametrize(("mode", "sees"), MODES)
@pytest.mark.parametrize("layout", ["BSH", "SBH", "BSND", "BNSD", "TND"])
@pytest.mark.parametrize("pse_shape", [None, (2, 4, 19, 33), (1, 4, 1, 33)])
def test_fusion_attention_and_both_ways_to_its_gradients(layout, mode, sees, pse_shape):
    s, ends = sequences_for(layout)
    extras = {} if pse_shape is None else {"pse": torch.randn(pse_shape), "sink": torch.randn(4)}
    operands = s.operands(layout)
    for x in (*s.queries, *s.keys, *s.values, *operands, *extras.values()):
        x.requires_grad_()
    out, top, total, *_ = ascend.npu_fusion_attention(
        *operands, 4, layout, scale=s.scale, **mode, **ends, **extras
    )
    outs, scores = exact(s, sees, **extras)
    torch.testing.assert_close(out, padded(outs, layout).float(), **CLOSE)
    for got, wanted in (
        (top, [x.amax(2) for x in scores]),
        (total, [(x - x.amax(2, True)).exp().sum(2) for x in scores]),
    ):
        wanted = torch.cat([x.flatten() for x in wanted]).float()  # head-major in each sequence
        torch.testing.assert_close(got.view(-1, 8), wanted[:, None].expand(-1, 8), **CLOSE)

    dy = torch.randn_like(out)
    found = torch.autograd.grad(
        padded(outs, layout), [*s.queries, *s.keys, *s.values, *extras.values()], dy.double()
    )
    wanted = [padded(list(found[i : i + 2]), layout) for i in (0, 2, 4)] + list(found[6:])
    torch.testing.assert_close(
        list(torch.autograd.grad(out, [*operands, *extras.values()], dy)), wanted, **CLOSE
    )
    saved = {"softmax_max": top, "softmax_sum": total, "attention_in": out, "scale_value": s.scale}
    explicit = ascend.npu_fusion_attention_grad(*operands, dy, 4, layout, **saved, **mode, **ends, **extras)
    torch.testing.assert_close(list(explicit[: len(wanted)]), wanted, **CLOSE)


@pytest.mark.parametrize("function", [ascend.npu_fusion_attention, ascend.npu_fusion_attention_v3])
@pytest.mark.parametrize(("mode", "sees"), [MODES[0], MODES[3]])
def test_packed_16_bit_tokens_with_unused_rows_and_sequences(isa, function, mode, sees):
    s, ends = sequences_for("TND", size=320, dtype=torch.bfloat16)
    operands = [torch.cat([x, x[:3]]) for x in s.operands("TND")]
    ends = {name: torch.tensor([*x, 0]) for name, x in ends.items()}
    out = function(*operands, head_num=4, input_layout="TND", scale=s.scale, **ends, **mode)[0]
    s.check(out, "TND", sees)
    assert out.shape == operands[0].shape
    assert not out[-3:].any()


def test_dropout_is_the_same_in_both_directions():
    s, _ = sequences_for("BSND")
    operands, options = [x.requires_grad_() for x in s.operands("BSND")], {"keep_prob": 0.6}
    out, top, total, _, seed, offset, size = ascend.npu_fusion_attention(*operands, 4, "BSND", **options)
    assert size == 2 * 4 * 19 * 33
    assert torch.equal(out, ascend.npu_fusion_attention(*operands, 4, "BSND", **options, seed=seed)[0])
    for other in {}, {"seed": seed, "offset": 1}:
        assert not torch.equal(out, ascend.npu_fusion_attention(*operands, 4, "BSND", **options, **other)[0])
    dy, saved = torch.randn_like(out), {"softmax_max": top, "softmax_sum": total, "attention_in": out}
    options |= {"seed": torch.tensor([seed]), "offset": torch.tensor([offset])}
    explicit = ascend.npu_fusion_attention_grad_v3(*operands, dy, 4, "BSND", **saved, **options)
    torch.testing.assert_close(explicit[:3], torch.autograd.grad(out, operands, dy), **CLOSE)


@pytest.mark.parametrize(("layout", "softmax_layout"), [("SBH", ""), ("TND", ""), ("TND", "TND")])
def test_the_statistics_feed_the_ring_update(layout, softmax_layout):
    s, ends = sequences_for(layout, size=64)
    halves = []
    for part in slice(9), slice(9, None):
        keys, values = ([x[part] for x in rows] for rows in (s.keys, s.values))
        own = ends | {"actual_seq_kvlen": running(map(len, keys))} if ends else {}
        operands = (padded(rows, layout) for rows in (s.queries, keys, values))
        halves += ascend.npu_fusion_attention(
            *operands, 4, layout, scale=s.scale, softmax_layout=softmax_layout, **own
        )[:3]
    starts = {"actual_seq_qlen": torch.tensor([0, *running(s.query_lens)])} if ends else {}
    out = ascend.npu_ring_attention_update(
        *halves, input_layout=layout, input_softmax_layout=softmax_layout, **starts
    )[0]
    torch.testing.assert_close(out, padded(exact(s, EVERYTHING)[0], layout).float(), **CLOSE)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sparse_mode": 7}, "sparse_mode is 7"),
        ({"dropout_mask": torch.ones(1)}, "dropout_mask is given"),
        ({"keep_prob": 0}, "keep_prob is 0"),
        ({"pse": torch.ones(2, 4, 7, 33)}, "at least 19 rows of 33 keys"),
        ({"softmax_layout": "TND"}, "softmax_layout is 'TND'"),
    ],
)
def test_fusion_attention_refuses_by_name(changes, message):
    with pytest.raises(AscendError, match=message):
        ascend.npu_fusion_attention(*sequences_for("BSND")[0].operands("BSND"), 4, "BSND", **changes)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_update(count, dtype):
    parts, lse = torch.randn(count, 12, 16).to(dtype), torch.randn(count, 12) * 3
    if count > 1:  # rows that saw no key, as an NPU marks them and as we do
        lse[0, 0], lse[1, 1], parts[0, 0] = torch.inf, -torch.inf, torch.nan
    logits = lse.double().nan_to_num(posinf=-torch.inf, neginf=-torch.inf)
    out, total = ascend.npu_attention_update(tuple(lse), tuple(parts), 1)
    wanted = (logits.softmax(0)[..., None] * parts.double().nan_to_num()).sum(0)
    torch.testing.assert_close(out.double(), wanted, atol=2**-20, rtol=torch.finfo(dtype).eps / 2)
    torch.testing.assert_close(total, logits.logsumexp(0).float())
    assert ascend.npu_attention_update(list(lse), list(parts), 0)[1] is None
    with pytest.raises(AscendError, match="same number of parts"):
        ascend.npu_attention_update([*lse, lse[0]], parts, 0)


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_both_ways_to_the_indexers_gradients(profile, layout):
    profile("any")
    s = Sequences([5, 3], [9, 20], kv_heads=1, dtype=torch.float32)
    weights = [torch.randn(n, 4, 1) for n in s.query_lens]
    operands = [padded(rows, layout).nan_to_num() for rows in (s.queries, s.keys, weights)]
    operands = [x.squeeze(-1).requires_grad_() for x in operands]
    lengths = [int32(running(x) if layout == "TND" else x) for x in (s.query_lens, s.key_lens)]
    chosen, scores = ascend.npu_lightning_indexer(
        *operands,
        **{"actual_seq_lengths_query": lengths[0], "actual_seq_lengths_key": lengths[1], "sparse_count": 7},
        **{"layout_query": layout, "layout_key": layout, "return_value": True},
    )
    dy, total = torch.randn_like(scores), 0
    parts = [operands[0], operands[2][..., None], chosen, dy]
    parts = [
        *(unpadded(x, layout, s.query_lens, 0) for x in parts),
        unpadded(operands[1], layout, s.key_lens, 0),
    ]
    for query, weight, own, pull, key in zip(*parts, strict=True):
        every = ((query.double() @ key[:, 0].double().T).relu() * weight).sum(1)
        total += (every.gather(1, own[:, 0].long().clamp(min=0)) * pull[:, 0] * (own[:, 0] >= 0)).sum()
    wanted = torch.autograd.grad(total, operands)
    torch.testing.assert_close(torch.autograd.grad(scores, operands, dy), wanted, **CLOSE)
    explicit = ascend.npu_lightning_indexer_grad(*operands[:2], dy, chosen, operands[2], *lengths, layout)
    torch.testing.assert_close(explicit, wanted, **CLOSE)
