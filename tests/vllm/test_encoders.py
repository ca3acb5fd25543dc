import pytest
import torch
from engines import NEW_TOKENS, SMOL, calls_of_ours, engine, prompt_batches, saved
from tiny_models import VOCABULARY
from transformers import (
    AutoModel,
    BertConfig,
    ModernBertConfig,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)
from vllm import SamplingParams

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 72, "num_attention_heads": 3, "intermediate_size": 64}
SIZES |= {"num_hidden_layers": 2, "max_position_embeddings": 256, "initializer_range": 0.2, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("config", "windows"),
    [(BertConfig(**SIZES), {None}), (ModernBertConfig(**SIZES, local_attention=16), {None, 9})],
    ids=["bert", "modernbert"],
)
def test_an_encoder_gives_the_embeddings_of_transformers(tmp_path, config, windows):
    model, prompts = saved(tmp_path, config, AutoModel), prompt_batches()[0]
    options = {"enable_chunked_prefill": False, "enable_prefix_caching": False, "max_num_batched_tokens": 256}
    options |= {"tokenizer": SMOL, "skip_tokenizer_init": False}  # a pooler needs one, even for token numbers
    pooling = {"pooling_type": "MEAN", "use_activation": False}
    with (
        engine(tmp_path, runner="pooling", pooler_config=pooling, **options) as llm,
        calls_of_ours() as calls,
    ):
        results = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        wanted = model(torch.tensor([prompt])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), wanted, atol=2e-4, rtol=1e-4)
    assert {call["window"] for call in calls["attention"]} == windows


@pytest.mark.slow
def test_whisper_gives_the_greedy_tokens_of_transformers():
    name, rate = "openai/whisper-tiny", 16000
    model, processor = (
        WhisperForConditionalGeneration.from_pretrained(name),
        WhisperProcessor.from_pretrained(name),
    )
    times = torch.arange(2 * rate) / rate
    sounds = [torch.sin(pitch * times * (1 + times)).numpy() for pitch in (900, 2500)]
    start = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    prompts = [{"prompt": start, "multi_modal_data": {"audio": (sound, rate)}} for sound in sounds]
    options = {
        "enable_chunked_prefill": False,
        "enable_prefix_caching": False,
        "max_num_batched_tokens": 3000,
    }
    with (
        engine(name, skip_tokenizer_init=False, kv_cache_memory_bytes=128 << 20, **options) as llm,
        calls_of_ours() as calls,
    ):
        sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)
        results = llm.generate(prompts, sampling, use_tqdm=False)
    for sound, result in zip(sounds, results, strict=True):
        tokens = list(result.outputs[0].token_ids)
        features = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
        logits = model(
            features, decoder_input_ids=torch.tensor([result.prompt_token_ids + tokens[:-1]])
        ).logits
        assert tokens == logits[0, -NEW_TOKENS:].argmax(-1).tolist()
    assert {call["query"].shape[1] for call in calls["attention"]} == {1500}  # the encoder's frames
    assert {call["causal"] for call in calls["paged_attention"]} == {True, False}
