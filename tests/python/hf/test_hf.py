import copy
import pickle

import pytest
import torch
from tiny_models import (
    SIZES,
    VOCABULARY,
    WINDOW,
    assert_same_generation,
    assert_same_logits,
    generate,
    left_padded,
    pair_of,
    tiny_config,
    tiny_pair,
)
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
    DynamicCache,
    LlamaForCausalLM,
)

import attnkit.hf
from attnkit.hf import PagedCache

# One model for each way to keep a KV sequence: whole, in a window, in both, as latents, and with an indexer.
KINDS = ("llama", "mistral", "gpt_oss", "deepseek_v3", "glm_moe_dsa")


@pytest.mark.parametrize("model_type", SIZES)
@pytest.mark.parametrize("lengths", [(37,), (40, 3, 21)])
def test_each_family_generates_as_eager_attention_does(model_type, lengths):
    got = assert_same_generation(*tiny_pair(model_type), left_padded(*lengths), max_new_tokens=30)
    assert isinstance(got.cache, PagedCache)


@pytest.mark.parametrize("model_type", KINDS)
@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"cache_implementation": "dynamic"},
        {"prefill_chunk_size": 7},
    ],
    ids=str,
)
@pytest.mark.parametrize("lengths", [(30,), (30, 9)])
def test_other_ways_to_generate(model_type, options, lengths):
    assert_same_generation(*tiny_pair(model_type), left_padded(*lengths), **options)


@pytest.mark.parametrize("model_type", KINDS)
def test_rejected_drafts_are_cropped(model_type):
    stock, ours = tiny_pair(model_type)
    inputs = {"input_ids": torch.randint(2, VOCABULARY, (1, 9)).repeat(1, 3)}
    wanted = generate(stock, inputs, max_new_tokens=40)
    # A slightly different model has some drafts accepted, and a random one none.
    near = copy.deepcopy(ours)
    near.lm_head.weight.data += 0.05 * torch.randn_like(near.lm_head.weight)
    near.generation_config.assistant_confidence_threshold = 0
    for options in (
        {"prompt_lookup_num_tokens": 4},
        {"assistant_model": near},
        {"assistant_model": tiny_pair()[1]},
    ):
        got = generate(ours, inputs, max_new_tokens=40, **options)
        assert torch.equal(got.sequences, wanted.sequences)
        assert_same_logits(got.logits, wanted.logits)


@pytest.mark.parametrize("model_type", KINDS)
@pytest.mark.parametrize("turn", [(3, 3), (40, 2)])
def test_a_conversation_goes_on_from_its_cache(model_type, turn):
    stock, ours = tiny_pair(model_type)
    opening, reply = left_padded(31, 6), left_padded(*turn)
    first = generate(ours, opening)
    answered = torch.nn.functional.pad(opening["attention_mask"], (0, 20), value=1)
    longer = {
        "input_ids": torch.cat([first.sequences, reply["input_ids"]], 1),
        "attention_mask": torch.cat([answered, reply["attention_mask"]], 1),
    }
    wanted = generate(stock, longer)
    for cache in copy.deepcopy(first.cache), pickle.loads(pickle.dumps(first.cache)), first.cache:
        assert_same_logits(generate(ours, longer, cache=cache).logits, wanted.logits)


@pytest.mark.parametrize("model_type", KINDS)
def test_a_cache_that_the_caller_gives_is_kept_as_transformers_would_fill_it(model_type):
    stock, ours = tiny_pair(model_type)
    inputs, cache = left_padded(15), DynamicCache(config=stock.config)
    start = generate(ours, inputs, max_new_tokens=5, cache=cache).sequences
    assert cache.get_seq_length() == 19
    rest = generate(
        stock, {"input_ids": start, "attention_mask": torch.ones_like(start)}, max_new_tokens=15, cache=cache
    )
    assert_same_logits(rest.logits, generate(stock, inputs).logits[5:])


@pytest.mark.parametrize("model_type", SIZES)
def test_a_forward_pass_has_eager_attentions_logits_and_gradients(model_type):
    stock, ours = tiny_pair(model_type)
    inputs = left_padded(45, 20, 33)
    inputs["attention_mask"][2] = inputs["attention_mask"][2].flip(0)
    tokens = inputs["attention_mask"].bool()
    with torch.no_grad():
        assert_same_logits(ours(**inputs).logits[tokens], stock(**inputs).logits[tokens])
    for model in stock, ours:
        model(**inputs).logits[tokens].square().mean().backward()
    gradients = [{n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ["gemma2", "deepseek_v32"])
def test_gradient_checkpointing(model_type):
    stock, ours = tiny_pair(model_type)
    ours.train().activation_checkpointing_enable()
    ids = torch.randint(2, VOCABULARY, (2, 30))
    for model in stock, ours:
        model(ids, labels=ids).loss.backward()
    torch.testing.assert_close(
        *[m.model.embed_tokens.weight.grad for m in (ours, stock)], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3"])
@torch.no_grad()
def test_packed_rows_and_the_callers_own_masks(model_type):
    stock, ours = tiny_pair(model_type)
    ids = torch.randint(2, VOCABULARY, (2, 42))
    packed = {"position_ids": torch.arange(42)[None] % 15, "use_cache": False}
    assert_same_logits(ours(ids, **packed).logits, stock(ids, **packed).logits)
    mask = torch.randn(2, 1, 42, 42)
    wanted = stock(ids, attention_mask=mask).logits
    for cache in None, PagedCache(ours.config):
        assert_same_logits(ours(ids, attention_mask=mask, cache=cache).logits, wanted)


@torch.no_grad()
def test_the_callers_mask_covers_only_the_window_as_in_transformers():
    stock, ours = tiny_pair("mistral")
    ids, mask = torch.randint(2, VOCABULARY, (2, 28)), torch.randn(2, 1, 3, WINDOW + 2)
    logits = []
    for model, cache in (ours, PagedCache(ours.config)), (stock, DynamicCache(config=stock.config)):
        for chunk in ids[:, :25].split(5, 1):
            model(chunk, cache=cache)
        logits.append(model(ids[:, 25:], attention_mask=mask, cache=cache).logits)
    assert_same_logits(*logits)


@pytest.mark.parametrize("changes", [{"use_bidirectional_attention": True}, {"is_causal": False}], ids=str)
@pytest.mark.parametrize("lengths", [(3,), (30,), (30, 11)])
@torch.no_grad()
def test_bidirectional_gemma(changes, lengths):
    stock, ours = tiny_pair("gemma3_text", **changes)
    inputs = left_padded(*lengths)
    tokens = inputs["attention_mask"].bool()
    assert_same_logits(ours(**inputs).logits[tokens], stock(**inputs).logits[tokens])


def test_gemma_3_with_an_image():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        "gemma3",
        text_config=tiny_config("gemma3_text"),
        vision_config=vision | {"image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=1,
        initializer_range=0.2,
    )
    stock, ours = pair_of(config)
    projection = torch.randn(32, 64)
    for model in stock, ours:
        model.model.multi_modal_projector.mm_input_projection_weight.data = projection
    inputs = left_padded(30, 20) | {"pixel_values": torch.randn(2, 3, 16, 16)}
    inputs["input_ids"][:, 22:26] = 1
    inputs["token_type_ids"] = (inputs["input_ids"] == 1).long()
    assert isinstance(assert_same_generation(stock, ours, inputs).cache, PagedCache)
    stock.set_attn_implementation({"vision_config": "sdpa"})
    config = attnkit.hf.disable(attnkit.hf.enable(stock)).config
    assert [part._attn_implementation for part in (config.text_config, config.vision_config)] == [
        "eager",
        "sdpa",
    ]


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("precision", ["autocast", "bfloat16", "int8"])
def test_lower_precisions_are_close(model_type, precision):
    dense = {"first_k_dense_replace": 2} if model_type == "deepseek_v3" else {}
    experts = {"num_experts_per_tok": 4} if model_type == "gpt_oss" else {}  # so that no choice can flip
    stock, ours = tiny_pair(model_type, torch.int8 if precision == "int8" else None, **dense | experts)
    ids, cache = (
        torch.randint(2, VOCABULARY, (2, 24)),
        PagedCache(ours.config, torch.int8 if precision == "int8" else None),
    )
    ours = ours.bfloat16() if precision == "bfloat16" else ours
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
        got = torch.cat([ours(chunk, cache=cache).logits for chunk in ids.split([6, 16, 1, 1], 1)], 1)
    wanted = stock(ids).logits
    assert 0 < (got - wanted).norm() / wanted.norm() < 0.06


@pytest.mark.parametrize("model_type", ["gpt_oss", "glm_moe_dsa"])
def test_disable_restores_the_model(model_type):
    stock, ours = tiny_pair(model_type)
    ours = copy.deepcopy(attnkit.hf.enable(ours, torch.int8))
    assert attnkit.hf.disable(attnkit.hf.disable(ours)) is ours
    assert [vars(m).keys() for m in ours.modules()] == [vars(m).keys() for m in stock.modules()]
    assert not ours._forward_pre_hooks
    inputs = left_padded(20, 7)
    got = generate(ours, inputs)
    assert type(got.cache) is DynamicCache
    torch.testing.assert_close(got.logits, generate(stock, inputs).logits, atol=0, rtol=0)


def test_an_enabled_model_is_saved_as_any_other(tmp_path):
    stock, ours = tiny_pair()
    ours.save_pretrained(tmp_path)
    assert "attnkit" not in (tmp_path / "config.json").read_text()
    assert_same_generation(stock, LlamaForCausalLM.from_pretrained(tmp_path), left_padded(9))
    assert_same_generation(stock, pickle.loads(pickle.dumps(ours)), left_padded(9))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("how", ["lengths", "lengths and pages", "positions"])
def test_packed_documents_are_each_as_if_alone(model_type, how):
    stock, ours = tiny_pair(model_type)
    documents = [torch.randint(2, VOCABULARY, (length,)) for length in (13, 1, 30)]
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=how != "positions")
    inputs = collate([{"input_ids": ids.tolist()} for ids in documents])
    del inputs["labels"]
    if how == "positions" and model_type == "gpt_oss":
        pytest.skip("its own code does not look for documents in the positions")
    wanted = torch.cat([stock(ids[None]).logits for ids in documents], 1)
    extra = {"positions": {"use_cache": False}, "lengths and pages": {"cache": PagedCache(ours.config)}}
    got = ours(**inputs, **extra.get(how, {})).logits
    assert_same_logits(got, wanted)
    if how != "lengths and pages":
        gradients = [
            torch.autograd.grad(x.square().mean(), m.get_input_embeddings().weight)
            for x, m in ((got, ours), (wanted, stock))
        ]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_packed_documents_keep_to_the_callers_mask_and_give_their_weights():
    stock, ours = tiny_pair()
    ids, starts = torch.randint(2, VOCABULARY, (2, 9)), torch.tensor([0, 4, 9, 11, 18])
    bias = torch.randn(2, 1, 9, 9)
    document = torch.bucketize(torch.arange(18), starts, right=True).view(2, 1, 9)
    apart = bias.masked_fill(document[..., None] != document[:, :, None], -torch.inf)
    wanted = stock(ids, attention_mask=apart, output_attentions=True)
    for weights in False, True:
        got = ours(
            ids, attention_mask=bias, cu_seq_lens_q=starts, cu_seq_lens_k=starts, output_attentions=weights
        )
        assert_same_logits(got.logits, wanted.logits)
    assert_same_logits(got.attentions, wanted.attentions)
    with pytest.raises(ValueError, match="cu_seq_lens_q ends at 11, but needs to end at the attention's 18"):
        ours(ids, cu_seq_lens_q=starts[:-1])


def test_plain_patterns_never_become_a_quadratic_mask(monkeypatch):
    monkeypatch.delattr("transformers.masking_utils._non_vmap_expansion_sdpa")
    ours = tiny_pair("gemma2")[1]
    generate(ours, left_padded(20, 7), max_new_tokens=2)
    ours(left_padded(20, 20)["input_ids"], position_ids=torch.arange(20)[None] % 7, use_cache=False)
    assert {path.name for path in attnkit.hf.paths(ours).values()} == {"dense"}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2", "gpt_oss", "deepseek_v32"])
def test_attention_weights_are_given_when_asked_for(model_type):
    stock, ours = tiny_pair(model_type)
    inputs = left_padded(15, 15)
    wanted, got = (
        generate(model, inputs, max_new_tokens=3, output_attentions=True) for model in (stock, ours)
    )
    assert len(got.attentions[0]) == 2
    assert_same_logits(got.attentions, wanted.attentions)
    assert {path.name for path in attnkit.hf.paths(ours).values()} == {"unfused"}


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3"])
def test_dropout_follows_the_seed_and_has_the_eager_mean(model_type):
    stock, ours = tiny_pair(model_type, attention_dropout=0.3, num_hidden_layers=1)
    ids = torch.randint(2, VOCABULARY, (1, 6)).expand(4000, -1)
    outputs = []
    for model in stock, ours, ours:
        attention = model.train().model.layers[0].self_attn
        with attention.register_forward_hook(lambda module, inputs, result: outputs.append(result[0])):
            torch.manual_seed(3)
            model(ids, use_cache=False)
    wanted, got, again = outputs
    assert torch.equal(got, again)
    # Each mean has a standard error of std / sqrt(4000), and their difference sqrt(2) times that.
    assert ((got.mean(0) - wanted.mean(0)).abs() <= 6 * wanted.std(0) * (2 / 4000) ** 0.5).all()
    torch.testing.assert_close(got.std(0), wanted.std(0), rtol=0.15, atol=0)


def test_the_name_alone_serves_what_enable_would_refuse():
    stock = tiny_pair("gemma2")[0].double()
    ours = (
        AutoModelForCausalLM.from_config(copy.deepcopy(stock.config), attn_implementation="attnkit")
        .double()
        .eval()
    )
    ours.load_state_dict(stock.state_dict())
    assert_same_generation(stock, ours, left_padded(20, 20), max_new_tokens=3)
    assert "no kernel takes torch.float64" in attnkit.hf.paths(ours)["model.layers.0.self_attn"].reason
    with pytest.raises(ValueError, match=r"model has dtype torch\.float64"):
        attnkit.hf.enable(stock)


def test_what_cannot_be_enabled_is_refused_and_left_as_it_was():
    stock, _ = tiny_pair()
    with pytest.raises(ValueError, match=r"kv_dtype is torch\.float64"):
        attnkit.hf.enable(stock, torch.float64)
    with pytest.raises(
        ValueError, match="model is a bloom, but needs to be one that uses transformers' attention"
    ):
        pair_of(AutoConfig.for_model("bloom", vocab_size=9))
    with pytest.raises(TypeError, match="model has type str"):
        attnkit.hf.enable("gpt2")
    assert stock.config._attn_implementation == "eager"


@pytest.mark.parametrize("model_type", ["gemma3_text", "mistral"])
@torch.no_grad()
def test_a_two_sided_window_sees_no_more_than_a_dynamic_cache_keeps(model_type):
    stock, ours = tiny_pair(model_type, is_causal=False)
    chunks = torch.randint(2, VOCABULARY, (2, 25)).split([20, 3, 1, 1], 1)
    pairs = (ours, PagedCache(ours.config)), (stock, DynamicCache(config=stock.config))
    assert_same_logits(*([model(ids, cache=cache).logits for ids in chunks] for model, cache in pairs))


@torch.no_grad()
def test_a_mask_may_broadcast_over_the_keys():
    stock, ours = tiny_pair()
    ids, mask = torch.randint(2, VOCABULARY, (2, 5)), torch.randn(1, 4, 1, 1)
    assert_same_logits(
        ours(ids, attention_mask=mask, cache=PagedCache(ours.config)).logits,
        stock(ids, attention_mask=mask).logits,
    )


def test_the_caller_may_reuse_its_mask_before_the_backward_pass():
    stock, ours = tiny_pair()
    inputs = left_padded(20, 7)
    for model in stock, ours.train():
        model.activation_checkpointing_enable()
        mask = inputs["attention_mask"].bool()
        loss = model(inputs["input_ids"], attention_mask=mask).logits[:, -7:].square().mean()
        mask.fill_(True)
        loss.backward()
    torch.testing.assert_close(
        *[m.model.embed_tokens.weight.grad for m in (ours, stock)], atol=1e-4, rtol=1e-4
    )
