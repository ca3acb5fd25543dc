import pytest
import torch
from engines import (
    assert_generates_like,
    calls_of_ours,
    engine,
    generate,
    log_probabilities,
    prompt_batches,
    saved_tiny,
)
from tiny_models import TOP_K


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3"])
def test_mla_gives_the_greedy_tokens_of_transformers(tmp_path, model_type):
    model = saved_tiny(tmp_path, model_type)
    with engine(tmp_path) as llm:
        calls = assert_generates_like(model, llm)
    assert calls["paged_attention"]
    assert any(len(call["key"]) > len(call["query"]) for call in calls["attention"])  # over cached latents


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [("deepseek_v32", {}), ("glm_moe_dsa", {"index_topk_pattern": "FSF", "indexer_rope_interleave": True})],
)
def test_sparse_mla_gives_the_greedy_tokens_of_transformers(tmp_path, model_type, changes):
    model = saved_tiny(tmp_path, model_type, **changes)
    with engine(tmp_path) as llm:
        calls = assert_generates_like(model, llm)
    assert {call["top_k"] for call in calls["lightning_indexer"]} == {TOP_K}
    assert calls["sparse_attention"]
    assert any(call["mask"] is not None for call in calls["attention"])  # a prefill, expanded


@pytest.mark.slow
def test_compiled_sparse_mla_runs_the_indexer_before_attention(tmp_path):
    model = saved_tiny(tmp_path, "deepseek_v32")
    with engine(tmp_path, enforce_eager=False) as llm:
        assert llm.llm_engine.vllm_config.compilation_config.backend == "inductor"
        calls = assert_generates_like(model, llm)
    assert calls["sparse_attention"]


def test_sparse_mla_with_fp8_caches_stores_codes_and_stays_near(tmp_path):
    model = saved_tiny(tmp_path, "deepseek_v32", initializer_range=0.05)
    with engine(tmp_path, kv_cache_dtype="fp8") as llm, calls_of_ours() as calls:
        results = generate(llm, prompt_batches()[0], logprobs=0)
    for name in "lightning_indexer", "sparse_attention":
        assert {call["key_cache"].dtype for call in calls[name]} == {torch.float8_e4m3fn}
    # The exact check of fp8 is in test_layers.py. Here a prompt within top_k has no choice for fp8 to change.
    result = results[0].outputs[0]
    wanted = log_probabilities(model, results[0].prompt_token_ids, result.token_ids)
    for token, got, exact in zip(result.token_ids, result.logprobs, wanted, strict=True):
        assert got[token].logprob == pytest.approx(float(exact[token]), abs=2**-4)
