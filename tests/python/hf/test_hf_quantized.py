"""Quantised caches in transformers' models."""

import copy
import pickle
import random

import pytest
import torch
from tiny_models import VOCABULARY, generate, left_padded, tiny_config, tiny_pair
from transformers import DynamicCache

import attnkit.hf
from attnkit.hf import PagedCache

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FORMATS = [torch.int8, "int4", E4M3, E5M2]
DENSE = {"first_k_dense_replace": 2}  # so that no choice of experts can flip


@torch.no_grad()
def logits_in_chunks(model, ids, chunks):
    cache = PagedCache(model.config)
    return torch.cat([model(chunk, cache=cache).logits for chunk in ids.split(chunks, 1)], 1)


@torch.no_grad()
def relative_error(stock, kv_dtype, ids, chunks):
    got, wanted = (
        logits_in_chunks(attnkit.hf.enable(copy.deepcopy(stock), kv_dtype), ids, chunks),
        stock(ids).logits,
    )
    return float((got - wanted).norm() / wanted.norm())


def offset_in_the_slowest_channel(attention):
    attention.k_proj.bias.view(2, 16)[:, 7] = 100


def range_in_pair(pair):
    def plant(attention):
        attention.k_proj.weight.view(2, 2, 8, -1)[:, :, pair] *= 64
        attention.q_proj.weight.view(4, 2, 8, -1)[:, :, pair] /= 64

    return plant


def small_latent(attention):
    attention.kv_a_layernorm.weight /= 10
    attention.kv_b_proj.weight *= 10


@pytest.mark.parametrize(
    ("model_type", "changes", "plant"),
    [
        ("qwen2", {"layer_types": ["full_attention"] * 2}, offset_in_the_slowest_channel),
        ("llama", {}, range_in_pair(0)),
        ("llama", {}, range_in_pair(7)),
        ("deepseek_v3", DENSE, small_latent),
    ],
)
@pytest.mark.parametrize("kv_dtype", [torch.int8, "int4"], ids=str)
@pytest.mark.parametrize("chunks", [[70], [1] * 6 + [56] + [1] * 8], ids=["whole", "steps"])
@torch.no_grad()
def test_an_outlier_in_the_keys_does_not_hurt(model_type, changes, plant, kv_dtype, chunks):
    stock, ids = tiny_pair(model_type, **changes)[0], torch.randint(2, VOCABULARY, (4, 70))
    without = relative_error(stock, kv_dtype, ids, chunks)
    for layer in stock.model.layers:
        plant(layer.self_attn)
    assert without < (0.025 if kv_dtype == torch.int8 else 0.3)
    assert relative_error(stock, kv_dtype, ids, chunks) < 1.25 * without


@pytest.mark.parametrize(
    ("model_type", "path"),
    [("gemma2", "fused rope"), ("gpt2", "paged"), ("deepseek_v3", "absorbed"), ("deepseek_v32", "sparse")],
)
@pytest.mark.parametrize("kv_dtype", [*FORMATS, torch.bfloat16], ids=str)
@torch.no_grad()
def test_each_path_attends_over_what_the_cache_holds(model_type, path, kv_dtype):
    """The stock model gets the same cache, and so copies of its keys and values as floats."""
    stock, ours = tiny_pair(model_type, kv_dtype, num_hidden_layers=1, layer_types=None)
    inputs, cache = left_padded(66, 40), PagedCache(ours.config)
    ids, mask = inputs.values()
    ours(ids[:, :60], attention_mask=mask[:, :60], cache=cache)
    for start, end in (60, 61), (61, 65), (65, 66):
        step = {"input_ids": ids[:, start:end], "attention_mask": mask[:, :end]}
        wanted = stock(**step, cache=cache.fork()).logits
        torch.testing.assert_close(ours(**step, cache=cache).logits, wanted, atol=2e-3, rtol=0)
    assert [taken.name for taken in attnkit.hf.paths(ours).values()] == [path]


@pytest.mark.parametrize(
    ("kv_dtype", "key_bytes", "value_bytes"),
    [
        (torch.int8, 18, 20),
        ("int4", 12, 16),
        (E4M3, 20, 20),
        ((torch.int8, "int4"), 18, 16),
        ((None, E5M2), 64, 20),
        ((torch.float16, torch.bfloat16), 32, 32),
    ],
    ids=str,
)
def test_nbytes_counts_all_that_is_held(kv_dtype, key_bytes, value_bytes):
    cache = generate(tiny_pair(kv_dtype=kv_dtype)[1], left_padded(127, 9), max_new_tokens=1).cache
    residuals = 32 * 2 * 16 + 4 * 4 if kv_dtype == "int4" else 0  # for the unfinished page, and their table
    assert cache.nbytes == 2 * 2 * (128 * 2 * (key_bytes + value_bytes) + residuals)  # layers, rows
    assert cache.nbytes < len(pickled := pickle.dumps(cache)) < cache.nbytes + 15000
    assert torch.equal(pickle.loads(pickled).layers[1].values, cache.layers[1].values)


@pytest.mark.parametrize("model_type", ["gemma2", "deepseek_v3"])
@pytest.mark.parametrize(
    ("kv_dtype", "step"), [(torch.int8, 5.5 / 255 * 1.25 * 3**0.5), ("int4", 5 / 15)], ids=str
)
def test_any_use_of_the_protocol_keeps_the_keys_and_leaves_forks_alone(
    model_type, kv_dtype, step, seeds, tmp_path
):
    """Each pair is a PagedCache and its twin in floats. tests/python/ops/test_cache.py explains the steps."""
    config, heads = tiny_config(model_type), 1 if model_type == "deepseek_v3" else 2
    spread, offset, errors = 2.0 ** torch.randint(-9, 10, (8,)), 100 * torch.randn(8), []
    for seed in seeds(4):
        draw = random.Random(seed)
        pairs = [(PagedCache(config, kv_dtype), DynamicCache(config=config))]
        for _ in range(80):
            ours, stock = pair = draw.choice(pairs)
            others = [
                (x, copy.copy(x.layers[1]).keys) for x, _ in pairs if x is not ours and x.get_seq_length()
            ]
            length, action = stock.get_seq_length(), draw.randrange(25)
            rows = len(stock.layers[0].keys) if length else 2
            if action > 4 or length < 6:
                tokens = draw.choice([1, 1, 1, 1, 2, 3, 20])
                for layer in range(2):
                    keys, values = torch.randn(2, rows, heads, tokens, 8)
                    for cache in pair:
                        cache.update((keys + offset) * spread, values, layer)
            elif action == 0 and model_type != "gemma2":
                ours.crop(-4), stock.crop(-4)
            elif action == 1:
                chosen = torch.tensor(draw.choices(range(rows), k=draw.randint(1, 3)))
                ours.reorder_cache(chosen), stock.reorder_cache(chosen)
            elif len(pairs) < 3 and action == 2:
                ours.save(tmp_path / "cache")
                pairs.append((PagedCache.load(tmp_path / "cache", config), copy.deepcopy(stock)))
            elif len(pairs) < 3:
                pairs.append((ours.fork() if action == 3 else copy.deepcopy(ours), copy.deepcopy(stock)))
            assert all(torch.equal(copy.copy(x.layers[1]).keys, keys) for x, keys in others)
        for ours, stock in pairs:
            errors += [
                ((a.keys - b.keys) / spread).flatten() for a, b in zip(ours.layers, stock.layers, strict=True)
            ]
    assert torch.cat(errors).square().mean().sqrt() <= step / 12**0.5


@pytest.mark.parametrize("kv_dtype", [torch.int8, "int4"], ids=str)
def test_a_row_does_not_change_the_rows_that_share_its_pages(kv_dtype):
    keys, held = torch.randn(1, 2, 11, 8), []
    for other in 0, 1000:
        cache = PagedCache(tiny_config("llama", num_hidden_layers=1), kv_dtype)
        cache.update(keys[:, :, :10], keys[:, :, :10], 0)
        cache.batch_repeat_interleave(2)
        last = torch.cat([other * keys[:, :, 10:], keys[:, :, 10:]])
        cache.update(last, last, 0)
        fork = cache.fork()
        fork.update(other * last, last, 0)
        held.append(cache.layers[0].keys[1])
    assert torch.equal(*held)


def test_what_a_format_cannot_hold_is_refused():
    stock, ids = tiny_pair()[0], torch.ones(1, 2, dtype=torch.long)
    for kv_dtype in "int3", "int8", [torch.int8, "int4"], (torch.int8,), (torch.int8, torch.float64):
        with pytest.raises(ValueError, match=r"kv_dtype is .*, but needs torch.int8, .*'int4'"):
            attnkit.hf.enable(stock, kv_dtype)
    with pytest.raises(
        ValueError, match=r"kv_dtype is torch.float16, but needs .* the model's torch.bfloat16"
    ):
        attnkit.hf.enable(copy.deepcopy(stock).bfloat16(), torch.float16)
    with pytest.raises(ValueError, match="MLA's keys and values are one row"):
        tiny_pair("deepseek_v3", (torch.int8, "int4"))
    with pytest.raises(ValueError, match="a head has 15 channels, but int4 needs an even number"):
        logits_in_chunks(tiny_pair("gpt2", "int4", hidden_size=60)[1], ids, 2)
