"""Any type of model gives eager attention's answers on attnkit, or is refused.

A sample of the causal types runs by default, and all of them with ATTNKIT_EVERY_MODEL=1.
"""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch
from model_zoo import VOCABULARY, build, inputs_for, tiny_config
from torch.utils._pytree import tree_map
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import attnkit.hf

EVERY_MODEL = os.environ.get("ATTNKIT_EVERY_MODEL") == "1"
SAMPLE = (
    *("bert", "gpt_bigcode", "opt", "falcon"),  # learned positions, and one KV head
    *("cohere2", "llama4_text", "granite_swa", "mimo_v2_flash"),  # windows, chunks and sinks
    *("qwen3_next", "falcon_h1", "lfm2", "inkling_text"),  # other layers between or beside the attention
    *("gemma4_text", "dory", "diffllama"),  # keys that are shared, or layers that run twice
    *("dots3_note_text", "deepseek_v4", "doge"),  # indexers, and masks that the model edits
    *("minimax_m3_vl_text", "bloom"),  # refused
)
# The types that use the attention interface and that `enable` refuses, with its reason.
REFUSED = {"minimax_m3_vl_text": "block_indices"}
# `enable` takes these for their image encoder, as their decoder does not use the interface.
ONLY_FOR_IMAGES = ("git",)
# These need a package that is not among the tests' dependencies.
NEEDS_PACKAGE = {"gemma3n": "timm"}
# In these, a query that sees no key reaches the answer. It gives 0 with SDPA and attnkit, but not with eager
# attention. BLT lets padding into its patches, and MusicGen's generate puts a token in the padding's place.
REFERENCES = {"blt": "sdpa", "musicgen": "sdpa"}
# Kolibri rounds its keys to four bits, which would turn a difference in the last bit into a large one.
ROUNDINGS = {"kolibri1_1": "transformers.models.kolibri1_1.modeling_kolibri1_1.nvfp4_fake_quantize"}


def assert_close(got, wanted):
    """Within 1e-4 of each tensor's scale. One key too many in a window is a hundred times that."""
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        scale = tensor[tensor.abs() < 1e30].abs().max().item()
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=1e-4 * scale, msg=f"{name}: {{}}".format)


def forward(model, inputs):
    """The floating-point outputs, without their padding."""
    is_token = inputs.get("attention_mask", torch.empty(0)).bool()
    return {
        name: x[is_token] if x.shape[:2] == is_token.shape else x
        for name, x in model(**inputs).items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }


def generate(model, inputs, **options):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "forced_eos_token_id": None}
    if model.config.model_type.startswith("musicgen"):
        # Its own generate has no defaults, and removes the padding token from the result.
        tokens |= {"decoder_start_token_id": 1, "num_return_sequences": 1, "pad_token_id": VOCABULARY}
    greedy = {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    return model.generate(**inputs, **tokens | greedy | options)


@torch.no_grad()
def answers(model, inputs):
    """For the batch, and for its first row alone: without padding there may be no mask at all."""
    found = {}
    for case, rows in ("batch", inputs), ("row", tree_map(lambda x: x[:1], inputs)):
        found |= {(case, name): x for name, x in forward(model, rows).items()}
        if model.can_generate() and "shared_kv_states" not in rows:
            found |= {(case, step): x for step, x in enumerate(generate(model, rows).logits)}
    assert found
    return found


@contextlib.contextmanager
def interface_calls():
    """Counts the lookups in the interface, which tells without asking attnkit whether a model uses it."""
    lookup = AttentionInterface.get_interface
    with mock.patch.object(AttentionInterface, "get_interface", autospec=True, side_effect=lookup) as spy:
        yield spy


@functools.cache
def verdict(model_type):
    """Gives "taken", "refused" or "no interface", and raises if attnkit is wrong."""
    rounding = ROUNDINGS.get(model_type)
    with mock.patch(rounding, torch.clone) if rounding else contextlib.nullcontext():
        config = tiny_config(model_type, as_decoder=True)
        model = build(config, REFERENCES.get(model_type, "eager"))
        inputs = inputs_for(model)
        with interface_calls() as spy:
            wanted = answers(model, inputs)
        result = "refused" if model_type in REFUSED else "taken" if spy.called else "no interface"

        if result == "taken":
            for ours in attnkit.hf.enable(model), build(config, "attnkit"):
                assert_close(answers(ours, inputs), wanted)
                assert attnkit.hf.paths(ours)
                assert "unfused" not in [path.name for path in attnkit.hf.paths(ours).values()]
            return result
        if model_type in ONLY_FOR_IMAGES:
            assert_close(answers(attnkit.hf.enable(model), inputs), wanted)
        else:
            with pytest.raises(ValueError, match=REFUSED.get(model_type, "attention interface")):
                attnkit.hf.enable(model)
        try:
            ours = build(config, "attnkit")
        except KeyError:  # the model looks its attention up in a table of its own
            return result
        if model_type in REFUSED:
            with pytest.raises(ValueError, match=REFUSED[model_type]):
                answers(ours, inputs)
        else:
            assert_close(answers(ours, inputs), wanted)
        return result


@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if EVERY_MODEL else SAMPLE)
def test_a_causal_model_gives_its_own_logits_or_is_refused(model_type):
    if model_type in NEEDS_PACKAGE:
        pytest.importorskip(NEEDS_PACKAGE[model_type])
    verdict(model_type)


@pytest.mark.skipif(not EVERY_MODEL, reason="ATTNKIT_EVERY_MODEL is not 1")
def test_nearly_every_type_that_uses_the_interface_is_taken():
    verdicts = [verdict(name) for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in NEEDS_PACKAGE]
    taken, refused = verdicts.count("taken"), verdicts.count("refused")
    assert taken >= 0.95 * (taken + refused)
    assert taken > len(verdicts) / 2


def gradients(model, inputs):
    torch.manual_seed(2)
    model.zero_grad()
    sum((x * torch.randn(x.shape)).sum() for x in forward(model, inputs).values()).backward()
    return {name: x.grad.clone() for name, x in model.named_parameters() if x.grad is not None}


def assert_close_gradients(got, wanted):
    """A gradient that is 0 but for rounding, as that of a key's bias is, takes the others' scale."""
    assert got.keys() == wanted.keys()
    floor = torch.stack([x.abs().max() for x in wanted.values()]).median().item()
    for name, tensor in wanted.items():
        atol = 1e-4 * max(tensor.abs().max().item(), floor)
        torch.testing.assert_close(got[name], tensor, rtol=0, atol=atol, msg=f"{name}: {{}}".format)


@pytest.mark.parametrize(
    ("model_type", "auto_class"),
    [
        *[(name, AutoModel) for name in ("bert", "modernbert", "vit", "clip")],
        *[(name, AutoModelForSeq2SeqLM) for name in ("t5", "bart")],
        ("whisper", AutoModelForSpeechSeq2Seq),
        ("llava", AutoModelForImageTextToText),
    ],
)
def test_an_encoder_gives_its_own_outputs_and_gradients(model_type, auto_class):
    config = tiny_config(model_type)
    model = build(config, "eager", auto_class)
    inputs = inputs_for(model, is_causal=False)
    wanted, wanted_gradients = answers(model, inputs), gradients(model, inputs)
    with interface_calls() as spy:
        forward(model, inputs)
    for ours in attnkit.hf.enable(model), build(config, "attnkit", auto_class):
        assert_close(answers(ours, inputs), wanted)
        assert_close_gradients(gradients(ours, inputs), wanted_gradients)
        assert [path.name for path in attnkit.hf.paths(ours).values()] == ["dense"] * spy.call_count
    if model_type == "t5":
        biases = [x for name, x in wanted_gradients.items() if "relative_attention_bias" in name]
        assert [bool(x.any()) for x in biases] == [True, True]


def test_a_model_that_needs_a_boolean_mask_gives_sdpas_outputs():
    model = build(tiny_config("nemotron_asr_streaming_encoder"), "sdpa", AutoModel)
    is_frame = torch.arange(96) < torch.tensor([[96], [70], [41]])
    inputs = {
        "input_features": torch.randn(3, 96, model.config.num_mel_bins),
        "attention_mask": is_frame.long(),
    }
    wanted = answers(model, inputs)
    assert_close(answers(attnkit.hf.enable(model), inputs), wanted)
    assert attnkit.hf.paths(model)
