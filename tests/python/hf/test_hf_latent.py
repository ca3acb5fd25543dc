import collections

import pytest
import torch
from tiny_models import (
    TOP_K,
    VOCABULARY,
    assert_same_generation,
    assert_same_logits,
    generate,
    left_padded,
    tiny_pair,
)

import attnkit
from attnkit.hf import PagedCache


@pytest.fixture
def calls(monkeypatch):
    """Counts the calls of each operator."""
    counts = collections.Counter()
    for name in "paged_attention", "sparse_attention", "lightning_indexer":

        def counted(*args, name=name, operator=getattr(attnkit, name), **kwargs):  # noqa: B008
            counts[name] += 1
            return operator(*args, **kwargs)

        monkeypatch.setattr(attnkit, name, counted)
    return counts


def test_a_prompt_is_expanded_and_a_decode_step_absorbed(calls):
    got = generate(tiny_pair("deepseek_v3")[1], left_padded(29), max_new_tokens=4)
    assert calls == {"paged_attention": 2 * 3}
    assert got.cache.nbytes == 32 * 2 * (32 + 8) * 4  # tokens, layers, latent and rotated channels, bytes


def test_a_shared_layer_takes_the_choice_of_the_one_before(calls):
    generate(tiny_pair("glm_moe_dsa")[1], left_padded(TOP_K - 1), max_new_tokens=5)
    assert calls == {
        "paged_attention": 3,
        "lightning_indexer": 2 * 3,
        "sparse_attention": 3 * 3,
    }


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa"])
@pytest.mark.parametrize("lengths", [(300,), (300, 270, 5)])
def test_a_long_prompt_is_sparse_and_goes_in_chunks(model_type, lengths, calls):
    stock, ours = tiny_pair(model_type)
    inputs = left_padded(*lengths)
    tokens = inputs["attention_mask"].bool()
    with torch.no_grad():
        wanted = stock(**inputs).logits[tokens]
        for options in {}, {"use_cache": False}, {"cache": PagedCache(ours.config)}:
            assert_same_logits(ours(**inputs, **options).logits[tokens], wanted)
    assert calls.keys() == {"lightning_indexer", "sparse_attention"}
    assert calls["sparse_attention"] == 3 * 2 * ours.config.num_hidden_layers


@pytest.mark.parametrize(
    "changes", [{"rope_interleave": False}, {"attention_bias": True}, {"q_lora_rank": None}], ids=str
)
def test_variants_of_deepseek_v3(changes):
    assert_same_generation(*tiny_pair("deepseek_v3", **changes), left_padded(20, 7))


def test_yarn_scales_the_scores():
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    changes = {
        "rope_parameters": yarn | {"original_max_position_embeddings": 16},
        "max_position_embeddings": 640,
    }
    assert_same_generation(*tiny_pair("deepseek_v32", **changes), left_padded(20, 7))


@torch.no_grad()
def test_packed_sequences_keep_their_own_keys():
    stock, ours = tiny_pair("glm_moe_dsa")
    ids = torch.randint(2, VOCABULARY, (1, 50))
    packed = {"cu_seq_lens_q": torch.tensor([0, 30, 50]), "position_ids": torch.arange(50)[None] % 30}
    got = ours(ids, use_cache=False, **packed).logits
    assert_same_logits(got, torch.cat([stock(part).logits for part in ids.split(30, 1)], 1))
    assert_same_logits(ours(ids, cache=PagedCache(ours.config), **packed).logits, got)


def test_a_sparse_step_under_autocast():
    # With top-k one short of the length, rounding can hardly change the choice.
    stock, ours = tiny_pair("deepseek_v32", index_topk=30, first_k_dense_replace=2)
    ids, cache = torch.randint(2, VOCABULARY, (1, 31)), PagedCache(ours.config)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        got = [ours(chunk, cache=cache).logits for chunk in ids.split(30, 1)][1]
    torch.testing.assert_close(got.float(), stock(ids).logits[:, 30:], atol=0.4, rtol=0)


@torch.no_grad()
def test_a_layer_takes_its_cache_by_its_older_name_too():
    _, ours = tiny_pair("deepseek_v3")
    hidden, cache = torch.randn(1, 3, 64), PagedCache(ours.config)
    embeddings = ours.model.rotary_emb(hidden, torch.arange(3)[None])
    ours.model.layers[0].self_attn(hidden, position_embeddings=embeddings, past_key_values=cache)
    assert cache.get_seq_length() == 3
