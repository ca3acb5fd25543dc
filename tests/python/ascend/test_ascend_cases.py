"""ATB's and CANN's own test tables, from the folder that ATTNKIT_CASES names."""

import json
import os
import pathlib

import pytest

from attnkit import ascend


def cases(name):
    folder = os.environ.get("ATTNKIT_CASES")
    if not folder:
        return [pytest.param(None, marks=pytest.mark.skip(reason="ATTNKIT_CASES is not set"))]
    return [pytest.param(case, id=case["id"]) for case in json.loads(pathlib.Path(folder, name).read_text())]


@pytest.mark.parametrize("case", cases("paged_attention_validation.json"))
def test_validation(case):
    stage, status, rule = "create", "NO_ERROR", None
    try:
        op = ascend.PagedAttentionOperation(case["profile"], **case["params"])
        stage = "infer_shape"
        outputs = op.infer_shape(case["inputs"])
        assert outputs == [x | {"format": "nd"} for x in case.get("inferred_outputs", outputs)]
        stage = "setup"
        op.setup(case["inputs"], case["outputs"])
        stage = "ok"
    except ascend.AscendError as error:
        status, rule = error.status, error.rule
    assert ({"stage": stage, "error": status}, rule) == (case["expected"], case.get("rule"))


@pytest.mark.parametrize("case", cases("tiling_vectors.json"))
def test_tiling(case):
    expected = case["expected"] | case.get("derived", {})
    if case["kind"] == "infer_shape":
        assert ascend.infer_shape(case["op"], case["inputs"], case["attrs"]) == expected["output_shapes"]
    elif expected["status"] == "error":
        with pytest.raises(ascend.AscendError):
            ascend.tiling(case["op"], case["platform"], case["inputs"], case["attrs"])
    else:
        plan = ascend.tiling(case["op"], case["platform"], case["inputs"], case["attrs"])
        plan["tiling_key"] = str(plan["tiling_key"])
        names = expected.keys() - {"status"}
        assert {name: plan[name] for name in names} == {name: expected[name] for name in names}
