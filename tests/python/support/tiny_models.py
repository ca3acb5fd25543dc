"""Small random transformers models, each beside an enabled copy."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import attnkit

VOCABULARY = 97
WINDOW = 8
TOP_K = 12

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
_MIXED = _GROUPED | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    **{"intermediate_size": 64, "moe_intermediate_size": 16, "first_k_dense_replace": 1},
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    **{"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 32},
    **{"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12},
}
# With few heads ReLU would give many keys a score of 0, and transformers breaks ties in no set order.
_SPARSE = _LATENT | {"index_topk": TOP_K, "index_n_heads": 24, "index_head_dim": 16}
SIZES = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    "gemma": _GROUPED,
    "gemma2": _MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 12},
    "gemma3_text": _MIXED | {"query_pre_attn_scalar": 12},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": _GROUPED | {"attention_multiplier": 0.4},
    "llama": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": WINDOW},
    "olmo2": _GROUPED,
    "phi3": _GROUPED | {"sliding_window": WINDOW},
    "qwen2": _MIXED | {"use_sliding_window": True},
    "qwen3": _MIXED | {"use_sliding_window": True},
    "smollm3": _MIXED | {"use_sliding_window": True},
}
# These have recurrent states too: in layers of their own, or beside the attention in each layer.
HYBRIDS = {
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "falcon_h1": _GROUPED
    | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
}


def tiny_config(model_type, **changes):
    settings = _COMMON | _TOKENS | (SIZES | HYBRIDS)[model_type] | {"initializer_range": 0.2}
    return AutoConfig.for_model(model_type, **settings | changes)


def pair_of(config, kv_dtype=None):
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    # The padding token can be generated too, and its embedding of zeros would tie all an indexer's scores.
    stock.get_input_embeddings().weight.data[0].normal_(std=0.2)
    return stock, attnkit.hf.enable(copy.deepcopy(stock), kv_dtype)


def tiny_pair(model_type="llama", kv_dtype=None, **changes):
    """A model with eager attention, and an enabled copy."""
    return pair_of(tiny_config(model_type, **changes), kv_dtype)


def left_padded(*lengths):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return {"input_ids": torch.randint(2, VOCABULARY, mask.shape) * mask, "attention_mask": mask.long()}


def generate(model, inputs, **options):
    torch.manual_seed(1)
    return model.generate(
        **inputs, **{"max_new_tokens": 20} | options, return_dict_in_generate=True, output_logits=True
    )


def assert_same_logits(got, wanted):
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=1e-4)


def assert_same_generation(stock, ours, inputs, **options):
    wanted, got = generate(stock, inputs, **options), generate(ours, inputs, **options)
    assert torch.equal(got.sequences, wanted.sequences)
    assert_same_logits(got.logits, wanted.logits)
    return got
