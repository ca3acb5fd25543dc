"""A tiny random model of any type in transformers, made by shrinking the type's default config."""

import copy
import dataclasses
import inspect
import re
import zlib

import torch
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, PreTrainedConfig

VOCABULARY = 128
FIRST_WORD, FIRST_SPECIAL_TOKEN = 3, 100
WIDTH, HEADS, HEAD_SIZE = 64, 4, 16
WINDOW = 8
LENGTHS = (21, 13, 5)
IMAGE_SIZE, PATCH_SIZE = 16, 8

# The first pattern that matches a whole name gives the largest value for that setting.
_LIMITS = {
    r"(\w+_)?vocab(_size)?(_per_layer_input|_base)?|codebook_size|encoder_hash_byte_group_vocab": VOCABULARY,
    # With few heads ReLU would give many keys a score of 0, and transformers breaks ties in no set order.
    r"index(er)?_(n|num)_heads": 24,
    r"index_topk|indexer_budget|keep_window_size": 12,
    r"(swa_)?num_(key_value|kv)_heads": HEADS // 2,
    r"(\w+_)?heads|n_head|num_query_groups": HEADS,
    r"qk_rope_head_dim|rotary_dim": 8,
    r"(\w+_)?head_?(dim|size)|d_head|dim_head|d_kv|kv_channels|query_pre_attn_scalar": HEAD_SIZE,
    r"sliding_window(_size)?|(attention_)?window_size|local_attention(_window_len)?": WINDOW,
    r"attention_chunk_size": WINDOW,
    r"(mamba_)?chunk_size|(ssm_)?state_size|mamba_d_state|mamba_dt_rank|time_step_rank|rel_extent": 8,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": 2,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"n_groups?|topk_group|num_expert_group": 1,
    r"\w+rank": 24,
    r"(\w+_)?hidden_(size|dim)(_\w+)?|d_model|n_embd|dim|lru_width|adapter_\w+_(dim|size)": WIDTH,
    r"(\w+_)?emb(ed|edding)?(_proj)?_(dim|size)|(\w+_)?(ffn|mlp|projection)_dim": WIDTH,
    r"(\w+_)?intermediate_size(_mlp)?|d_ff|dff|dim_ff|d_inner|feed_forward_size": WIDTH,
    r"image_size": IMAGE_SIZE,
    r"patch_size": PATCH_SIZE,
    r"max_source_positions": 24,
    r"max_position_embeddings|n_positions|max_seq_len": 512,
    r"(num|n)_(\w+_)?layers?|(en|de)coder_layers|depth|num_blocks": 2,
}
# Some default configs leave one of these as None, which their model does not take.
_NEEDED = ("head_dim", "num_key_value_heads", "n_routed_experts", "num_experts_per_tok")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_ALTERNATING = ["sliding_attention", "full_attention"]
_THREE_AXIS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}


def _layers(*kinds):
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)}


_HYBRID_TWICE = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
_SHARED_KV = _layers(*_ALTERNATING * 2) | {"num_kv_shared_layers": 2}

# What the general rules get wrong, or a kind of layer that the default config leaves out. By config type.
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 16},
    "blt": {"use_cache": False},  # transformers cannot make its cache
    "cohere_compass_text": _layers(*_ALTERNATING)
    | {"rope_parameters": {"sliding_attention": _THREE_AXIS_ROPE, "full_attention": None}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": WIDTH, "ffn_hidden_size": WIDTH},
    },
    "deepseek_v4": {
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8},
        "index_topk": 4,
        "o_groups": 2,
        "partial_rotary_factor": 0.5,
    },
    "dory": _layers(*_ALTERNATING * 2) | {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"head_dim": 24, "swa_head_dim": 32, "swa_qk_nope_head_dim": 24, "swa_v_head_dim": 16}
    | {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
    | {"swa_q_lora_rank": 24, "swa_kv_lora_rank": 32},
    "dots3_note_vision_encoder": {"per_layer_config": None},
    "falcon_h1": {"mamba_d_ssm": WIDTH, "mamba_d_head": 16},
    "gemma2": {"attn_logit_softcapping": 1.5},
    "gemma3n_text": _SHARED_KV
    | {"intermediate_size": WIDTH, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "gemma4_unified_text": _SHARED_KV | {"global_head_dim": 32},
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "full"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers("linear_attention", "full_attention")
    | {"mamba_n_heads": 8, "mamba_d_head": 16},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": _layers("sliding_attention", *["indexed_attention"] * 3)
    | {"index_layers": [1, 3], "kv_source_layers": [0, 1, 1, 3], "index_num_heads": 2, "index_pool_size": 16}
    | {"index_compression": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1, "index_topk": 8},
    "laguna": {
        "layer_types": ["full_attention", "sliding_attention"],
        "num_attention_heads_per_layer": [4, 6],
    },
    "lfm2": _layers("conv", "full_attention"),
    "lfm2_moe": _layers("conv", "full_attention") | {"num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 24},
    "mamba2": {"num_heads": 8},
    "mellum": _layers(*_ALTERNATING),
    "mimo_v2_flash": {"head_dim": 24},
    "minimax": {"block_size": 8},
    "minimax_m3_vl_text": _layers("full_attention", "indexed_attention")
    | {"index_block_size": 4, "index_topk_blocks": 2, "index_n_heads": 2},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "qwen2": _layers(*_ALTERNATING) | {"use_sliding_window": True, "sliding_window": WINDOW},
    "qwen3": _layers(*_ALTERNATING) | {"use_sliding_window": True, "sliding_window": WINDOW},
    "qwen4_exp_text": {"indexer_n_heads": 24, "indexer_kv_heads": 1, "indexer_head_dim": HEAD_SIZE}
    | {"indexer_budget": 12, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [32, 32], "hash_seed": 0},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID_TWICE | {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 32},
    "zamba2": _HYBRID_TWICE,
    "zaya": _layers("hybrid_sliding", "hybrid") | {"sliding_window": WINDOW},
}


def tiny_config(model_type, as_decoder=False):
    """``as_decoder`` makes a type such as BERT causal."""
    if model_type.endswith("_assistant"):
        return _assistant_config(model_type)
    return _shrunk(CONFIG_MAPPING[model_type](), as_decoder)


def _assistant_config(model_type):
    """A draft model that has no keys of its own, and attends to those of another model."""
    text = vars(tiny_config(model_type.replace("assistant", "text")))
    text = {name: text[name] for name in ("vocab_size", "hidden_size", "intermediate_size", "sliding_window")}
    text |= _layers(*_ALTERNATING) | {"num_attention_heads": HEADS, "num_key_value_heads": HEADS // 2}
    text |= {"head_dim": HEAD_SIZE, "global_head_dim": HEAD_SIZE, "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    return CONFIG_MAPPING[model_type](text_config=text, backbone_hidden_size=WIDTH)


def _shrunk(default, as_decoder):
    names = {field.name for field in dataclasses.fields(default)}
    values = {name: value for name, value in vars(default).items() if name in names}
    settings = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            settings[name] = _shrunk(value, as_decoder)
        elif type(value) is int and re.search("_token_(id|index)$", name):
            special = FIRST_SPECIAL_TOKEN + zlib.crc32(name.encode()) % (VOCABULARY - FIRST_SPECIAL_TOKEN)
            settings[name] = value if value < FIRST_WORD else special
        elif type(value) is int or (value is None and name in _NEEDED):
            limit = next((x for pattern, x in _LIMITS.items() if re.fullmatch(pattern, name)), None)
            if limit is not None:
                settings[name] = limit if value is None else min(value, limit)
    settings |= _one_layer_of_each_kind(values)
    if "kv_lora_rank" in settings:
        settings["num_key_value_heads"] = HEADS
        settings.pop("head_dim", None)  # which follows from the other sizes
        settings.pop("qk_head_dim", None)
    if values.get("sliding_window", 0) is None and "layer_types" not in values:
        settings["sliding_window"] = WINDOW
    if as_decoder and "is_decoder" in values:
        settings["is_decoder"] = True
    return type(default)(**settings | copy.deepcopy(_OVERRIDES.get(default.model_type, {})))


def _one_layer_of_each_kind(values):
    """Cuts the lists that have an entry for each layer."""
    depth = next((name for name in _DEPTHS if type(values.get(name)) is int), None)
    count = values[depth] if depth else len(values.get("layers_block_type") or ())
    lists = {name: x for name, x in values.items() if isinstance(x, list) and len(x) == count > 3}
    lists = {name: x for name, x in lists.items() if x != list(range(count))}
    if not lists:
        return {}
    kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({0, 1, *map(kinds.index, kinds)})
    return {name: [x[i] for i in kept] for name, x in lists.items()} | ({depth: len(kept)} if depth else {})


def build(config, implementation, auto_class=AutoModelForCausalLM):
    """A model whose weights do not depend on ``implementation``."""
    torch.manual_seed(0)
    config, options = copy.deepcopy(config), {"attn_implementation": implementation, "dtype": torch.float32}
    if auto_class is AutoModelForCausalLM and config.model_type.startswith("musicgen"):
        model = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._from_config(config.decoder, **options)
    else:
        model = auto_class.from_config(config, **options)
    # Fresh weights give nearly uniform attention, or a gate of zero after it, and would hide a wrong mask.
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.data += 0.15 * torch.randn_like(weight)
    return model.eval()


def inputs_for(model, is_causal=True):
    """What the model's forward pass takes. Only the first row has no padding, which an encoder has last."""
    torch.manual_seed(1)
    config, takes = model.config, inspect.signature(model.forward).parameters
    is_token = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    mask = (is_token.flip(1) if is_causal else is_token).long()
    rows, length = mask.shape
    words = torch.randint(FIRST_WORD, FIRST_SPECIAL_TOKEN, mask.shape) * mask
    if config.model_type.endswith("_assistant"):
        shared = {kind: tuple(torch.randn(2, rows, HEADS // 2, length, HEAD_SIZE)) for kind in _ALTERNATING}
        embeddings = torch.randn(rows, 1, 2 * WIDTH)
        return {"inputs_embeds": embeddings, "attention_mask": mask, "shared_kv_states": shared}
    inputs = {"input_ids": words, "attention_mask": mask} if "input_ids" in takes else {}
    if is_causal:
        return inputs
    if "pixel_values" in takes:
        vision = getattr(config, "vision_config", config)
        size = getattr(vision, "image_size", IMAGE_SIZE)
        size = (size, size) if isinstance(size, int) else size
        inputs["pixel_values"] = torch.randn(rows, getattr(vision, "num_channels", 3), *size)
        if (image_token := getattr(config, "image_token_id", None)) is not None:
            words[:, : (IMAGE_SIZE // PATCH_SIZE) ** 2] = image_token
    elif "input_features" in takes and not inputs:
        inputs["input_features"] = torch.randn(rows, config.num_mel_bins, 2 * config.max_source_positions)
    elif "input_values" in takes and not inputs:
        inputs = {
            "input_values": torch.randn(rows, 200 * length),
            "attention_mask": mask.repeat_interleave(200, 1),
        }
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = torch.randint(FIRST_WORD, FIRST_SPECIAL_TOKEN, (rows, WINDOW + 2))
    return inputs
