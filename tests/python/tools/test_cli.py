import json
import time

import pytest
import torch

import attnkit
from attnkit._tools.bench import many_cores
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.workload import Shape
from attnkit._tools.cli import main

UNPAGED = ["--quick", "--batch", "2", "--length", "70"]
SMALL = [*UNPAGED, "--page-size", "5"]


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


@pytest.mark.parametrize("workload", [*WORKLOADS, *many_cores.REQUESTS], ids=lambda workload: workload.name)
def test_a_workload_reads_the_sizes_that_it_has_and_no_other(workload):
    read = set()

    class Watched(Shape):
        def __getattribute__(self, name):
            read.add(name)
            return super().__getattribute__(name)

    small = workload.shape.changed({"batch": 1, "heads": 2, "kv_heads": 1, "length": 20, "queries": 2})
    workload.prepare(Watched(**vars(small)))
    sizes = vars(small).keys() - {"lacks"}
    assert read & sizes == sizes - {*small.lacks}


def test_a_size_changes_the_workloads_that_have_it_and_the_others_are_named(capsys):
    assert main(["bench", "merge", "write", "--list", "--json", "--page-size", "5", "--heads", "16"]) == 0
    output, warnings = capsys.readouterr()
    assert [workload["shape"] for workload in json.loads(output)["workloads"]] == [
        "B 1, 16 heads, D 128, L 8192, bfloat16",
        "B 1, 16/8 heads, D 128, L 256, pages of 5, bfloat16",
    ]
    assert warnings == "attnkit bench: --page-size does not apply to merge\n"


@pytest.mark.parametrize(("flags", "listed"), [([], WORKLOADS), (["--cores", "16"], many_cores.REQUESTS)])
def test_the_list_has_every_name_and_times_nothing(capsys, flags, listed):
    assert main(["bench", "--list", *flags]) == 0
    output, progress = capsys.readouterr()
    assert {workload.name for workload in listed} <= {*output.split()}
    assert progress == ""


def test_progress_is_shown_and_the_summary_counts_only_pytorchs_baselines(capsys):
    assert main(["bench", "decode-gqa", "decode-alibi", "write", *SMALL]) == 0
    output, progress = capsys.readouterr()
    assert "[3/3] timing write: B 2, 32/8 heads" in progress
    assert " of 2 workloads." in output


@pytest.mark.parametrize("slow_dtype", [torch.bfloat16, torch.float32])
def test_the_baseline_is_the_faster_of_16_bits_and_fp32(capsys, monkeypatch, slow_dtype):
    clock = [0.0]

    def lerp(first, *others, out):
        clock[0] += 0.1 if first.dtype == slow_dtype else 0.01

    monkeypatch.setattr(torch, "lerp", lerp)
    monkeypatch.setattr(time, "perf_counter", lambda: clock.__setitem__(0, clock[0] + 1e-3) or clock[0])
    assert main(["bench", "merge", *UNPAGED, "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert result["peer"] == "torch.lerp" + " in fp32" * (slow_dtype == torch.bfloat16)
    assert result["peer_seconds"] == pytest.approx(0.011)


def test_a_replay_gives_each_item_to_the_first_free_core_and_waits_after_a_phase():
    assert many_cores.replay([[3, 1, 1, 2], [5]], 2) == 4 + 5
    assert many_cores.replay([[3, 1, 1, 2], [], [5]], 1) == 12


def test_estimates_for_many_cores_are_labelled_and_only_real_cores_are_measured(capsys):
    assert main(["bench", "--cores", "1,4000", *SMALL, "--queries", "2", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [r["name"] for r in results[::2]] == [request.name for request in many_cores.REQUESTS]
    assert all(r["estimated_efficiency"] > 0 and r["target"] is None for r in results)
    assert all((r["measured_efficiency"] is None) == (r["cores"] == 4000) for r in results)
    assert main(["bench", "mla-1k", "--cores", "64", "--quick"]) == 0
    assert "estimated efficiency" in capsys.readouterr().out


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
    assert main(["bench", "windows", "packed-mask", *UNPAGED]) == 1
    assert "Wrong results: windows; packed-mask." in capsys.readouterr().out


def test_a_busy_machine_is_reported_and_an_idle_library_is_not(capsys, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0)
    assert main(["bench", "write", *SMALL, "--peers", "openvino"]) == 0
    output, warnings = capsys.readouterr()
    assert "these times are unreliable" in warnings
    assert "Every result is correct." in output
    assert "openvino" not in output


def test_a_busy_machine_is_reported_with_cores(capsys, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0)
    assert main(["bench", "mla-1k", "--cores", "16", "--quick"]) == 0
    assert "these times are unreliable" in capsys.readouterr().err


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
    assert all(f">{result['ratio']:.1f}x  {result['peer']}<" in chart.read_text() for result in results)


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
        (["--cores", "16", "--sweep"], "--sweep is given, but needs to be left out with --cores"),
        (["--cores", "16,0"], "0 is not at least 1"),
        (["--cores", "5000"], "--cores has 5000, but needs at most 4096"),
        (["--cores", "16", "--heads", "7"], "--heads is 7"),
        (["merge", "--page-size", "4"], "--page-size does not apply to merge;"),
        (["floyd-forward", "merge", "--kv-heads", "1"], "--kv-heads does not apply to floyd-forward, merge;"),
        (["backward-512", "--cores", "2", "--queries", "4"], "--queries does not apply to backward-512;"),
        (["--list", "--threads", "2"], "--threads is given, but needs to be left out with --list"),
        (["--batch", "0"], "0 is not at least 1"),
    ],
)
def test_bad_flags(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert message in capsys.readouterr().err
