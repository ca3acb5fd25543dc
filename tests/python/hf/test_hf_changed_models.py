"""What people do to models: patches, adapters, removed layers and compiling. None may change an answer."""

import copy
import functools
import gc
import sys
import weakref

import peft
import pytest
import torch
from tiny_models import (
    VOCABULARY,
    assert_same_generation,
    assert_same_logits,
    generate,
    left_padded,
    tiny_pair,
)
from torch._dynamo.testing import CompileCounter
from transformers import LlamaForCausalLM

import attnkit.hf
from attnkit.hf import PagedCache

FIRST = "model.layers.0.self_attn"


def path_names(model):
    return {path.name for path in attnkit.hf.paths(model).values()}


def halved(function):
    def patched(*args, **kwargs):
        first, *rest = function(*args, **kwargs)
        return first / 2, *rest

    return patched


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        *(
            (kind, "fused rope")
            for kind in ("llama", "gemma", "gemma2", "gemma3_text", "granite", "mistral", "qwen2", "qwen3")
        ),
        *((kind, "absorbed") for kind in ("deepseek_v2", "deepseek_v3")),
        *((kind, "sparse") for kind in ("deepseek_v32", "glm_moe_dsa")),
        *((kind, "paged") for kind in ("gpt2", "olmo2", "falcon_h1")),
    ],
)
def test_stock_code_takes_its_fastest_path(model_type, name):
    """If transformers changes a forward pass, check the shortcut against it, and add its fingerprint."""
    ours = tiny_pair(model_type)[1]
    assert attnkit.hf.paths(ours) == {}
    generate(ours, left_padded(20, 7), max_new_tokens=2)
    assert len(attnkit.hf.paths(ours)) == ours.config.num_hidden_layers
    assert path_names(ours) == {name}
    assert {bool(path.reason) for path in attnkit.hf.paths(ours).values()} == {name == "paged"}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("model_type", "target"),
    [
        ("llama", "LlamaAttention.forward"),
        ("llama", "apply_rotary_pos_emb"),
        ("qwen3", "rotate_half"),
        ("deepseek_v3", "DeepseekV3Attention.forward"),
        ("deepseek_v3", "DeepseekV3Attention.expand_kv"),
        ("deepseek_v32", "DeepseekV32Indexer.forward"),
        ("deepseek_v32", "select_indexer_tokens"),
        ("glm_moe_dsa", "build_attention_mask_from_topk"),
    ],
)
def test_a_patch_of_transformers_code_counts(model_type, target, when, monkeypatch):
    stock, ours = tiny_pair(model_type)
    inputs = left_padded(20, 20)
    unpatched = generate(stock, inputs, max_new_tokens=4).logits
    *classes, name = target.split(".")
    owner = functools.reduce(getattr, classes, sys.modules[type(stock).__module__])
    function = getattr(owner, name)

    @functools.wraps(function, updated=())
    def patched(*args, **kwargs):
        result = function(*args, **kwargs)
        if isinstance(result, tuple):
            return result[0] / 2, *result[1:]
        return result / 2 if name == "rotate_half" else result.flip(-2)

    monkeypatch.setattr(owner, name, patched)
    ours = attnkit.hf.enable(ours) if when == "before" else ours
    got = assert_same_generation(stock, ours, inputs, max_new_tokens=4)
    assert not torch.allclose(got.logits[0], unpatched[0], atol=1e-3) or not torch.allclose(
        got.logits[3], unpatched[3], atol=1e-3
    )
    assert name in attnkit.hf.paths(ours)[FIRST].reason


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_a_patch_of_one_module_counts(model_type):
    def patch(model):
        module = model.get_submodule(FIRST)
        module.forward = halved(module.forward)
        return model

    stock, ours = tiny_pair(model_type)
    patched_before, patched_after = attnkit.hf.enable(patch(copy.deepcopy(stock))), patch(ours)
    patch(stock)
    for model in patched_before, patched_after:
        assert_same_generation(stock, model, left_padded(9), max_new_tokens=4)
    assert "its forward is patched" in attnkit.hf.paths(patched_before)[FIRST].reason
    assert_same_generation(stock, attnkit.hf.disable(patched_after), left_padded(9), max_new_tokens=4)


@pytest.mark.parametrize(
    ("model_type", "part", "change"),
    [
        ("deepseek_v3", "kv_b_proj", torch.tanh),
        ("deepseek_v3", "kv_a_layernorm", lambda x: x * torch.arange(len(x)).view(-1, 1, 1)),
        ("qwen3", "q_norm", lambda x: x * torch.arange(4).view(4, 1)),
        ("gemma3_text", "k_norm", lambda x: x * torch.arange(2).view(2, 1, 1)),
        ("glm_moe_dsa", "indexer", lambda x: x.flip(0)),
    ],
)
def test_a_hook_sees_the_shapes_of_stock_code_and_counts(model_type, part, change):
    stock, ours = tiny_pair(model_type)
    for model in stock, ours:
        model.get_submodule(f"{FIRST}.{part}").register_forward_hook(lambda module, inputs, out: change(out))
    assert_same_generation(stock, ours, left_padded(20, 20), max_new_tokens=4)


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_a_swapped_class_counts(model_type):
    stock, ours = tiny_pair(model_type)
    for module in (model.get_submodule(FIRST) for model in (stock, ours)):
        module.__class__ = type("Halved", (type(module),), {"forward": halved(type(module).forward)})
    assert_same_generation(stock, ours, left_padded(9), max_new_tokens=3)


def test_a_hook_on_all_modules_counts():
    def on_expansion(module, inputs, out):
        return out.tanh() if getattr(module, "in_features", 0) == 32 else None

    with torch.nn.modules.module.register_module_forward_hook(on_expansion):
        assert_same_generation(*tiny_pair("deepseek_v3"), left_padded(9), max_new_tokens=3)


def test_a_cache_with_its_own_update_counts():
    class Halving(PagedCache):
        def update(self, keys, values, *args, **kwargs):
            return super().update(keys, values / 2, *args, **kwargs)

    inputs = left_padded(9)
    assert_same_logits(
        *(generate(m, inputs, cache=Halving(m.config), max_new_tokens=3).logits for m in tiny_pair())
    )


def test_a_layer_with_its_own_forward_pass_takes_the_choice_of_a_shortcut():
    stock, ours = tiny_pair("glm_moe_dsa")
    ours.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    assert_same_generation(stock, ours, left_padded(9, 4), max_new_tokens=8)
    assert path_names(ours) == {"sparse", "dense"}


def test_code_that_edits_the_mask_in_place_counts():
    def hide_second_key(module, args, kwargs):
        kwargs["attention_mask"][..., 1] = -1e9

    stock, ours = tiny_pair()
    for model in stock, ours:
        model.model.layers[1].register_forward_pre_hook(hide_second_key, with_kwargs=True)
    assert_same_generation(stock, ours, left_padded(9, 9), max_new_tokens=4)


def test_a_model_class_from_another_file():
    stock, _ = tiny_pair()
    ours = type("OwnModel", (LlamaForCausalLM,), {"__module__": "nowhere"})(
        copy.deepcopy(stock.config)
    ).eval()
    ours.load_state_dict(stock.state_dict())
    assert_same_generation(stock, attnkit.hf.enable(ours), left_padded(9, 4), max_new_tokens=4)
    assert path_names(ours) == {"fused rope"}


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("removed", [0, 1])
def test_a_removed_layer(model_type, removed):
    changes = {"num_hidden_layers": 3} | (
        {"layer_types": ["sliding_attention"] * 3} if model_type == "qwen2" else {}
    )
    stock, ours = tiny_pair(model_type, **changes)
    for model in stock, ours:
        del model.model.layers[removed]
    inputs = left_padded(20, 7)
    assert_same_logits(
        generate(ours, inputs, max_new_tokens=5).logits,
        generate(stock, inputs, max_new_tokens=5, use_cache=False).logits,
    )


def test_a_layer_with_fewer_heads():
    stock, ours = tiny_pair()
    for model in stock, ours:
        module = model.get_submodule(FIRST)
        for name, channels in ("q_proj", 32), ("k_proj", 16), ("v_proj", 16):
            getattr(module, name).weight.data = getattr(module, name).weight.data[:channels]
        module.o_proj.weight.data = module.o_proj.weight.data[:, :32]
    assert_same_generation(stock, ours, left_padded(20, 7), max_new_tokens=5, num_beams=2)


def with_adapters(model, config, names=("default",)):
    torch.manual_seed(5)
    model = peft.get_peft_model(model, config, names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    return model.eval()


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "deepseek_v32"])
def test_several_lora_adapters_in_a_batch_on_every_projection(model_type):
    config = peft.LoraConfig(
        r=2, target_modules=r".*self_attn\.(\w+_proj\w*|indexer\.w(k|q_b))", init_lora_weights=False
    )
    stock, ours = (with_adapters(model, config, ("a", "b")) for model in tiny_pair(model_type))
    inputs = left_padded(20, 20, 9)
    assert_same_generation(stock, ours, inputs, max_new_tokens=5, adapter_names=["a", "b", "__base__"])
    assert path_names(ours) == {"fused rope" if model_type == "llama" else "dense"}
    ids = inputs["input_ids"][:2]
    for model in stock, ours:
        model(ids, labels=ids).loss.backward()
    gradients = [{n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in (ours, stock)]
    assert gradients[0]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
def test_prefix_tuning(model_type):
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    stock, ours = (with_adapters(model, copy.deepcopy(config)) for model in tiny_pair(model_type))
    inputs = left_padded(4, 4)
    assert_same_generation(stock, ours, inputs, max_new_tokens=8)
    for model in stock, ours:
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.testing.assert_close(
        *(m.prompt_encoder.default.embedding.weight.grad for m in (ours, stock)), atol=1e-5, rtol=1e-4
    )


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounter()
    torch.compiler.reset()


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3"])
def test_a_compiled_forward_pass_generates_in_three_graphs(model_type, compiler):
    stock, ours = tiny_pair(model_type, first_k_dense_replace=2)
    ours.forward = torch.compile(ours.forward, fullgraph=True, backend=compiler)
    assert_same_generation(stock, ours, left_padded(20, 7), max_new_tokens=20)
    assert compiler.frame_count <= 3


@torch.no_grad()
def test_compiled_and_eager_steps_share_a_cache(compiler):
    stock, ours = tiny_pair("qwen2")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    ids, cache = torch.randint(2, VOCABULARY, (2, 24)), PagedCache(ours.config)
    steps = zip((ours, compiled, ours), ids.split([20, 3, 1], 1), strict=True)
    assert_same_logits(
        torch.cat([model(chunk, cache=cache).logits for model, chunk in steps], 1), stock(ids).logits
    )


@pytest.mark.parametrize("reads_mask", [False, True])
def test_layers_that_are_compiled_one_by_one(reads_mask, compiler):
    def with_bias(module, args, kwargs):
        mask = kwargs["attention_mask"]
        return args, kwargs | {"attention_mask": mask + torch.arange(mask.shape[-1]) % 3}

    stock, ours = tiny_pair(num_hidden_layers=1)
    for model in (stock, ours) if reads_mask else ():
        model.get_submodule(FIRST).register_forward_pre_hook(with_bias, with_kwargs=True)
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_same_generation(stock, ours, left_padded(20, 7), max_new_tokens=3)


def test_a_compiled_model_keeps_an_int8_cache(compiler):
    _, ours = tiny_pair(kv_dtype=torch.int8, num_hidden_layers=1)
    inputs = left_padded(20, 7)
    wanted = generate(ours, inputs, max_new_tokens=2)
    ours.forward = torch.compile(ours.forward, backend=compiler)
    got = generate(ours, inputs, max_new_tokens=2)
    assert got.cache.nbytes == wanted.cache.nbytes
    assert_same_logits(got.logits, wanted.logits)


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v32"])
def test_a_model_and_its_cache_are_freed_at_once(model_type):
    ours = tiny_pair(model_type)[1]
    gc.collect()
    gc.disable()
    try:
        cache = generate(ours, left_padded(20, 7), max_new_tokens=2).cache
        parts = [*map(weakref.ref, ours.parameters()), weakref.ref(cache.layers[0]._store)]
        del ours, cache
        assert not any(part() is not None for part in parts)
    finally:
        gc.enable()
