"""A call that breaks each rule of ATB's two operations, and no rule before it."""

import pathlib
import pickle
import re

import pytest
import torch
from atb_cases import ALIBI, DEQUANT, NORM, OFFLINE, ONLINE, SPEC, Call

from attnkit import ascend

PARAM, FAIL, DIM = "ERROR_INVALID_PARAM", "ERROR_RT_FAIL", "ERROR_INVALID_TENSOR_DIM"
RANK, MATCH = f"{DIM}_NUM", "ERROR_INVALID_TENSOR_INI_MATCH"
DTYPE, SIZE = "ERROR_INVALID_TENSOR_DTYPE", "ERROR_INVALID_TENSOR_SIZE"
MULTI, DYNAMIC, MLA = {"calcType": 1, "maskType": SPEC}, {"batchRunStatusEnable": True}, {"mlaVHeadSize": 16}
LOG_N, BNSD, KVHEAD, RAZOR = {"scaleType": 1}, {"inputLayout": 1}, {"compressType": 1}, {"compressType": 2}
INT8, QKV = {"quantType": DEQUANT}, {"quantType": ONLINE}
MATHS, CHIP = True, False  # whether the profile "any" keeps the rule

CREATION = [
    ("C1", CHIP, "910B", {"rsv": [0, 1]}),
    ("C2", MATHS, "910B", {"headNum": 0}),
    ("C2", MATHS, "310P", {"kvHeadNum": -1}),
    ("C2", MATHS, "910A", {"kvHeadNum": 3}),
    *(("C3", CHIP, "310P", param) for param in (DYNAMIC, KVHEAD, MLA, INT8)),
    ("C3", CHIP, "910B", {"maskType": 5}),
    ("C4", CHIP, "910A", {"maskType": 4}),
    *(("C4", CHIP, "910A", param) for param in ({"maskType": SPEC}, {"calcType": 1}, LOG_N, BNSD)),
    ("C5", MATHS, "910B", {"compressType": 3}),
    ("C5", MATHS, "310P", {"scaleType": 2}),
    *(("C6", CHIP, "910B", RAZOR | param) for param in ({"maskType": NORM}, DYNAMIC)),
    *(("C7", CHIP, "910B", MULTI | param) for param in (DYNAMIC, KVHEAD)),
    ("C8", CHIP, "910B", {"calcType": 1}),
    ("C8", CHIP, "310P", {"calcType": 1, "maskType": NORM}),
    ("C9", CHIP, "910B", MULTI | INT8),
    ("C10", MATHS, "910B", QKV | {"outDataType": 0}),
    *(("C11", CHIP, "910B", QKV | param) for param in ({"hasQuantOffset": True}, KVHEAD)),
    *(("C12", CHIP, "910B", LOG_N | param) for param in (INT8, MULTI, KVHEAD)),
    *(("C13", CHIP, "910B", BNSD | param) for param in (INT8, MULTI, KVHEAD, LOG_N)),
    *(("C14", CHIP, "910B", MLA | param) for param in ({"maskType": ALIBI}, KVHEAD, INT8, LOG_N, BNSD)),
    ("C15", CHIP, "910B", MLA | MULTI | {"maskType": NORM}),
    ("C16", CHIP, "910B", MLA | {"headNum": 1, "kvHeadNum": 0}),
    ("C17", CHIP, "910B", {"mlaVHeadSize": 577}),
    *(("X3", MATHS, "910B", {name: 6}) for name in ("maskType", "quantType", "inputLayout")),
]


@pytest.mark.parametrize(("rule", "maths", "chip", "param"), CREATION)
def test_creation(rule, maths, chip, param):
    for name in (chip, "any") if maths else (chip,):
        with pytest.raises(ascend.AscendError, match=f"rule {rule},") as caught:
            Call(name, param).operation()
        assert caught.value.status == PARAM
    if not maths:
        Call("any", param).operation()


def shaped(*shape):
    return {"shape": list(shape)}


def holding(*values):
    return {"shape": [len(values)], "values": list(values)}


def on(param, **others):
    return Call(param=param, **others)


def mask_free(**others):
    return Call("310P", {"maskType": 4, "calcType": 1}, mask="TW", **others)


def both_caches(*shape):
    return {"keyCache": shaped(*shape), "valueCache": shaped(*shape)}


# The default call has a query [3, 4, 32], caches [15, 16, 2, 32], tables [3, 5] and lengths 37, 5 and 70.
NZ, SPEC_CALL = Call("310P"), on(MULTI, mask="TW")
SETUP = [
    ("G1", "ERROR_INVALID_IN_TENSOR_NUM", MATHS, Call(), {"valueCache": None}),
    ("G2", DIM, MATHS, Call(), {"query": shaped(*[1] * 9)}),
    ("G3", SIZE, CHIP, Call(), both_caches(0, 16, 2, 32)),
    ("G3", SIZE, CHIP, Call(), both_caches(1 << 28, 16, 2, 32)),
    ("G4", MATCH, CHIP, Call(dtype=torch.float32), {}),
    ("G4", MATCH, CHIP, Call(), {"blockTables": {"dtype": "int64"}}),
    ("G4", MATCH, CHIP, Call(), {"keyCache": {"format": "fractal_nz"}}),
    ("G5", DTYPE, CHIP, Call("310P", dtype=torch.bfloat16), {}),
    ("I1", RANK, MATHS, Call(), {"blockTables": shaped(15)}),
    ("I2", DIM, MATHS, on(BNSD), {"valueCache": shaped(14, 2, 16, 32)}),
    ("I2", DIM, CHIP, on(BNSD, value_size=16), {}),
    ("I3", DIM, MATHS, on(DYNAMIC), {"query": shaped(4, 4, 32)}),
    ("I4", DIM, MATHS, Call(), {"valueCache": shaped(15, 32, 2, 32)}),
    ("I5", DIM, CHIP, NZ, both_caches(15, 4, 16, 32)),
    ("I6", DIM, CHIP, NZ, both_caches(15, 3, 16, 16)),
    ("I7", DIM, CHIP, Call("310P", size=272), {}),
    ("I7", DIM, CHIP, Call("310P", size=128, slots=144), {}),
    ("I8", DIM, CHIP, NZ, {"query": shaped(3, 4, 16)}),
    ("I9", DIM, MATHS, Call(), {"query": shaped(3, 4, 16)}),
    ("I10", DIM, CHIP, on(LOG_N, value_size=16), {}),
    ("I11", DIM, CHIP, on(LOG_N, size=256, slots=256), {}),
    ("I12", DIM, MATHS, on({"mlaVHeadSize": 48}), {}),
    ("I13", DIM, CHIP, Call(size=592), {}),
    ("I14", DIM, CHIP, on(MLA, lengths=[1] * 8193), {}),
    ("I15", DIM, CHIP, on({"mlaVHeadSize": 512}, size=576, slots=256, heads=8), {}),
    ("S1", RANK, MATHS, Call(), {"keyCache": shaped(15, 16, 64)}),
    ("S2", DIM, MATHS, on(DYNAMIC), {"output": shaped(2, 4, 32)}),
    ("S3", DIM, MATHS, Call(), {"output": shaped(3, 4, 16)}),
    ("S4", DIM, MATHS, Call(), {"output": shaped(3, 2, 32)}),
    ("S5", DIM, MATHS, on(RAZOR), {"razorOffset": shaped(480)}),
    ("S6", DIM, MATHS, on(LOG_N), {"logN": shaped(4)}),
    ("K1", FAIL, MATHS, on({"headNum": 8}), {}),
    ("K2", FAIL, MATHS, on({"kvHeadNum": 4}), {}),
    ("K2", FAIL, MATHS, on(KVHEAD), both_caches(30, 16, 2, 32)),
    ("K2", FAIL, MATHS, on(KVHEAD | {"kvHeadNum": 0}, kv_heads=4), {}),
    ("K3", FAIL, MATHS, on({"maskType": NORM}, mask="B1W"), {"mask": shaped(3, 1, 69)}),
    ("K3", FAIL, MATHS, on({"maskType": ALIBI}, mask="B11W"), {}),
    ("K3", FAIL, CHIP, Call("310P", {"maskType": NORM}, mask="B1W"), {"mask": shaped(2, 5, 16, 16)}),
    ("K4", FAIL, MATHS, on(INT8), {"vDescale": shaped(32)}),
    ("K4", FAIL, MATHS, on({"quantType": OFFLINE}), {"pScale": shaped(2)}),
    ("K5", FAIL, CHIP, on(INT8, int64_scales=True, slots=64), {}),
    ("K5", FAIL, CHIP, on(INT8 | KVHEAD, dtype=torch.bfloat16), {}),
    ("K6", PARAM, CHIP, Call("310P", {"calcType": 1}, queries=(3, 0, 2)), {}),
    ("K7", PARAM, CHIP, Call(slots=24), {}),
    ("K7", PARAM, CHIP, Call(size=128, slots=256), {}),
    ("K8", PARAM, CHIP, on(MULTI, mask="TW", slots=256), {}),
    ("X1", SIZE, MATHS, Call(), {"query": shaped(3, -4, 32)}),
    ("X2", PARAM, MATHS, Call(), {"contextLens": {"values": [1, 2]}}),
    ("X4", DIM, MATHS, Call(), {"output": shaped(2, 4, 32)}),
    ("X5", DTYPE, MATHS, on(QKV), {"output": {"dtype": "bfloat16"}}),
    ("X6", DIM, MATHS, on(BNSD), {"valueCache": shaped(15, 1, 16, 32)}),
    ("X7", DIM, MATHS, Call(), {"blockTables": shaped(2, 5)}),
    ("X8", DIM, MATHS, on(DYNAMIC), {"batchRunStatus": holding(1, 1)}),
    ("X8", DIM, MATHS, SPEC_CALL, {"qSeqLens": holding(3, 3)}),
    ("I16", DIM, CHIP, on({"maskType": 4}, mask="1W"), {"mask": shaped(1, 8, 128, 16)}),
    ("I17", DIM, MATHS, mask_free(), {}),
    ("I18", PARAM, CHIP, mask_free(), {"mask": shaped(1, 8, 128, 16)}),
    ("K9", PARAM, CHIP, mask_free(slots=128), {"mask": shaped(1, 8, 128, 16)}),
    ("X9", PARAM, MATHS, Call(), {"contextLens": holding(37, 5, 81)}),
    ("X9", PARAM, MATHS, Call(), {"contextLens": holding(37, -5, 70)}),
    ("X10", PARAM, MATHS, SPEC_CALL, {"contextLens": holding(2, 5, 70)}),
    ("X11", PARAM, MATHS, on(DYNAMIC), {"batchRunStatus": holding(1, 0, 1)}),
    ("X12", PARAM, MATHS, on(KVHEAD), {"contextLens": holding(3, 3, 0, 3, 3, 3)}),
    ("X13", DIM, MATHS, SPEC_CALL, {"qSeqLens": holding(3, 1, 1)}),
    ("X14", DIM, MATHS, on({"maskType": ALIBI}, mask="1W"), {}),
    ("X14", DIM, MATHS, on(MULTI | MLA, mask="TW"), {"mask": shaped(6, 69)}),
    ("X15", DTYPE, MATHS, Call("any"), {"contextLens": {"dtype": "float32"}}),
]


def described(call, changes):
    tensors = call.stored(call.logical())
    tensors["output"] = torch.empty(sum(call.counts), call.heads, call.value_size, dtype=call.dtype)
    descriptions = {}
    for name, x in tensors.items():
        layout = "fractal_nz" if call.nz and name in ("keyCache", "valueCache", "mask") else "nd"
        descriptions[name] = {"shape": list(x.shape), "dtype": str(x.dtype)[6:], "format": layout}
        if name in ("contextLens", "batchRunStatus", "qSeqLens"):
            descriptions[name]["values"] = x.tolist()
    *inputs, output = (
        x | changes.get(name, {}) for name, x in descriptions.items() if changes.get(name, {}) is not None
    )
    return inputs, [output]


@pytest.mark.parametrize(("rule", "status", "maths", "call", "changes"), SETUP, ids=[row[0] for row in SETUP])
def test_setup(rule, status, maths, call, changes):
    arguments = described(call, changes)
    with pytest.raises(ascend.AscendError) as caught:
        call.operation().setup(*arguments)
    assert (caught.value.rule, caught.value.status) == (rule, status)
    anywhere = ascend.PagedAttentionOperation("any", **call.param)
    if maths:
        with pytest.raises(ascend.AscendError):
            anywhere.setup(*arguments)
    elif not call.nz:  # whose caches have another layout
        anywhere.setup(*arguments)


@pytest.mark.parametrize(
    "call",
    [
        Call(size=256, slots=256),
        on({"mlaVHeadSize": 512}, size=576, slots=256, heads=16),
        Call(size=576, slots=128),
    ],
)
def test_the_exemptions(call):
    assert call.operation().setup(*described(call, {})) == 0


CACHES = {"keyCache": [4, 16, 2, 32], "valueCache": [4, 16, 2, 32]}
WRITES = [
    ("R1", PARAM, "910B", {"kvCacheCfg": 3}, {}),
    ("R2", PARAM, "310P", {"kvCacheCfg": 1}, {}),
    ("R3", PARAM, "910B", {"kvCacheCfg": 2} | KVHEAD, {}),
    ("R4", MATCH, "910B", {}, {"key": "bfloat16"}),
    ("R5", RANK, "910B", {}, {"slotMapping": [5, 1]}),
    ("R6", DIM, "910B", {}, {"valueCache": [4, 16, 2, 16]}),
    ("R7", DIM, "910B", {}, {"slotMapping": [4]}),
    ("R8", DIM, "310P", {}, dict.fromkeys(CACHES, (4, 4, 8, 16))),
    (
        "R9",
        DIM,
        "910B",
        KVHEAD,
        {"key": [5, 2, 16], "keyCache": [4, 16, 1, 16], "valueCache": [4, 16, 1, 32], "slotMapping": [2]},
    ),
]


@pytest.mark.parametrize(("rule", "status", "chip", "param", "changes"), WRITES)
def test_reshape_and_cache(rule, status, chip, param, changes):
    shapes = {
        "key": [5, 2, 32],
        "value": [5, 2, 32],
        **CACHES,
        "slotMapping": [5],
        "wins": [2],
        "seqLen": [1],
    }
    inputs = {
        n: {"shape": shape, "dtype": "int32" if len(shape) == 1 else "float16"} for n, shape in shapes.items()
    }
    for name, change in changes.items():
        inputs[name]["dtype" if isinstance(change, str) else "shape"] = change

    def set_up():
        op = ascend.ReshapeAndCacheOperation(chip, **param)
        op.setup([inputs[name] for name in op.input_names])

    with pytest.raises(ascend.AscendError) as caught:
        set_up()
    assert (caught.value.rule, caught.value.status) == (rule, status)


NZ_CACHE, CODES = shaped(4, 4, 16, 16), {"dtype": "int8"}
STRICT_WRITES = [
    ("R4", MATCH, "910B", {}, {"key": {"format": "fractal_nz"}}),
    ("R4", MATCH, "310P", {}, {"keyCache": NZ_CACHE | {"format": "nd"}, "valueCache": NZ_CACHE}),
    (
        "R4",
        MATCH,
        "910B",
        {"kvCacheCfg": 2},
        {"keyCache": NZ_CACHE, "value": CODES, "valueCache": NZ_CACHE | CODES},
    ),
    (
        *("R4", MATCH, "910B", RAZOR),
        dict.fromkeys(("key", "value"), CODES)
        | dict.fromkeys(CACHES, CODES | shaped(4, 16, 1, 32))
        | {"slotMapping": shaped(2)},
    ),
    (
        "R9",
        DIM,
        "310P",
        {},
        {"keyCache": NZ_CACHE, "value": shaped(5, 2, 16), "valueCache": shaped(4, 2, 16, 16)},
    ),
    ("R10", DIM, "910B", {}, {"output": shaped(4, 16, 2, 16)}),
    ("R10", MATCH, "910B", {}, {"output": CODES}),
]


@pytest.mark.parametrize(("rule", "status", "chip", "param", "changes"), STRICT_WRITES)
def test_what_the_first_release_computed_warns_unless_strict(set_strict, rule, status, chip, param, changes):
    op = ascend.ReshapeAndCacheOperation(chip, **param)
    shapes = {
        "key": [5, 2, 32],
        "value": [5, 2, 32],
        "slotMapping": [5],
        "wins": [2],
        "seqLen": [1],
        **CACHES,
    }
    inputs = [
        {"shape": shapes.get(name, [2]), "dtype": "float16" if name.startswith(("key", "value")) else "int32"}
        | changes.get(name, {})
        for name in op.input_names
    ]
    outputs = [inputs[2], inputs[3] | changes.get("output", {})]
    with pytest.warns(UserWarning, match=f"an NPU would refuse this call.*rule {rule},"):
        assert op.setup(inputs, outputs) == 0
    set_strict(True)
    with pytest.raises(ascend.AscendError) as caught:
        op.setup(inputs, outputs)
    assert (caught.value.rule, caught.value.status) == (rule, status)


def test_every_numbered_rule_is_tested_and_documented():
    root = pathlib.Path(__file__).parents[3]
    source = "".join(path.read_text() for path in root.glob("src/ascend/*.cpp"))
    rules = set(re.findall(r'"([CGISKXR]\d+)"', source))
    assert rules == {row[0] for row in CREATION + SETUP + WRITES + STRICT_WRITES}
    assert rules <= set(re.findall(r"\b[CGISKXR]\d+\b", (root / "docs/ascend.md").read_text()))


def infer_shape_with(**dtypes):
    inputs = described(Call(), {name: {"dtype": dtype} for name, dtype in dtypes.items()})[0]
    return Call().operation().infer_shape(inputs)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: ascend.PagedAttentionOperation("910C", headNum=1), ascend.AscendError, "profile is '910C'"),
        (lambda: ascend.PagedAttentionOperation(heads=1), TypeError, "heads is not one of headNum"),
        (lambda: ascend.PagedAttentionOperation(headNum=1.5), TypeError, "headNum has type float"),
        (lambda: ascend.PagedAttentionOperation(headNum=1 << 31), ascend.AscendError, "32 bits"),
        (lambda: ascend.PagedAttentionOperation(mlaVHeadSize=-1), ascend.AscendError, "mlaVHeadSize is -1"),
        (lambda: ascend.PagedAttentionOperation(headNum=8, kvHeadNum=32), ValueError, "8 .* kvHeadNum 32"),
        (lambda: infer_shape_with(query="float32"), ValueError, "dtype or format of query"),
        (lambda: infer_shape_with(contextLens="int64"), ValueError, "dtype or format of contextLens"),
        (lambda: Call().operation()(*[None] * 5), TypeError, "query has type NoneType"),
        (lambda: Call().operation()(*described(Call(), {})[0]), TypeError, "needs tensors"),
        (lambda: Call().operation().infer_shape([{"shape": [1]}] * 5), TypeError, "needs a dtype"),
    ],
)
def test_misuse(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(ascend.AscendError("text", DIM, "I9")))
    assert (str(error), error.status, error.rule) == ("text", DIM, "I9")
