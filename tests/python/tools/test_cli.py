import json
import time

import pytest

import attnkit
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.cli import main

SMALL = ["--quick", "--batch", "2", "--length", "70", "--page-size", "5"]


def test_info(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in (attnkit.__version__, attnkit.isa(), "threads: ", "back ends: cpu"))


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"{attnkit.__version__}\n"


def test_every_workload_runs_and_is_checked_at_another_shape(capsys):
    names = [workload.name for workload in WORKLOADS]
    assert main(["bench", *names, *SMALL, "--queries", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["name"] for result in results] == names
    assert all(result["correct"] and result["meets_target"] is None for result in results)


def test_a_wrong_result_fails_the_benchmark(capsys, monkeypatch):
    attend = attnkit.paged_attention
    monkeypatch.setattr(attnkit, "paged_attention", lambda **call: attend(**call) * 1.05)
    assert main(["bench", *SMALL]) == 1
    output = capsys.readouterr().out
    assert "WRONG" in output
    assert "Wrong results: decode-gqa." in output


def test_the_encoders_check_what_the_drop_in_gives(capsys, monkeypatch):
    attend = attnkit.scaled_dot_product_attention
    monkeypatch.setattr(attnkit, "scaled_dot_product_attention", lambda *x, **call: attend(*x, **call) * 1.05)
    assert main(["bench", "windows", "packed-mask", *SMALL]) == 1
    assert "Wrong results: windows; packed-mask." in capsys.readouterr().out


def test_a_busy_machine_is_reported_and_an_idle_library_is_not(capsys, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0)
    assert main(["bench", "write", *SMALL, "--peers", "openvino"]) == 0
    output, warnings = capsys.readouterr()
    assert "these times are unreliable" in warnings
    assert "Every result is correct." in output
    assert "openvino" not in output


@pytest.mark.parametrize(("workload", "queries"), [("decode-ragged", "1"), ("prefill-ragged", "70")])
def test_other_libraries_compute_the_same(capsys, workload, queries):
    assert (
        main(["bench", workload, *SMALL, "--queries", queries, "--peers", "onnxruntime,openvino", "--json"])
        == 0
    )
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert [(r["library"], r["failure"]) for r in result["rivals"]] == [
        ("onnxruntime", None),
        ("openvino", None),
    ]


def test_a_library_with_a_wrong_result_is_not_timed(capsys, monkeypatch):
    from attnkit._tools.bench.baselines import onnx_runtime

    monkeypatch.setattr(onnx_runtime, "FORMS", {"echo": lambda s, call: (lambda: call["query"], lambda x: x)})
    assert main(["bench", *SMALL, "--peers", "onnxruntime"]) == 0
    assert "did not run: ValueError: its result is wrong" in capsys.readouterr().out


def test_a_sweep_and_its_chart(capsys, tmp_path):
    chart = tmp_path / "speed.svg"
    assert main(["bench", "decode-ragged", *SMALL, "--sweep", "--json", "--plot", str(chart)]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["change"] for result in results] == ["", "dtype float16", "dtype float32"]
    assert all(f">{result['ratio']:.1f}x  folded SDPA<" in chart.read_text() for result in results)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nothing"], "no workload has 'nothing' in its name"),
        (["--heads", "7"], "--heads is 7"),
        (["--queries", "5000"], "--queries is 5000"),
        (["--peers", "ggml"], "--peers has 'ggml', but needs none, or some of onnxruntime,"),
        (["--plot", "speed.txt"], "needs to end in .svg, .png or .pdf"),
        (["--peers", "none,openvino"], "--peers has 'none'"),
        (["call", "--sweep"], "--sweep needs a workload that has neighbours: decode-gqa,"),
        (["--plot", "no/such/speed.svg"], "a folder that exists"),
        (["--batch", "0"], "0 is not at least 1"),
    ],
)
def test_bad_flags(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert message in capsys.readouterr().err
