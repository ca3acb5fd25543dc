import json
import time

import pytest
from tiny_models import tiny_pair

from attnkit._tools.bench import model as benchmark
from attnkit._tools.cli import main


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "_MOST_ROUNDS", 1)

    def save(model_type="llama"):
        tiny_pair(model_type, max_position_embeddings=600)[0].save_pretrained(tmp_path)
        return str(tmp_path)

    return save


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v32"])
def test_the_default_grid_reaches_the_models_limit(saved, model_type, capsys):
    assert main(["bench-model", saved(model_type), "--batches", "2", "--new-tokens", "3", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    assert [(row["length"], row["batch"]) for row in rows] == [(16, 1), (512, 2), (597, 2)]
    assert all(row["same_sequences"] == row["batch"] for row in rows)
    if model_type == "llama":
        sizes = [rows[0][side]["cache_bytes"] for side in ("stock", "attnkit")]
        assert sizes == [18 * 512, 32 * 512]  # tokens, or two whole pages; a token has 128 floats


def test_the_caches_format_is_the_one_that_is_named(saved, capsys):
    def cache_bytes(*flags):
        shape = ["--lengths", "126", "--batches", "1", "--new-tokens", "3"]
        assert main(["bench-model", folder, *shape, "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["results"][0]["attnkit"]["cache_bytes"]

    folder = saved()
    sizes = [cache_bytes("--kv-dtype", *x.split()) for x in ("int4", "int8 int4", "int8", "float16")]
    assert sizes[0] < sizes[1] < sizes[2] < sizes[3] == 128 * 256
    assert cache_bytes("--int8-cache") == sizes[2]


def test_a_busy_machine_is_reported(saved, capsys, monkeypatch):
    monkeypatch.setattr(time, "process_time", lambda: 0)
    assert main(["bench-model", saved(), "--lengths", "4", "--batches", "1", "--new-tokens", "2"]) == 0
    assert "these times are unreliable" in capsys.readouterr().err


def test_continuous_batching(saved, capsys):
    assert main(["bench-model", saved(), "--continuous", "--lengths", "40", "--batches", "3"]) == 0
    assert capsys.readouterr().out.endswith("3 of 3\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", "590"], "make 622, but the model takes at most 600"),
        (["--new-tokens", "1"], "at least 2"),
        (["--continuous", "--int8-cache"], "does not apply"),
        (["--continuous", "--kv-dtype", "int4"], "--kv-dtype does not apply"),
        (["--kv-dtype", "int8", "int4", "int4"], "has 3 formats"),
        (["--kv-dtype", "int8", "--int8-cache"], "not allowed with"),
        (["--kv-dtype", "float16", "--dtype", "bfloat16"], "kv_dtype is torch.float16"),
    ],
)
def test_bad_flags(saved, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench-model", saved(), *flags])
    assert message in capsys.readouterr().err
