"""What ATB's two operations compute."""

import numpy as np
import pytest
import torch
from atb_cases import (
    BF16,
    CALLS,
    DEQUANT,
    DYNAMIC,
    IDLE,
    Call,
    int32,
    to_nz,
)
from drawing import as_numpy, same_bits
from error_bounds import assert_within
from recorder import Recorder

from attnkit import ascend


def assert_close(result, exact, call):
    """ATB's own criterion. A probability that is rounded to an integer may fall on either side of a tie."""
    assert result.dtype == call.dtype
    bound = 2**-7 if call.dtype == BF16 or call.qkv else 2**-9
    assert ((result.double() - exact).abs() <= bound * exact.abs().clamp(min=1)).all()


@pytest.mark.parametrize("name", CALLS)
def test_each_feature_follows_the_formulas(isa, name):
    call = CALLS[name]
    logical = call.logical()
    inputs, op = call.stored(logical), call.operation()
    assert op.input_names == list(inputs)
    result = op(*inputs.values())
    exact = call.exact(logical)
    assert_close(result, exact, call)
    if not call.qkv:
        assert_within(result, exact, call.error_bound(logical), name)
    if isa != "cuda":  # NumPy arrays stay on the CPU
        assert np.array_equal(op(*map(as_numpy, inputs.values())), as_numpy(result))


@pytest.mark.parametrize("name", ["plain", "BNSD", "910A", "MLA SPEC", "KVHEAD", "DEQUANT, int64"])
def test_no_cache_is_copied(name, monkeypatch):
    inputs = CALLS[name].stored(CALLS[name].logical())
    seen = []
    monkeypatch.setattr("attnkit.paged_attention", lambda _, k, v, *others, **options: seen.extend([k, v]))
    CALLS[name].operation()(*inputs.values())
    given = [inputs["keyCache"], inputs.get("valueCache", inputs["keyCache"])]
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in given]


@pytest.mark.parametrize("lengths", [IDLE, (0, 0, 0)])
def test_rows_beyond_the_active_sequences_are_not_written(lengths):
    call = Call(param=DYNAMIC, lengths=lengths)
    inputs, active = call.logical(), sum(call.counts)
    inputs["query"] = torch.rand(3, 4, 32).half()
    out = torch.full_like(inputs["query"], 7)
    assert call.operation()(*inputs.values(), out=out) is out
    fresh = call.operation()(*inputs.values())
    assert (out[active:] == 7).all()
    assert not fresh[active:].any()
    assert torch.equal(out[:active], fresh[:active])


def test_execute_needs_its_setup():
    call = Call()
    inputs, op = list(call.logical().values()), call.operation()
    out = torch.zeros_like(inputs[0])

    def refused(*arguments):
        with pytest.raises(ascend.AscendError, match="X16"):
            op.execute(*arguments)

    refused(inputs, [out])
    assert op.setup(inputs, [out]) == 0
    refused([*inputs[:4], inputs[4] - 1], [out])
    refused([inputs[0][:2], *inputs[1:4], inputs[4][:2]], [out[:2]])
    assert not out.any()
    op.execute(inputs, [out])
    assert same_bits(out, op(*inputs))


def test_a_block_id_outside_the_cache_is_refused():
    inputs = Call().logical()
    inputs["blockTables"][2, 1] = 999
    with pytest.raises(ascend.AscendError, match=r"block_tables\[2, 1\] is 999") as caught:
        Call().operation()(*inputs.values())
    assert (caught.value.rule, caught.value.status) == ("kernel", "ERROR_INVALID_PARAM")


HEADS = (2, 4, 0.25)
FUNCTIONS = {
    "plain": lambda q, k, v, *others: ascend._npu_paged_attention(q, k, v, *HEADS, *others),
    "MLA 576/512": lambda q, k, t, n, out: ascend._npu_paged_attention_mla(q, k, 1, 16, 0.1, t, n, 512, out),
    "DEQUANT": lambda q, k, v, t, n, *others: ascend._npu_paged_attention_quant(
        q, k, v, *HEADS, t, n, DEQUANT, 27, *others
    ),
    "multi-token SPEC": lambda *x: ascend._npu_paged_attention_splitfuse(*x[:-1], *HEADS, x[-1]),
    "ALIBI H1W": lambda q, k, v, t, n, mask, out: ascend._npu_paged_attention_v2.out(
        q,
        k,
        t,
        n.tolist(),
        value_cache=v,
        mask=mask,
        num_kv_heads=2,
        num_heads=4,
        scale_value=0.25,
        mask_type=2,
        out=out,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_torch_npu_functions(name):
    inputs = CALLS[name].logical().values()
    wanted = CALLS[name].operation()(*inputs)
    out = torch.zeros_like(wanted)
    FUNCTIONS[name](*inputs, out)
    assert same_bits(out, wanted)


def test_the_functions_name_a_bad_parameter():
    query, keys, values, table, lengths = Call().logical().values()
    with pytest.raises(TypeError, match="headNum has type list"):
        ascend._npu_paged_attention(query, keys, values, 2, [4], 0.25, table, lengths, query.clone())
    with pytest.raises(ascend.AscendError, match="qkScale is 1000"):
        ascend._npu_paged_attention(query, keys, values, 2, 4, 10**400, table, lengths, query.clone())
    with pytest.raises(TypeError, match="context_lens is None"):
        ascend._npu_paged_attention_v2(query, keys, table, None, out=query.clone())


def test_the_profile_decides_the_layout_of_the_functions(profile):
    call = CALLS["910A"]
    query, *others = call.stored(call.logical()).values()
    arguments = (query, *others[:2], *HEADS, *others[2:], torch.zeros_like(query))
    with pytest.raises(ascend.AscendError, match="I9"):
        ascend._npu_paged_attention_get_workspace(*arguments)
    profile("910A")
    ascend._npu_paged_attention(*arguments, workspace=ascend._npu_paged_attention_get_workspace(*arguments))
    assert same_bits(arguments[-1], call.operation()(query, *others))


@pytest.mark.parametrize(
    ("chip", "key_dtype", "value_dtype", "key_group"),
    [
        ("910B", BF16, BF16, 0),
        ("910B", torch.int8, torch.int8, 0),
        ("910B", torch.float16, torch.float16, 16),
        ("910B", torch.int8, torch.float16, 32),
        ("310P", torch.float16, torch.float16, 16),
    ],
)
@pytest.mark.filterwarnings("ignore:an NPU would refuse")
def test_reshape_and_cache(isa, profile, chip, key_dtype, value_dtype, key_group):
    profile(chip)
    slots = int32([47, -1, 3, 16, 4])
    rows = [(torch.randn(5, 2, 64) * 20).to(key_dtype), (torch.randn(5, 2, 32) * 20).to(value_dtype)]
    wanted = [torch.full((3, 16, *x.shape[1:]), 9).to(x.dtype) for x in rows]

    def stored():
        return [
            to_nz(x.flatten(2), c) if key_group else x.clone()
            for x, c in zip(wanted, (key_group, 16), strict=True)
        ]

    caches, alone = stored(), stored()[0]
    for x, cache in zip(rows, wanted, strict=True):
        cache.flatten(0, 1)[slots[slots >= 0]] = x[slots >= 0]
    ascend._npu_reshape_and_cache(*rows, *caches, slots)
    assert all(map(same_bits, caches, stored()))
    if not key_group:
        ascend._npu_reshape_and_cache_siso(rows[0], alone, slots)
        assert same_bits(alone, wanted[0])


@pytest.mark.parametrize("merges", [False, True])
def test_compressing_writes(isa, merges):
    rows = torch.randn(2, 30, 2, 32).half()
    caches, wanted = torch.zeros(2, 2, 6, 16, 1, 32).half()
    first_slots, wins, lengths, starts = [40, 3, -1, 70], [6, 20, 4, 5], [20, 10], [2, -1, 0, 5]
    for entry in 0, 1, 3:
        sequence, head = divmod(entry, 2)
        own, start, count = rows.split(lengths, 1)[sequence][:, :, head], starts[entry], wins[entry]
        if not merges:
            own = own[:, -count:]
        elif start >= 0:
            mean = own[:, start : start + count].float().mean(1, True).half()
            own = torch.cat([own[:, :start], mean, own[:, start + count :]], 1)
        wanted.view(2, -1, 32)[:, first_slots[entry] :][:, : own.shape[1]] = own
    op = ascend.ReshapeAndCacheOperation(compressType=1 + merges)
    inputs = [*rows, *caches, *map(int32, (first_slots, wins, lengths, starts)[: 3 + merges])]
    assert op.infer_shape(inputs) == [{"shape": [6, 16, 1, 32], "dtype": "float16", "format": "nd"}] * 2
    op.execute(inputs, inputs[2:4], op.setup(inputs, inputs[2:4]))
    torch.testing.assert_close(caches, wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("side", ["kDescale", "vDescale"])
def test_a_descale_of_0_makes_its_channel_0(side):
    call = Call(param={"quantType": DEQUANT}, dtype=BF16)
    inputs = call.logical()
    inputs[side][::3] = 0
    result, exact = call.operation()(*inputs.values()), call.exact(inputs)
    assert_close(result, exact, call)
    assert not result[exact == 0].any()


@pytest.mark.parametrize(("chip", "wanted"), [("910B", 0), ("any", 12.06)])
def test_the_chips_round_int8_probabilities_in_their_own_tiles(chip, wanted):
    """The last of 128 keys scores 6 above the rest. In its tile they round to 0, and in another not."""
    keys, values = torch.zeros(2, 1, 128, 1, 32, dtype=torch.int8)
    keys[0, -1, 0, 0], values[0, :64] = 6, 100
    op = ascend.PagedAttentionOperation(chip, headNum=1, kvHeadNum=1, quantType=3, outDataType=1)
    query, scale = torch.ones(1, 1, 32, dtype=torch.int8), torch.ones(1)
    out = op(query, keys, values, torch.zeros(1, 1).int(), torch.tensor([128]).int(), scale, scale)
    assert out.unique().tolist() == [pytest.approx(wanted, abs=0.01)]


def test_the_batch_is_that_of_the_lengths():
    call = Call()
    query, *others = call.logical().values()
    out = torch.full((4, 4, 32), 7.0).half()
    ascend._npu_paged_attention(torch.cat([query, query[:1]]), *others[:2], *HEADS, *others[2:], out)
    assert same_bits(out[:3], call.operation()(query, *others))
    assert (out[3] == 7).all()


@pytest.mark.parametrize(("factor", "scale"), [(0, 0.25), (1, 0.25), (-0.5, -0.125)])
def test_q_scale_multiplies_the_query_unless_it_is_0(factor, scale):
    call = Call(param={"qkScale": scale})
    inputs = call.logical()
    assert_close(Call(param={"qScale": factor}).operation()(*inputs.values()), call.exact(inputs), call)


def test_the_mask_free_mask_stands_for_causality():
    call = Call("310P", {"maskType": 3, "calcType": 1}, (131, 1, 130), mask="TW", slots=128)
    inputs = call.logical()
    positions = torch.tensor([128, 129, 130, 0, 128, 129])
    inputs["mask"] = (torch.arange(134) > positions[:, None]).half() * -60000
    triangle = (torch.ones(1, 128, 128).triu(1).half() * -60000).view(1, 128, 8, 16).transpose(1, 2)
    op = ascend.PagedAttentionOperation("310P", **call.param | {"maskType": 4})
    assert_close(op(*(call.stored(inputs) | {"mask": triangle}).values()), call.exact(inputs), call)


def with_entry(row, column, value):
    def change(inputs):
        inputs["mask"][row, column] = value

    return change


def with_a_key_that_outscores_the_mask(inputs):
    inputs["query"][:] = 40
    inputs["keyCache"][inputs["blockTables"][0, 1], 15] = 40


@pytest.mark.parametrize(
    ("change", "is_causal"),
    [
        (with_entry(0, 31, -torch.inf), True),
        (with_entry(9, 2, -1), False),
        (with_entry(9, 21, 0.5), False),
        (with_entry(9, 22, 0), False),
        (with_entry(0, 31, -3), False),
        (with_entry(20, 15, -10000), False),
        (with_a_key_that_outscores_the_mask, False),
    ],
)
def test_a_mask_is_dropped_only_if_it_is_exactly_causal(monkeypatch, change, is_causal):
    monkeypatch.setattr("attnkit.ascend._masks._LEAST_WORK_TO_LOOK", 0)
    monkeypatch.setattr("attnkit.ascend._masks._ROWS_AT_ONCE", 8)
    call = Call(param={"maskType": 3, "calcType": 1}, lengths=(32, 16), queries=(20, 1), mask="TW")
    inputs, positions = call.logical(), torch.tensor([*range(12, 32), 15])
    inputs["mask"] = (torch.arange(35) > positions[:, None]).half() * -10000
    change(inputs)
    with Recorder() as recorder:
        result = call.operation()(*inputs.values())
    assert_close(result, call.exact(inputs), call)
    assert np.array_equal(call.operation()(*map(as_numpy, inputs.values())), as_numpy(result))
    (_, arguments, _), *_ = recorder.calls
    assert any(isinstance(x, torch.Tensor) and x.shape[-1:] == (35,) for x in arguments) != is_causal
