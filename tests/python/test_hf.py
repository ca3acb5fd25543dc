import copy
import pathlib
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DynamicCache

import attnkit.hf
from attnkit.hf import _MODEL_TYPES, PagedCache

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


def tiny_pair(model_type="llama", kv_dtype=None, **changes):
    """A small random model with eager attention, and an enabled copy."""
    sizes = {"vocab_size": 97, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    config = AutoConfig.for_model(model_type, **sizes | tokens | changes, initializer_range=0.2)
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    return stock, attnkit.hf.enable(copy.deepcopy(stock), kv_dtype)


def left_padded(*lengths):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(2, 97, mask.shape) * mask, "attention_mask": mask.long()}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(
        **inputs, **{"max_new_tokens": 20} | options, return_dict_in_generate=True, output_logits=True
    )


def assert_same_generation(stock, ours, inputs, **options):
    wanted, got = generate(stock, inputs, **options), generate(ours, inputs, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    torch.testing.assert_close(got.logits, wanted.logits, atol=2e-4, rtol=1e-4)
    return got


@pytest.mark.parametrize("model_type", _MODEL_TYPES)
@pytest.mark.parametrize("lengths", [(37,), (40, 3, 21)])
def test_each_family_generates_as_eager_attention_does(model_type, lengths):
    window = {"sliding_window": 8} if model_type in ("mistral", "phi3") else {}
    got = assert_same_generation(*tiny_pair(model_type, **window), left_padded(*lengths))
    assert isinstance(got.cache, PagedCache)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"prefill_chunk_size": 7},
    ],
)
@pytest.mark.parametrize("lengths", [(20,), (20, 9)])
def test_other_ways_to_generate(options, lengths):
    assert_same_generation(*tiny_pair(), left_padded(*lengths), **options)


def test_rejected_drafts_are_cropped():
    stock, ours = tiny_pair()
    inputs = {"input_ids": torch.randint(2, 97, (1, 9)).repeat(1, 3)}
    assert_same_generation(stock, ours, inputs, prompt_lookup_num_tokens=4)
    assert_same_generation(stock, ours, inputs, assistant_model=tiny_pair()[1])


def test_a_conversation_goes_on_from_a_copy_of_its_cache():
    stock, ours = tiny_pair()
    first = generate(ours, left_padded(11))
    longer = {"input_ids": torch.cat([first.sequences, torch.tensor([[5, 6, 7]])], 1)}
    for cache in copy.deepcopy(first.cache), first.cache:
        assert torch.equal(generate(ours, longer, cache=cache).sequences, generate(stock, longer).sequences)


def test_a_cache_that_the_caller_gives_is_kept():
    stock, ours = tiny_pair()
    inputs, cache = left_padded(5, 9), DynamicCache()
    assert torch.equal(generate(ours, inputs, cache=cache).sequences, generate(stock, inputs).sequences)
    assert cache.get_seq_length() == 28


def test_a_forward_pass_keeps_its_masks_and_gradients():
    stock, ours = tiny_pair()
    ids = torch.randint(2, 97, (2, 12))
    packed = {"position_ids": torch.arange(12)[None] % 5, "use_cache": False}
    for options in {}, packed, {"attention_mask": torch.randn(2, 1, 12, 12)}:
        with torch.no_grad():
            torch.testing.assert_close(
                ours(ids, **options).logits, stock(ids, **options).logits, atol=2e-4, rtol=1e-4
            )
    for model in stock, ours:
        model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(
        *[[p.grad for p in model.parameters()] for model in (ours, stock)], atol=1e-4, rtol=1e-4
    )


def test_asking_for_attention_weights_warns():
    with pytest.warns(UserWarning, match="no attention weights"):
        generate(tiny_pair()[1], left_padded(3), output_attentions=True)


def test_autocast():
    stock, ours = tiny_pair()
    inputs = left_padded(9, 4)
    with torch.autocast("cpu", torch.bfloat16):
        got = generate(ours, inputs, max_new_tokens=2)
    torch.testing.assert_close(got.logits[0], generate(stock, inputs).logits[0], atol=0.3, rtol=0)


def test_an_int8_cache_is_close_and_small():
    stock, ours = tiny_pair(kv_dtype=torch.int8)
    inputs = left_padded(16, 9)
    got = generate(ours, inputs, max_new_tokens=1)
    assert 0 < (got.logits[0] - generate(stock, inputs).logits[0]).abs().max() < 0.3
    assert got.cache.nbytes == 2 * 16 * 2 * 2 * 2 * (16 + 4)  # rows, tokens, layers, K and V, heads, bytes


def test_what_cannot_run_is_refused():
    stock, _ = tiny_pair()
    with pytest.raises(AttributeError, match=r"call attnkit\.hf\.enable"):
        stock(torch.tensor([[3]]), cache=PagedCache(stock.config))
    with pytest.raises(ValueError, match=r"kv_dtype is torch\.float16"):
        attnkit.hf.enable(stock, torch.float16)
    with pytest.raises(ValueError, match="model is a gemma2"):
        tiny_pair("gemma2")
    with pytest.raises(TypeError, match="model has type str"):
        attnkit.hf.enable("gpt2")
    assert stock.config._attn_implementation == "eager"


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
