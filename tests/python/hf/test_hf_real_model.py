import pathlib
import subprocess
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def run_example():
    try:
        AutoTokenizer.from_pretrained(REAL_MODEL)
        AutoModelForCausalLM.from_pretrained(REAL_MODEL)
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
    return lambda name, *flags: subprocess.check_output([sys.executable, EXAMPLES / name, *flags], text=True)


def test_the_real_model_gives_stock_tokens(run_example):
    output = run_example("generate.py", "--model", REAL_MODEL, "--new-tokens", "16")
    assert "4 of 4 sequences have the same tokens as stock" in output
    assert "Paris" in output


def test_the_real_models_perplexity_survives_an_int8_cache(run_example):
    lines = run_example("perplexity.py", "--model", REAL_MODEL, "--windows", "1").splitlines()
    stock, paged, int8 = (float(line.split()[2].rstrip(",")) for line in lines)
    assert paged == pytest.approx(stock, rel=1e-4)
    assert int8 == pytest.approx(stock, rel=0.02)
