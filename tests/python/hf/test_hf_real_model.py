"""Pretrained models give on attnkit what they give with transformers' own attention."""

import pathlib
import runpy
import sys

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

import attnkit.hf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = pathlib.Path(__file__).parents[3] / "examples"
PROMPTS = [
    "The capital of France is",
    "Translate to German: A lighthouse keeper writes in her diary every night, and reads it in the morning.",
    "Rain",
]
GREEDY = {"max_new_tokens": 8, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


def load(kind, name, **options):
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def padded_prompts(name, side):
    tokenizer = load(AutoTokenizer, name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


@torch.no_grad()
def stock_and_ours(model, run):
    wanted = run(attnkit.hf.disable(model))
    return wanted, run(attnkit.hf.enable(model))


def paths_taken(model):
    return sorted(path.name for path in attnkit.hf.paths(model).values())


def assert_close(got, wanted):
    """Two orders of fp32 sums differ by a few parts in a million of the largest value, after some layers."""
    torch.testing.assert_close(got, wanted, rtol=0, atol=2e-5 * float(wanted.abs().max()))


def assert_same_generation(wanted, got):
    assert torch.equal(got["sequences"], wanted["sequences"])
    assert_close(torch.stack(got["logits"]), torch.stack(wanted["logits"]))


def test_minilm_embeds_a_padded_batch():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, inputs = load(AutoModel, name), padded_prompts(name, "right")
    wanted, got = stock_and_ours(model, lambda model: model(**inputs).last_hidden_state)
    assert_close(got, wanted)
    assert paths_taken(model) == ["dense"] * 6


def test_vit_classifies_an_image():
    model = load(AutoModelForImageClassification, "google/vit-base-patch16-224")
    image = torch.nn.functional.interpolate(torch.randn(1, 3, 9, 9), size=224, mode="bicubic")
    wanted, got = stock_and_ours(model, lambda model: model(image).logits)
    assert_close(got, wanted)
    assert paths_taken(model) == ["dense"] * 12


@pytest.mark.parametrize("beams", [1, 3])
def test_flan_t5_generates_for_a_padded_batch(beams):
    name = "google/flan-t5-small"
    model, inputs = load(AutoModelForSeq2SeqLM, name), padded_prompts(name, "right")
    assert_same_generation(*stock_and_ours(model, lambda x: x.generate(**inputs, **GREEDY, num_beams=beams)))
    assert paths_taken(model) == ["dense"] * 16 + ["paged"] * 8


@pytest.mark.parametrize("timestamps", [False, True])
def test_whisper_transcribes(timestamps):
    model = load(AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    features = torch.nn.functional.interpolate(torch.randn(1, 1, 10, 200), size=(80, 3000))[0] / 2
    # With timestamps, Whisper would go on from the last one, in further calls.
    options = {"language": "en", "return_timestamps": timestamps, "force_unique_generate_call": True}
    assert_same_generation(*stock_and_ours(model, lambda x: x.generate(features, **GREEDY, **options)))
    assert paths_taken(model) == ["dense"] * 8 + ["paged"] * 4


@pytest.mark.parametrize(
    ("name", "paths"), [("openai-community/gpt2", ["paged"] * 12), (SMOL, ["fused rope"] * 30)]
)
def test_a_decoder_generates_for_a_padded_batch(name, paths):
    model, inputs = load(AutoModelForCausalLM, name, dtype="float32"), padded_prompts(name, "left")
    assert_same_generation(*stock_and_ours(model, lambda model: model.generate(**inputs, **GREEDY)))
    assert paths_taken(model) == paths


@pytest.fixture
def run_example(capsys, monkeypatch):
    load(AutoTokenizer, SMOL)
    load(AutoModelForCausalLM, SMOL)

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, "--model", SMOL, *flags])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_example_generates_stock_tokens(run_example):
    output = run_example("generate.py", "--new-tokens", "4")
    assert "4 of 4 sequences have the same tokens as stock" in output
    assert "Paris" in output


def test_quantised_caches_meet_their_targets_beside_an_outlier(run_example):
    output = run_example(
        "cache_quality.py", "--formats", "int8", "int4", "--chunks", "200", "--outliers", "20"
    )
    (int8_bits, int8_kl), (int4_bits, int4_kl) = (map(float, x.split()[-2:]) for x in output.splitlines()[1:])
    assert (int8_bits, int4_bits) == (8.75, 5.5)
    assert 0 < int8_kl < 0.0005 < int4_kl < 0.03


def test_perplexity_survives_an_int8_cache(run_example):
    lines = run_example("perplexity.py", "--windows", "1").splitlines()
    stock, paged, int8 = (float(line.split()[2].rstrip(",")) for line in lines)
    assert paged == pytest.approx(stock, rel=1e-4)
    assert int8 == pytest.approx(stock, rel=0.02)
