"""One attention layer of DeepSeek-V3.2, projections and all, beside transformers' own."""

import copy
import functools
from typing import Any

import torch

from attnkit._tools.bench.workload import Shape, Trial, relative_error, rounding_tolerance

_HIDDEN_PER_HEAD = 56  # 7168 for its 128 heads; the other sizes are the configuration's defaults


def sparse_layer(shape: Shape) -> Trial:
    # These are imported here, so that the other workloads run without transformers.
    from transformers import AutoModel, DeepseekV32Config, DynamicCache
    from transformers.masking_utils import create_compression_mask

    import attnkit.hf

    config = DeepseekV32Config(
        num_hidden_layers=1,
        hidden_size=_HIDDEN_PER_HEAD * shape.heads,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.heads,
        vocab_size=8,
        intermediate_size=8,
    )
    stock: Any = AutoModel.from_config(config, dtype=shape.dtype).eval()
    ours = attnkit.hf.enable(copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()}))

    past = shape.length - shape.queries
    latents = [
        shape.random(shape.batch, 1, past, size) for size in (config.kv_lora_rank, config.qk_rope_head_dim)
    ]
    index_keys = shape.random(shape.batch, past, config.index_head_dim)
    stock_cache, our_cache = DynamicCache(config=config), attnkit.hf.PagedCache(config)
    if past:
        for cache in stock_cache, our_cache:
            cache.update(latents[0], latents[1], 0)
            cache.update_compressed_states(index_keys.clone(), 0, torch.arange(past + 1)[None], past)

    hidden = shape.random(shape.batch, shape.queries, config.hidden_size)
    inputs = {
        "hidden_states": hidden,
        "position_embeddings": stock.rotary_emb(hidden, torch.arange(past, shape.length)[None]),
        "attention_mask": create_compression_mask(config, hidden, None, stock_cache),
    }

    def step(model: Any, cache: Any) -> Any:
        out = model.layers[0].self_attn(**inputs, cache=cache)[0]
        cache.crop(-shape.queries)
        return out

    our_step, stock_step = (
        functools.partial(step, ours, our_cache),
        functools.partial(step, stock, stock_cache),
    )
    # Both sides round each projection, and in 16 bits may choose differently among near ties.
    tolerance = 16 * rounding_tolerance(hidden.dtype)
    return Trial(our_step, stock_step, lambda: relative_error(our_step(), stock_step().double()), tolerance)
