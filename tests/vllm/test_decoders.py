import pytest
import torch
from engines import (
    NEW_TOKENS,
    SMOL,
    assert_generates_like,
    assert_greedy,
    calls_of_ours,
    engine,
    generate,
    prompt_batches,
    saved,
    saved_tiny,
)
from tiny_models import VOCABULARY, WINDOW
from transformers import AutoModelForCausalLM, BloomConfig
from transformers.models.llama.modeling_llama import eager_attention_forward


def test_smollm2_gives_the_greedy_tokens_of_transformers():
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
    with engine(SMOL, kv_cache_memory_bytes=64 << 20) as llm:
        calls = assert_generates_like(model, llm)["paged_attention"]
    layers = model.config.num_hidden_layers
    steps = [calls[i : i + layers] for i in range(0, len(calls), layers)]
    assert all(len({id(call["plan"]) for call in step}) == 1 for step in steps)
    assert len({id(step[0]["plan"]) for step in steps}) == len(steps) > 2 * NEW_TOKENS
    # Each layer reads the memory that vLLM allocated, in every step.
    assert len({call["key_cache"].data_ptr() for call in calls}) == layers
    assert any(call["share_prefixes"] for call in calls)


@pytest.mark.parametrize(
    ("model_type", "changes", "option"),
    [
        ("mistral", {"head_dim": 72}, "window"),
        ("gpt_oss", {}, "sinks"),
        ("gemma2", {}, "softcap"),
    ],
)
def test_a_tiny_model_gives_the_greedy_tokens_of_transformers(tmp_path, model_type, changes, option):
    model = saved_tiny(tmp_path, model_type, **changes)
    with engine(tmp_path) as llm:
        calls = assert_generates_like(model, llm)["paged_attention"]
    assert all(call[option] is not None for call in calls)
    assert WINDOW in {call["window"] for call in calls}


def test_alibi(tmp_path):
    model = saved(
        tmp_path, BloomConfig(vocab_size=VOCABULARY, hidden_size=60, n_head=6, initializer_range=0.2)
    )
    for block in model.transformer.h:
        block.mlp.gelu_impl = torch.nn.GELU()  # as in vLLM, where transformers has an approximation
    with engine(tmp_path) as llm:
        calls = assert_generates_like(model, llm)["paged_attention"]
    assert all(call["alibi_slopes"] is not None for call in calls)


def test_speculative_tokens(tmp_path):
    model = saved_tiny(tmp_path / "target", "llama")
    # A draft with the target's weights has its tokens accepted, and one with noise has some rejected.
    draft = saved_tiny(tmp_path / "draft", "llama")
    draft.lm_head.weight.data += 0.1 * torch.randn_like(draft.lm_head.weight)
    draft.save_pretrained(tmp_path / "draft")
    speculation = {"method": "draft_model", "model": str(tmp_path / "draft"), "num_speculative_tokens": 3}
    with engine(tmp_path / "target", speculative_config=speculation) as llm, calls_of_ours() as calls:
        results = generate(llm, prompt_batches()[0])
    assert_greedy(model, results)
    assert any(set(call["query_lens"].tolist()) == {4} for call in calls["paged_attention"])


@pytest.mark.parametrize(
    ("kv_cache_dtype", "stored"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
def test_an_fp8_cache_gives_what_rounded_keys_and_values_give(tmp_path, kv_cache_dtype, stored):
    model = saved_tiny(tmp_path, "llama", num_hidden_layers=1)

    def attend_to_rounded(module, query, key, value, *arguments, **options):
        key, value = (x.to(stored).float() for x in (key, value))
        return eager_attention_forward(module, query, key, value, *arguments, **options)

    with engine(tmp_path, kv_cache_dtype=kv_cache_dtype) as llm, pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.models.llama.modeling_llama.eager_attention_forward", attend_to_rounded)
        calls = assert_generates_like(model, llm)["paged_attention"]
    assert {call["key_cache"].dtype for call in calls} == {stored}
