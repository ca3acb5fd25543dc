"""Caches and models on a GPU.

The usual run pretends that there is one, and has the CPU's kernels. With ATTNKIT_TEST_CUDA the same tests run
on the CUDA kernels: on their stand-in, where the GPU is still pretended, or on a real one.
"""

import contextlib
import copy
import os
import pickle

import pytest
import torch
from pretend_gpu import PretendGpu, place_on_gpu
from tiny_models import VOCABULARY, assert_same_logits, generate, left_padded, tiny_pair
from transformers import ContinuousBatchingConfig, GenerationConfig

import attnkit.hf
from attnkit import _core
from attnkit.cache import PagedKVCache
from attnkit.hf import PagedCache

CUDA = os.environ.get("ATTNKIT_TEST_CUDA")
pytestmark = [pytest.mark.usefixtures("device")] if CUDA else []
pretended_only = pytest.mark.skipif(CUDA == "gpu", reason="only a pretended GPU lists what it is asked")


@pytest.fixture
def gpu():
    """Within the test, "cuda" works. It gives the PretendGpu, or None on a real one."""
    if CUDA == "gpu":
        yield None
    else:
        with PretendGpu().patches() as pretended, pretended:
            yield pretended
    attnkit.check_errors()


@contextlib.contextmanager
def never_waiting(gpu):
    if gpu is not None:
        gpu.clear()
        yield
        assert gpu.waits == []
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def pair_with_ours_on_gpu(model_type, kv_dtype=None):
    # transformers' own code waits for the GPU in its experts, and to look for padding in GPT-2's tokens.
    changes = {"first_k_dense_replace": 3} if model_type.startswith(("deepseek", "glm")) else {}
    stock = tiny_pair(model_type, **changes | ({"pad_token_id": None} if model_type == "gpt2" else {}))[0]
    ours = copy.deepcopy(stock)
    if CUDA == "gpu":
        ours.cuda()
    else:
        place_on_gpu([*ours.parameters(), *ours.buffers()])
    return stock, attnkit.hf.enable(ours, kv_dtype)


def on_gpu(inputs):
    return {name: x.cuda() for name, x in inputs.items()}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.int8, 0.05), ("int4", 0.4)])
def test_a_paged_kv_cache_forks_grows_and_decodes_without_waiting(gpu, dtype, tolerance, monkeypatch):
    monkeypatch.setattr("attnkit.cache._block_tables.SMALL_TABLES", 2)  # so the second step's are large
    cache = PagedKVCache(2, kv_heads=2, head_size=32, layers=3, dtype=dtype, device="cuda")
    rows = torch.randn(3, 3, 22, 2, 32)  # layers; keys, values and queries
    there = rows.cuda()
    with never_waiting(gpu):
        step = cache.append([first := cache.allocate()], 20)
        for layer in range(3):
            cache.write(layer, step, *there[layer, :2, :20])
        cache.grow(2)
        step, outs = cache.append([first, cache.fork(first)]), []
        for layer in range(3):
            cache.write(layer, step, *there[layer, :2, 20:])
            outs.append(cache.attend(layer, step, there[layer, 2, 20:], window=None if layer else 30))
    if gpu is not None:
        assert gpu.plans == ["paged_attention"] * 2
        assert {x["max_context_len"] for name, x in gpu.calls if name == "paged_attention"} == {21}
    for (keys, values, queries), out in zip(rows, outs, strict=True):
        for b in range(2):
            own = [*range(20), 20 + b]
            weights = (torch.einsum("hd,jhd->hj", queries[20 + b], keys[own]) / 32**0.5).softmax(1)
            wanted = torch.einsum("hj,jhd->hd", weights, values[own])
            torch.testing.assert_close(out[b].cpu(), wanted, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "path", "plans"),
    [
        ("llama", "fused rope", ["paged_attention"]),
        ("gemma2", "fused rope", ["paged_attention"] * 2),
        ("gpt2", "paged", ["paged_attention"]),
        ("falcon_h1", "paged", ["paged_attention"]),
        ("deepseek_v3", "absorbed", ["paged_attention"]),
        ("glm_moe_dsa", "sparse", ["lightning_indexer", "sparse_attention"]),
    ],
)
@pytest.mark.parametrize("lengths", [(31,), (31, 4)])
@torch.no_grad()
def test_a_decode_step_does_not_wait_and_plans_once(gpu, model_type, path, plans, lengths):
    """The second step starts a page, and makes the cache grow."""
    stock, ours = pair_with_ours_on_gpu(model_type)
    inputs = left_padded(*(length + 2 for length in lengths))
    wanted, (ids, mask) = stock(**inputs).logits, on_gpu(inputs).values()
    cache = PagedCache(ours.config)
    for start, end in (0, 31), (31, 32), (32, 33):
        padding = mask[:, :end] if len(lengths) > 1 else None
        with never_waiting(gpu) if start else contextlib.nullcontext():
            got = ours(ids[:, start:end], attention_mask=padding, cache=cache).logits
        assert_same_logits(got[:, -1].cpu(), wanted[:, end - 1])
        if start and gpu is not None:
            assert gpu.plans == plans
            assert 0 < len(gpu.uploads) <= len(plans)
            assert max(gpu.uploads) <= 80
            assert all(x["max_context_len"] <= end for name, x in gpu.calls if name == "paged_attention")
    assert {taken.name for taken in attnkit.hf.paths(ours).values()} == {path}


@pytest.mark.parametrize("kv_dtype", [torch.int8, "int4", torch.float8_e4m3fn], ids=str)
@torch.no_grad()
def test_a_quantised_cache_finishes_a_page_and_starts_one_without_waiting(gpu, kv_dtype):
    stock, ours = pair_with_ours_on_gpu("llama", kv_dtype)
    ids, cache = torch.randint(2, VOCABULARY, (1, 65)), PagedCache(ours.config)
    prompt, *tokens = ids.cuda().split([63, 1, 1], 1)
    ours(prompt, cache=cache)
    with never_waiting(gpu):
        fork = cache.fork()
        got = torch.cat([ours(token, cache=fork).logits for token in tokens], 1)
    wanted = stock(ids).logits[:, 63:]
    assert (got.cpu() - wanted).norm() < (0.05 if kv_dtype == torch.int8 else 0.4) * wanted.norm()


@pytest.mark.parametrize("model_type", ["gemma2", "deepseek_v32"])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"prefill_chunk_size": 7}, {"cache_implementation": "dynamic"}, {"use_cache": False}],
    ids=str,
)
def test_generate_gives_eager_attentions_logits(gpu, model_type, options):
    stock, ours = pair_with_ours_on_gpu(model_type)
    inputs, options = left_padded(18, 5), options | {"max_new_tokens": 3}
    got, wanted = generate(ours, on_gpu(inputs), **options), generate(stock, inputs, **options)
    assert_same_logits(torch.stack(got.logits).cpu(), torch.stack(wanted.logits))


@pytest.mark.parametrize(
    ("model_type", "kv_dtype"),
    [("gemma2", None), ("gemma2", torch.int8), ("gemma2", "int4"), ("deepseek_v32", None)],
)
@torch.no_grad()
def test_a_cache_is_forked_copied_saved_and_loaded(gpu, model_type, kv_dtype, tmp_path):
    _, ours = pair_with_ours_on_gpu(model_type, kv_dtype)
    ids, cache = torch.randint(2, VOCABULARY, (2, 21)).cuda(), PagedCache(ours.config)
    ours(ids[:, :20], cache=cache)
    cache.save(tmp_path / "cache")
    others = [cache.fork(), PagedCache.load(tmp_path / "cache", ours.config, "cuda")]
    if gpu is None:  # a pretended GPU loses track of memory that is copied whole
        others += [copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))]
    wanted = ours(ids[:, 20:], cache=cache).logits
    for other in others:
        other.batch_select_indices(torch.tensor([1]).cuda())
        assert_same_logits(ours(ids[1:, 20:], cache=other).logits.cpu(), wanted[1:].cpu())
        assert other.layers[1].keys.is_cuda
    if CUDA != "stand-in":  # which takes every tensor for a GPU's
        with pytest.raises(ValueError, match="gets keys on cuda:0, but needs them on its cpu"):
            ours(ids[:, 20:], cache=PagedCache.load(tmp_path / "cache", ours.config))


def generate_in_a_batch(model, prompts, **settings):
    settings = ContinuousBatchingConfig(page_size=4, num_blocks=64, max_batch_tokens=13, **settings)
    new = GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1)
    results = model.generate_batch([ids.tolist() for ids in prompts], new, settings).values()
    assert [result.error for result in results] == [None] * len(prompts)
    return [result.generated_tokens for result in results]


def generate_each(model, prompts):
    return [model.generate(ids[None], max_new_tokens=4)[0, -4:].tolist() for ids in prompts]


@pretended_only
def test_a_decode_step_of_continuous_batching_does_not_wait():
    """transformers' scheduler stays on the host, and only the model's forward pass is on the GPU."""
    stock, ours = tiny_pair("gemma2")
    prompts, decode_steps = torch.randint(2, VOCABULARY, (30,)).split([19, 2, 9]), []

    def enter(model, args, inputs):
        allocators = getattr(inputs["cache"], "cache_allocators", {})  # a first pass only measures
        place_on_gpu(
            [dict(inputs), [x.cache_tensor for x in allocators.values()], *ours.parameters(), *ours.buffers()]
        )
        gpu.clear()
        gpu.__enter__()

    def leave(model, args, inputs, result):
        gpu.__exit__(None, None, None)
        if inputs.get("max_length_q") == 1:
            decode_steps.append((gpu.waits, gpu.plans))

    ours.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
    ours.register_forward_hook(leave, with_kwargs=True, always_call=True)
    with PretendGpu().patches() as gpu:
        assert generate_in_a_batch(ours, prompts) == generate_each(stock, prompts)
    assert len(decode_steps) >= 3
    assert all(step == ([], ["paged_attention"] * 2) for step in decode_steps)


@pytest.mark.gpu_only
@pytest.mark.skipif(CUDA != "gpu", reason="transformers' scheduler needs CUDA's streams")
def test_continuous_batching_on_a_gpu():
    stock, ours = pair_with_ours_on_gpu("gemma2")
    prompts = torch.randint(2, VOCABULARY, (30,)).split([19, 2, 9])
    assert generate_in_a_batch(ours, prompts) == generate_each(stock, prompts)
    with pytest.raises(ValueError, match="has no CUDA graphs"):
        generate_in_a_batch(ours, prompts, use_cuda_graph=True)


def test_other_devices_are_refused_by_name(monkeypatch):
    sizes = {"pages": 1, "kv_heads": 1, "head_size": 8}
    with pytest.raises(ValueError, match="device is meta, but needs to be the CPU or an NVIDIA GPU"):
        attnkit.hf.enable(tiny_pair()[0].to("meta"))
    with pytest.raises(ValueError, match="device is gpu, but needs to be the CPU or an NVIDIA GPU"):
        PagedKVCache(**sizes, dtype=torch.int8, device="gpu")
    with pytest.raises(ValueError, match="device is cuda, but that needs a dtype of PyTorch's"):
        PagedKVCache(**sizes, dtype="float32", device="cuda")
    monkeypatch.setattr(_core, "has_cuda", lambda: False)
    with pytest.raises(ValueError, match="device is cuda, but this build of attnkit has no CUDA kernels"):
        PagedKVCache(**sizes, dtype=torch.int8, device="cuda")
