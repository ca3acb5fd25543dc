import pytest
import torch
from tiny_models import SIZES, VOCABULARY, generate, pair_of, tiny_pair
from transformers import (
    AttentionInterface,
    AutoConfig,
    CompileConfig,
    ContinuousBatchingConfig,
    GenerationConfig,
)
from transformers.generation.continuous_batching.cache import PagedAttentionCache

import attnkit.hf

NEW_TOKENS = 14


def prompts_of(*lengths):
    return [torch.randint(2, VOCABULARY, (length,)).tolist() for length in lengths]


def assert_batch_equals_each_alone(stock, ours, prompts, persistent=False, **settings):
    settings = {
        "page_size": 4,
        "num_blocks": 128,
        "max_batch_tokens": 256,
        "return_logprobs": True,
    } | settings
    results = ours.generate_batch(
        prompts,
        GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        ContinuousBatchingConfig(**settings),
        persistent_manager=persistent,
    )
    for prompt, result in zip(prompts, results.values(), strict=True):
        assert result.error is None
        wanted = generate(stock, {"input_ids": torch.tensor([prompt])}, max_new_tokens=NEW_TOKENS)
        assert result.generated_tokens == wanted.sequences[0, len(prompt) :].tolist()
        logprobs = torch.cat(wanted.logits).log_softmax(1).amax(1)
        torch.testing.assert_close(torch.tensor(result.logprobs), logprobs, atol=2e-4, rtol=0)


@pytest.fixture
def no_gather(monkeypatch):
    monkeypatch.delattr(PagedAttentionCache, "update")


@pytest.mark.parametrize("model_type", [name for name, sizes in SIZES.items() if "index_topk" not in sizes])
def test_each_family_in_chunks_of_a_few_tokens(model_type, no_gather):
    assert_batch_equals_each_alone(*tiny_pair(model_type), prompts_of(37, 1, 6, 21, 8), max_batch_tokens=13)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"page_size": 5, "max_batch_tokens": 3}, {"page_size": 32}, {"max_requests_per_batch": 2}],
    ids=str,
)
def test_other_pages_and_schedules(model_type, settings, no_gather):
    assert_batch_equals_each_alone(*tiny_pair(model_type), prompts_of(30, 2, 9, 7), **settings)


def test_requests_share_a_prefix_and_wait_for_blocks(no_gather):
    prefix = prompts_of(24)[0]
    prompts = [prefix + ending for ending in prompts_of(3, 9, 1, 12, 5)]
    assert_batch_equals_each_alone(*tiny_pair(), prompts, num_blocks=24, max_batch_tokens=32)


def test_a_compiled_batch_is_padded(no_gather):
    compiled = CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    settings = {"varlen_compile_config": compiled, "decode_compile_config": compiled, "max_batch_tokens": 16}
    assert_batch_equals_each_alone(*tiny_pair("gemma2"), prompts_of(19, 2, 6), **settings)


def test_a_kept_manager_serves_again_and_does_not_outlive_its_attention():
    stock, ours = tiny_pair()
    for _ in range(2):
        assert_batch_equals_each_alone(stock, ours, prompts_of(9, 5), persistent=True)
    assert ours.config._attn_implementation == "attnkit"
    assert_batch_equals_each_alone(stock, attnkit.hf.disable(ours), prompts_of(9, 5), persistent=True)
    assert_batch_equals_each_alone(stock, attnkit.hf.enable(ours), prompts_of(9, 5), persistent=True)
    ours.set_attn_implementation("sdpa")
    assert_batch_equals_each_alone(stock, ours, prompts_of(9, 5))


def test_a_sparse_model_is_refused():
    with pytest.raises(ValueError, match="no cache for the keys of this model's indexer"):
        tiny_pair("deepseek_v32")[1].generate_batch(prompts_of(3))


@pytest.mark.parametrize("model_type", ["deepseek_v3", "mistral"])
def test_a_model_whose_code_reads_the_keys_gets_transformers_copy(model_type, monkeypatch):
    stock, ours = tiny_pair(model_type)
    if model_type == "deepseek_v3":
        ours.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    else:
        attend = AttentionInterface._global_mapping["attnkit"]

        def reading(module, query, key, *args, **kwargs):
            return attend(module, query, key + 0, *args, **kwargs)

        monkeypatch.setitem(AttentionInterface._global_mapping, "attnkit", reading)
    assert_batch_equals_each_alone(stock, ours, prompts_of(23, 1, 6), max_batch_tokens=13)


def test_a_model_that_builds_its_own_mask_is_refused():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    _, ours = pair_of(AutoConfig.for_model("doge", vocab_size=VOCABULARY, **sizes))
    settings = ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=32)
    results = ours.generate_batch(prompts_of(5), GenerationConfig(max_new_tokens=2), settings)
    assert ["builds a mask of its own" in result.error for result in results.values()] == [True]
