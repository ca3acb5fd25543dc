import itertools
import json
import os
import pathlib
import random
import zlib

import pytest
import safetensors.torch
import torch
from tiny_models import assert_same_logits, generate, left_padded, tiny_config, tiny_pair

from attnkit.hf import PagedCache

STORED = pathlib.Path(__file__).parent / "stored"


@pytest.mark.parametrize(
    ("model_type", "form"),
    [
        *itertools.product(
            ["llama", "gpt_oss", "deepseek_v3", "glm_moe_dsa", "lfm2", "falcon_h1"],
            [None, torch.bfloat16, "int4"],
        ),
        *itertools.product(["gpt_oss", "deepseek_v3"], [torch.int8, torch.float8_e4m3fn]),
        ("llama", (torch.float32, torch.float8_e5m2)),
        ("llama", (torch.int8, "int4")),
        ("llama", torch.float16),
    ],
    ids=str,
)
def test_a_loaded_cache_goes_on_with_the_same_bits(model_type, form, tmp_path):
    """It is saved with 62 tokens, so it goes on in an unfinished page and fills that."""
    ours = tiny_pair(model_type, None if form == torch.bfloat16 else form)[1]
    ours = ours.bfloat16() if form == torch.bfloat16 else ours
    inputs = left_padded(60, 6)
    first = generate(ours, inputs, max_new_tokens=3)
    first.cache.save(tmp_path / "a b.safetensors")
    with torch.inference_mode():
        loaded = PagedCache.load(str(tmp_path / "a b.safetensors"), tiny_config(model_type))
    longer = {
        "input_ids": first.sequences,
        "attention_mask": torch.nn.functional.pad(inputs["attention_mask"], (0, 3), value=1),
    }
    got, wanted = (generate(ours, longer, cache=cache, max_new_tokens=4) for cache in (loaded, first.cache))
    if model_type != "gpt_oss":
        torch.testing.assert_close(got.logits, wanted.logits, atol=0, rtol=0)
    elif (
        form != torch.bfloat16
    ):  # a window's tokens start at another slot, which changes the order of the sums
        assert_same_logits(got.logits, wanted.logits)
    assert os.listdir(tmp_path) == ["a b.safetensors"]


def test_an_empty_cache(tmp_path):
    config = tiny_config("lfm2")
    PagedCache(config, torch.int8).save(tmp_path / "empty")
    loaded = PagedCache.load(tmp_path / "empty", config)
    assert (loaded.get_seq_length(), loaded.nbytes) == (0, 0)


def filled(model_type, kv_dtype):
    """A cache of 11 tokens whose numbers are whole, with 127 in each row, so that int8 rows are exact."""
    cache = PagedCache(tiny_config(model_type), kv_dtype)

    def numbers(*shape):
        x = (torch.arange(torch.Size(shape).numel()) * 37 % 101 - 50).view(shape).float()
        return x.index_fill(-1, torch.tensor([0]), 127)

    for layer in range(2):
        heads = 1 if model_type == "deepseek_v32" else 2
        cache.update(numbers(2, heads, 11, 4), -numbers(2, heads, 11, 2), layer)
        if model_type == "deepseek_v32":
            cache.update_compressed_states(numbers(2, 11, 3), layer, torch.arange(12).expand(2, -1), 11)
        if model_type == "falcon_h1":
            cache.update_conv_state(numbers(2, 3, 11), layer, conv_kernel_size=4)
            cache.update_recurrent_state(numbers(2, 2, 2), layer)
    return cache


@pytest.mark.parametrize(
    ("model_type", "kv_dtype"),
    [("gemma2", None), ("gemma2", torch.int8), ("deepseek_v32", torch.int8), ("falcon_h1", None)],
)
def test_files_of_version_1_open_whole(model_type, kv_dtype):
    name = f"version1-{model_type}{'-int8' if kv_dtype else ''}.safetensors"
    got, wanted = PagedCache.load(STORED / name, tiny_config(model_type)), filled(model_type, kv_dtype)
    assert got.get_seq_length() == 11
    for layers in zip(got.layers, wanted.layers, strict=True):
        for attribute in (
            "keys",
            "values",
            "compressed_states",
            "conv_states",
            "recurrent_states",
            "cumulative_length_linear",
        ):
            torch.testing.assert_close(*(getattr(layer, attribute, None) for layer in layers))
    assert got.nbytes <= wanted.nbytes


@pytest.mark.parametrize(
    ("model_type", "kv_dtype", "name"),
    [
        ("gemma2", (torch.int8, torch.float8_e4m3fn), "gemma2-int8-fp8"),
        ("gemma2", "int4", "gemma2-int4"),
        ("deepseek_v32", "int4", "deepseek_v32-int4"),
    ],
)
def test_files_with_scales_for_each_page_open_whole(model_type, kv_dtype, name, tmp_path):
    path = STORED / f"version1-{name}.safetensors"
    got, exact = PagedCache.load(path, tiny_config(model_type)), filled(model_type, None)
    for ours, wanted in zip(got.layers, exact.layers, strict=True):
        # The numbers span at most 177, and a code is within half of a fifteenth of that.
        torch.testing.assert_close((ours.keys, ours.values), (wanted.keys, wanted.values), atol=5.9, rtol=0)
    assert got.nbytes == filled(model_type, kv_dtype).nbytes
    got.save(tmp_path / "again")
    saved, stored = (safetensors.torch.load_file(x) for x in (tmp_path / "again", path))
    assert {name: x.tolist() for name, x in saved.items()} == {name: x.tolist() for name, x in stored.items()}


def test_any_damage_is_named(tmp_path, seeds):
    config, path = tiny_config("gemma2"), tmp_path / "cache"
    whole = (STORED / "version1-gemma2-int8.safetensors").read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    for seed in seeds(300):
        draw, damaged = random.Random(seed), bytearray(whole)
        place = draw.randrange(len(whole[:header_end].rstrip()) if seed % 2 else len(whole))
        if seed % 10 == 0:
            del damaged[place:]
        else:
            damaged[place] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"PagedCache.load: .*cache (is damaged|has format version)"):
            PagedCache.load(path, config)


def test_other_files_are_refused_with_the_cause(tmp_path):
    path, config = tmp_path / "cache", tiny_config("gemma2")
    with pytest.raises(FileNotFoundError):
        PagedCache.load(path, config)
    safetensors.torch.save_file({"weight": torch.ones(2)}, path)
    with pytest.raises(ValueError, match="holds no PagedCache"):
        PagedCache.load(path, config)
    safetensors.torch.save_file({}, path, {"format": "attnkit.PagedCache", "version": "2"})
    with pytest.raises(ValueError, match="has format version 2, but this attnkit reads up to 1"):
        PagedCache.load(path, config)


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("qwen2", {}, "its model_type is 'gemma2', and the config's is 'qwen2'"),
        ("gemma2", {"num_key_value_heads": 4}, "its num_key_value_heads is 2"),
        ("gemma2", {"sliding_window": 9}, "its sliding_window is 8"),
        ("gemma2", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, "its rope_theta is"),
        ("gemma2", {"name_or_path": "hub/base"}, "its name is 'tuned'.*set config.name_or_path"),
    ],
)
def test_a_file_for_another_model_is_refused(model_type, changes, cause, tmp_path):
    PagedCache(tiny_config("gemma2", name_or_path="hub/tuned")).save(tmp_path / "cache")
    PagedCache.load(
        tmp_path / "cache", tiny_config("gemma2", name_or_path="/models/tuned/", attention_dropout=0.5)
    )
    with pytest.raises(ValueError, match=f"is for another model: .*{cause}"):
        PagedCache.load(tmp_path / "cache", tiny_config(model_type, **changes))


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    path, cache = tmp_path / "cache", filled("gemma2", None)
    cache.save(path)
    old = path.read_bytes()

    def half_written(tensors, target, metadata):
        pathlib.Path(target).write_bytes(old[:100])
        raise KeyboardInterrupt

    monkeypatch.setattr(safetensors.torch, "save_file", half_written)
    with pytest.raises(KeyboardInterrupt):
        cache.save(path)
    cache.update(torch.ones(2, 2, 1, 4), torch.ones(2, 2, 1, 2), 0)
    with pytest.raises(ValueError, match="only 11 tokens are whole"):
        cache.save(path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (old, ["cache"])


def test_rows_that_were_half_reordered_are_neither_used_nor_saved(tmp_path, monkeypatch):
    cache = filled("gemma2", None)
    monkeypatch.setattr(cache.layers[1], "reorder_cache", None)
    with pytest.raises(TypeError):
        cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(ValueError, match="a change of its rows was cut short"):
        cache.save(tmp_path / "cache")
    with pytest.raises(ValueError, match="a change of its rows was cut short"):
        cache.update(torch.ones(2, 2, 1, 4), torch.ones(2, 2, 1, 2), 0)


def test_a_pruned_layer_keeps_its_own_length(tmp_path):
    cache = filled("llama", None)
    layer = cache.layers[1]
    layer.keys, layer.values = layer.keys[:, :, :8], layer.values[:, :, :8]
    cache.save(tmp_path / "cache")
    cache = PagedCache.load(tmp_path / "cache", tiny_config("llama"))
    assert [
        cache.update(torch.ones(2, 2, 1, 4), torch.ones(2, 2, 1, 2), i)[0].shape[2] for i in range(2)
    ] == [12, 9]


@pytest.mark.parametrize("fault", ["none", "length", "values", "model"])
def test_a_file_from_another_writer_has_to_keep_the_format(fault, tmp_path):
    """It is written as the manual says."""
    tensors = {
        f"layers.{i}.{part}": torch.randn(1, 2, 5, 16)
        for i in range(2)
        for part in ("keys", "values")
        if part != fault
    }
    cache = {
        "model": {"model_type": "llama"},
        "kv_dtype": None,
        "layers": [{"length": 4 if fault == "length" else 5}] * 2,
    }
    text = json.dumps({name: value for name, value in cache.items() if name != fault})
    checked = text.encode() + b"".join(
        f"{name} float32 [1, 2, 5, 16]".encode() + x.numpy().tobytes() for name, x in sorted(tensors.items())
    )
    metadata = {
        "format": "attnkit.PagedCache",
        "version": "1",
        "cache": text,
        "crc32": f"{zlib.crc32(checked):08x}",
    }
    safetensors.torch.save_file(tensors, tmp_path / "cache", metadata)
    if fault == "none":
        assert torch.equal(
            PagedCache.load(tmp_path / "cache", tiny_config("llama")).layers[1].keys, tensors["layers.1.keys"]
        )
    else:
        with pytest.raises(ValueError, match="is damaged: its parts do not agree"):
            PagedCache.load(tmp_path / "cache", tiny_config("llama"))
