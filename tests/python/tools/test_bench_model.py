import json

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


def test_continuous_batching(saved, capsys):
    assert main(["bench-model", saved(), "--continuous", "--lengths", "40", "--batches", "3"]) == 0
    assert capsys.readouterr().out.endswith("3 of 3\n")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lengths", "590"], "make 622, but the model takes at most 600"),
        (["--new-tokens", "1"], "at least 2"),
        (["--continuous", "--int8-cache"], "does not apply"),
    ],
)
def test_bad_flags(saved, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench-model", saved(), *flags])
    assert message in capsys.readouterr().err
