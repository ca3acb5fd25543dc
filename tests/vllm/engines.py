"""Starts vLLM's engine in this process, and compares what it generates with transformers."""

import collections
import contextlib
import functools
import gc
import inspect

import pytest
import torch
from tiny_models import SIZES, VOCABULARY, tiny_config
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import attnkit
from attnkit._vllm import indexer, latent, standard, steps

CHUNK = 48
PAGE = 16
NEW_TOKENS = 6
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@contextlib.contextmanager
def engine(model, **options):
    defaults = {
        "dtype": "float32",
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": 8 << 20,
        "max_model_len": 256,
        "max_num_seqs": 4,
        "max_num_batched_tokens": CHUNK,
        "block_size": PAGE,
        "enable_chunked_prefill": True,
        "enable_prefix_caching": True,
        "kernel_config": {"enable_jit_warmup": False},
    }
    llm = LLM(str(model), **defaults | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        del llm
        gc.collect()
        cleanup_dist_env_and_memory()


def saved(folder, config, auto_class=AutoModelForCausalLM):
    """A random model with eager attention, which is also in ``folder``."""
    torch.manual_seed(0)
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    # The padding token can be generated too, and its embedding of zeros would tie all an indexer's scores.
    model.get_input_embeddings().weight.data[0].normal_(std=0.2)
    model.save_pretrained(folder)
    return model


def saved_tiny(folder, model_type, **changes):
    # DeepSeek's layers are all dense here, as vLLM's kernel for its experts is compiled code.
    dense = {"first_k_dense_replace": 9} if "kv_lora_rank" in SIZES[model_type] else {}
    return saved(folder, tiny_config(model_type, max_position_embeddings=256, **dense | changes))


def prompt_batches(vocabulary=VOCABULARY):
    """The longest prompts take several chunks, and the second batch starts with the first one's prefix."""
    generator = torch.Generator().manual_seed(1)

    def tokens(count):
        return torch.randint(2, vocabulary, (count,), generator=generator).tolist()

    prefix = tokens(4 * PAGE + 5)
    return [tokens(3), prefix + tokens(40), tokens(21)], [prefix + tokens(2), prefix + tokens(60), tokens(1)]


def generate(llm, prompts, **options):
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, **options)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)


@torch.no_grad()
def log_probabilities(model, prompt, tokens):
    """transformers' log-probabilities [tokens, vocabulary] before each generated token."""
    logits = model(torch.tensor([[*prompt, *tokens[:-1]]]), use_cache=False).logits
    return logits[0, -len(tokens) :].log_softmax(-1)


def assert_greedy(model, results):
    """Each token is the one that transformers would choose after those before it."""
    for result in results:
        tokens, got = result.outputs[0].token_ids, result.outputs[0].logprobs
        wanted = log_probabilities(model, result.prompt_token_ids, tokens)
        assert list(tokens) == wanted.argmax(-1).tolist()
        assert len(tokens) == NEW_TOKENS
        if got is not None:
            got = torch.tensor([each[token].logprob for each, token in zip(got, tokens, strict=True)])
            torch.testing.assert_close(got, wanted.amax(-1), atol=2e-4, rtol=1e-4)


def assert_generates_like(model, llm):
    """Runs chunked prefills, decodes and cached prefixes, and returns the calls of our operators."""
    first, second = prompt_batches(model.config.vocab_size)
    with calls_of_ours() as calls:
        results = generate(llm, first, logprobs=0) + generate(llm, second, logprobs=0)
    assert_greedy(model, results)
    assert results[4].num_cached_tokens == 4 * PAGE
    assert max(len(call["key"]) for call in calls["write_kv_cache"]) == CHUNK
    return calls


@contextlib.contextmanager
def calls_of_ours():
    """For each of our operators, the arguments of its calls by name."""
    calls = collections.defaultdict(list)

    def recorded(operator, function):
        def call(*arguments, **options):
            bound = inspect.signature(operator).bind(*arguments, **options)
            bound.apply_defaults()
            calls[operator.__name__].append(bound.arguments)
            return function(*arguments, **options)

        return call

    def call_kernel(operator, *arguments, **options):
        return recorded(operator, functools.partial(original, operator))(*arguments, **options)

    original = steps.call_kernel
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attnkit, "attention", recorded(attnkit.attention, attnkit.attention))
        for module in indexer, latent, standard, steps:
            patch.setattr(module, "call_kernel", call_kernel)
        yield calls
