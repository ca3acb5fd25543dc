import json

import pytest

import attnkit
from attnkit._bench.catalog import WORKLOADS
from attnkit._cli import main

SMALL = ["--quick", "--batch", "2", "--length", "70", "--page-size", "5"]


def test_info(capsys):
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert all(part in output for part in (attnkit.__version__, attnkit.isa(), "threads: ", "back ends: cpu"))


def test_every_workload_runs_and_is_checked_at_another_shape(capsys):
    names = [workload.name for workload in WORKLOADS if workload.name != "rope-compiled"]
    assert main(["bench", *names, *SMALL, "--queries", "3", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert [result["name"] for result in results] == names
    assert all(result["correct"] and result["meets_target"] is None for result in results)


def test_a_wrong_result_fails_the_benchmark(capsys, monkeypatch):
    attend = attnkit.paged_attention
    monkeypatch.setattr(attnkit, "paged_attention", lambda **call: attend(**call) * 1.05)
    assert main(["bench", *SMALL]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nothing"], "no workload has 'nothing' in its name"),
        (["--heads", "7"], "--heads is 7"),
        (["--queries", "5000"], "--queries is 5000"),
        (["--batch", "0"], "0 is not at least 1"),
    ],
)
def test_bad_flags(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags])
    assert message in capsys.readouterr().err
