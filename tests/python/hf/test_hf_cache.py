import copy
import io
import itertools
import pickle
import random
import sys

import pytest
import torch
from tiny_models import (
    VOCABULARY,
    assert_same_generation,
    assert_same_logits,
    generate,
    left_padded,
    tiny_config,
    tiny_pair,
)
from transformers import DynamicCache

import attnkit.hf
from attnkit.hf import PagedCache


def random_ids(rows, tokens):
    return torch.randint(2, VOCABULARY, (rows, tokens))


def assert_same_contents(ours, stock):
    assert (len(ours), ours.get_seq_length()) == (len(stock), stock.get_seq_length())
    for got, wanted in zip(ours, stock, strict=True):
        if stock.get_seq_length():
            torch.testing.assert_close(got, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3"])
def test_any_use_of_the_protocol_matches_a_dynamic_cache(model_type, seeds, monkeypatch):
    """Each pair is a PagedCache and its twin. Forks join the pairs, and all go on side by side."""
    config = tiny_config(model_type)
    heads = 1 if model_type == "deepseek_v3" else 2
    for seed in seeds(40):
        draw = random.Random(seed)
        monkeypatch.setattr("attnkit.hf._cache.layer.SMALL_KEY_BYTES", draw.choice([0, 0, 3000]))
        pairs = [(PagedCache(config), DynamicCache(config=config))]
        for _ in range(30):
            ours, stock = pair = draw.choice(pairs)
            length = stock.get_seq_length()
            rows = len(stock.layers[0].keys) if length else draw.randint(1, 3)
            action = draw.choice(
                ["update"] * 5
                + ["crop", "reorder", "repeat", "select", "fork", "copy", "edit", "assign", "reset"]
            )
            if action == "update" or not length:
                tokens = draw.choice([1, 1, 1, 2, 15, 16, 17, 40])
                for layer in range(2):
                    keys, values = torch.randn(rows, heads, tokens, 8), torch.randn(rows, heads, tokens, 4)
                    assert ours.get_mask_sizes(tokens, layer) == stock.get_mask_sizes(tokens, layer)
                    got, wanted = (cache.update(keys, values, layer) for cache in pair)
                    assert [x.shape for x in got] == [x.shape for x in wanted]
                    if draw.random() < 0.03:
                        assert all(map(torch.equal, got, wanted))
            elif action == "crop" and model_type != "gemma2" and length > 1:
                count = draw.randrange(length)
                ours.crop(-count), stock.crop(-count)
            elif action in ("reorder", "select"):
                chosen = torch.tensor(draw.choices(range(rows), k=draw.randint(1, 4)))
                for cache in pair:
                    (cache.reorder_cache if action == "reorder" else cache.batch_select_indices)(chosen)
            elif action == "repeat" and rows < 3:
                ours.batch_repeat_interleave(2), stock.batch_repeat_interleave(2)
            elif action in ("fork", "copy"):
                pairs.append((ours.fork() if action == "fork" else copy.deepcopy(ours), copy.deepcopy(stock)))
            elif action == "edit":
                for cache in pair:
                    values = cache.layers[1].values
                    copy.deepcopy(cache)
                    values.data[0, :, -1] *= 2
            elif action == "assign":
                for cache in pair:
                    cache.layers[0].keys = cache.layers[0].keys + 1
            elif action == "reset" and draw.random() < 0.3:
                ours.reset(), stock.reset()
            if draw.random() < 0.3:
                assert_same_contents(*draw.choice(pairs))
        for pair in pairs:
            assert_same_contents(*pair)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "deepseek_v32", "falcon_h1"])
def test_a_model_that_is_not_enabled_can_use_it(model_type):
    stock, _ = tiny_pair(model_type)
    inputs = left_padded(20, 7)
    assert_same_logits(
        generate(stock, inputs, cache=PagedCache(stock.config)).logits, generate(stock, inputs).logits
    )


@pytest.mark.parametrize("kv_dtype", [None, torch.int8])
@torch.no_grad()
def test_tokens_can_be_pruned_by_assignment(kv_dtype):
    stock, ours = tiny_pair(kv_dtype=kv_dtype)
    ids, logits = random_ids(1, 41), []
    for model, cache in (stock, DynamicCache(config=stock.config)), (ours, PagedCache(ours.config)):
        model(ids[:, :40], cache=cache)
        for layer in cache.layers:
            layer.keys, layer.values = layer.keys[:, :, ::4], layer.values[:, :, ::4]
        logits.append(model(ids[:, 40:], cache=cache).logits)
    assert (logits[1] - logits[0]).norm() < (0.03 if kv_dtype else 1e-5) * logits[0].norm()
    assert cache.nbytes == 2 * 2 * (64 * (18 + 20) if kv_dtype else 16 * 128)  # layers, heads, slots, bytes


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "glm_moe_dsa", "lfm2", "falcon_h1"])
@torch.no_grad()
def test_forks_go_on_by_themselves(model_type):
    stock, ours = tiny_pair(model_type)
    prompt, endings, cache = random_ids(1, 21), random_ids(3, 14), PagedCache(ours.config)
    ours(prompt, cache=cache)
    caches = [cache.fork(), cache, cache.fork()]
    steps = [
        [ours(ids[None], cache=own).logits for own, ids in zip(caches, column, strict=True)]
        for column in endings.split(1, 1)
    ]
    got = torch.cat([torch.cat(step) for step in steps], 1)
    assert_same_logits(got, stock(torch.cat([prompt.expand(3, -1), endings], 1)).logits[:, 21:])


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_oss"])
def test_a_short_context_moves_to_pages_as_it_grows(model_type, monkeypatch):
    monkeypatch.setattr("attnkit.hf._cache.layer.SMALL_KEY_BYTES", 6000)
    stock, ours = tiny_pair(model_type)
    last = "transformer.h.1.attn" if model_type == "gpt2" else "model.layers.1.self_attn"
    for tokens, path in (1, "dense"), (20, "paged"):
        assert_same_generation(stock, ours, left_padded(4, 2), max_new_tokens=tokens, num_beams=2)
        assert attnkit.hf.paths(ours)[last].name == path


def held_bytes(caches):
    arrays = {id(x): x for cache in caches for layer in cache.layers for x in layer._store.arrays.values()}
    return sum(x.nbytes for x in arrays.values())


@torch.no_grad()
def test_forks_share_the_prompt_and_give_their_pages_back():
    ours = tiny_pair()[1]
    cache = PagedCache(ours.config)
    ours(random_ids(1, 500), cache=cache)
    before = held_bytes([cache])
    forks = [cache.fork() for _ in range(20)]
    for fork in forks:
        ours(random_ids(1, 2), cache=fork)
    assert held_bytes([cache, *forks]) == before
    del forks
    for _ in range(30):
        ours(random_ids(1, 100), cache=cache.fork())
    assert held_bytes([cache]) == before


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v32"])
def test_a_copy_holds_no_spare_pages(model_type):
    cache = generate(tiny_pair(model_type)[1], left_padded(600), max_new_tokens=3).cache
    file = io.BytesIO()
    torch.save(cache, file)
    assert cache.nbytes < file.tell() < 1.1 * cache.nbytes
    if model_type == "llama":
        assert held_bytes([copy.deepcopy(cache)]) == cache.nbytes


@torch.no_grad()
def test_a_new_cache_takes_the_format_that_the_model_was_enabled_with():
    stock, ours = tiny_pair(kv_dtype=torch.int8)
    ids, sizes = random_ids(1, 64), []
    for cache in (
        PagedCache(ours.config),
        PagedCache(ours.config, torch.int8),
        PagedCache(ours.config, torch.float32),
    ):
        ours.model(ids, cache=cache)
        sizes.append(cache.nbytes)
    assert sizes[0] == sizes[1] < sizes[2]
    stock(ids, cache=(cache := PagedCache(stock.config)))
    with pytest.warns(UserWarning, match="already holds floats"):
        ours(ids, cache=cache)


@torch.no_grad()
def test_a_copy_that_was_made_in_inference_mode_goes_on_outside_it():
    stock, ours = tiny_pair()
    ids, cache = random_ids(2, 6), PagedCache(ours.config)
    ours(ids[:, :5], cache=cache)
    with torch.inference_mode():
        cache = pickle.loads(pickle.dumps(cache))
    cache.reorder_cache(torch.tensor([0, 0]))
    assert_same_logits(ours(ids[[0, 0], 5:], cache=cache).logits, stock(ids[[0, 0]]).logits[:, 5:])


class Interrupter:
    """Raises KeyboardInterrupt before the nth line that runs in attnkit.hf, a model's file or the cache's."""

    def __init__(self, line):
        self.left = line

    def __call__(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith(
            ("attnkit.hf", "transformers.models", "transformers.cache")
        ):
            return None
        self.left -= event == "line"
        if self.left == 0:
            raise KeyboardInterrupt
        return self


@pytest.mark.parametrize(
    ("model_type", "stride"),
    [("llama", 1), ("gpt_oss", 3), ("deepseek_v32", 5), ("lfm2", 3), ("falcon_h1", 7)],
)
def test_an_interrupted_step_leaves_the_cache_right_or_says_so(model_type, stride):
    stock, ours = tiny_pair(model_type)
    ids, prompted = random_ids(2, 34), PagedCache(ours.config)
    with torch.no_grad():
        wanted = stock(ids).logits
        ours(ids[:, :32], cache=prompted)
    outcomes = set()
    for line in itertools.count(1, stride):
        cache, earlier = copy.deepcopy(prompted), sys.gettrace()  # it has no spare page, so the step grows it
        with torch.no_grad():
            try:
                sys.settrace(Interrupter(line))
                ours(ids[:, 32:33], cache=cache)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(earlier)
        # One goes on from the tokens that the cache says it has, and the other from before the step.
        for crops in (False, True) if line % 2 else (True, False):
            own = cache.fork()
            try:
                if crops and own.get_seq_length() > 32:
                    own.crop(32 - int(own.get_seq_length()))
                elif crops and model_type == "deepseek_v32":
                    own.crop(0)
                length = int(own.get_seq_length())
                with torch.no_grad():
                    got = ours(ids[:, length : length + 1], cache=own).logits
            except (ValueError, RuntimeError) as error:
                outcomes.add((crops, "cut short" if "cut short" in str(error) else str(error)[:21]))
            else:
                assert_same_logits(got[:, 0], wanted[:, length])
                outcomes.add((crops, "right"))
    # A recurrent state cannot be cropped unless it records its past.
    recurrent = (
        {(True, "cut short"), (True, "`crop` was called, bu")}
        if model_type in ("lfm2", "falcon_h1")
        else set()
    )
    assert outcomes - recurrent == {(False, "right"), (False, "cut short"), (True, "right")}


def test_a_gradient_for_earlier_tokens_is_not_silently_lost():
    ours = tiny_pair()[1].requires_grad_(False)
    ours.lm_head.weight.requires_grad = True
    cache, prefix = PagedCache(ours.config), torch.randn(1, 2, 3, 16, requires_grad=True)
    for layer in range(2):
        cache.update(prefix, prefix, layer)
    with pytest.raises(RuntimeError, match="has no gradient"):
        ours(random_ids(1, 2), cache=cache).logits.sum().backward()


@torch.no_grad()
def test_a_batch_or_a_dtype_that_does_not_fit_is_refused():
    stock, ours = tiny_pair()
    ids, cache = random_ids(2, 5), PagedCache(ours.config)
    ours(ids[:, :4], cache=cache)
    with pytest.raises(ValueError, match="the batch has 1 rows, but needs the cache's 2"):
        ours(ids[:1, 4:], cache=cache)
    with pytest.raises(ValueError, match=r"layer 0 gets .*bfloat16.*, but needs .*float32"):
        attnkit.hf.enable(copy.deepcopy(stock).bfloat16())(ids[:, 4:], cache=cache)
    with pytest.raises(IndexError, match="among its 2 rows"):
        cache.reorder_cache(torch.tensor([0, 2]))
    assert_same_logits(ours(ids[:, 4:], cache=cache).logits, stock(ids).logits[:, 4:])


@pytest.mark.parametrize(
    "options", [{}, {"prefill_chunk_size": 50}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_pages_behind_a_window_are_given_back(options):
    got = generate(tiny_pair("mistral")[1], left_padded(200), max_new_tokens=60, **options)
    assert 0 < got.cache.nbytes <= 2 * 16 * 2 * 2 * 2 * 16 * 4  # pages, slots, layers, K and V, heads, bytes


@torch.no_grad()
def test_a_crop_that_needs_discarded_tokens_is_refused():
    stock, ours = tiny_pair("gemma2")
    ids, cache = torch.randint(2, VOCABULARY, (1, 41)), PagedCache(ours.config)
    ours(ids[:, :40], cache=cache)
    with pytest.raises(ValueError, match="have left the window"):
        cache.crop(-3)
    assert_same_logits(ours(ids[:, 40:], cache=cache).logits, stock(ids).logits[:, 40:])
    cache.crop(-41)
    assert_same_logits(ours(ids, cache=cache).logits, stock(ids).logits)


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
@torch.no_grad()
def test_a_cache_is_not_read_after_a_pass_that_was_cut_short(model_type):
    stock, ours = tiny_pair(model_type)
    ids, cache = torch.randint(2, VOCABULARY, (1, 7)), PagedCache(ours.config)
    ours(ids[:, :4], cache=cache)
    with pytest.raises(ValueError, match="mask covers 3 keys"):
        ours(ids[:, 4:], cache=cache, attention_mask=torch.zeros(1, 1, 3, 3))
    with pytest.raises(ValueError, match="only 4 tokens are whole"):
        ours(ids[:, 4:], cache=cache)
    cache.crop(4 - cache.get_seq_length())
    assert_same_logits(ours(ids[:, 4:], cache=cache).logits, stock(ids).logits[:, 4:])


@pytest.mark.parametrize("model_type", ["llama", "deepseek_v3", "deepseek_v32"])
@pytest.mark.parametrize("tokens", [1, 30])
def test_no_gradient_is_silently_lost_in_pages(model_type, tokens):
    _, ours = tiny_pair(model_type)
    ids, cache = torch.randint(2, VOCABULARY, (1, 20 + tokens)), PagedCache(ours.config)
    for name, parameter in ours.named_parameters():
        parameter.requires_grad = any(part in name for part in ("v_proj", "kv_a_proj", "lm_head"))
    ours(ids[:, :20], cache=cache)
    with pytest.raises(RuntimeError, match="has no gradient"):
        ours(ids[:, 20:], cache=cache).logits.sum().backward()
