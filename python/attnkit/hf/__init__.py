"""Runs transformers' models on attnkit."""

import functools
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from attnkit.hf._attention import attend, make_mask
from attnkit.hf._cache import PagedCache, check_kv_dtype

__all__ = ["PagedCache", "enable"]

# Those whose attention passes the cache's result straight to the attention function, and is tested.
_MODEL_TYPES = ("gemma", "gpt2", "granite", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "smollm3")

AttentionInterface.register("attnkit", attend)
AttentionMaskInterface.register("attnkit", make_mask)


def enable(model: Any, kv_dtype: torch.dtype | None = None) -> Any:
    """Makes the model attend with :func:`attnkit.paged_attention`, and ``generate`` keep its cache in pages.

    ``kv_dtype`` is ``torch.int8`` for a quantised cache, and otherwise the model's. Returns the model.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(
            f"hf.enable: model has type {type(model).__name__}, but needs to be a transformers model"
        )
    if model.config.model_type not in _MODEL_TYPES:
        raise ValueError(
            f"hf.enable: model is a {model.config.model_type}, but needs to be one of {_MODEL_TYPES}"
        )
    if getattr(model.config, "add_cross_attention", False):
        raise ValueError("hf.enable: model has cross-attention, but needs to be a decoder alone")
    if model.device.type != "cpu":
        raise ValueError(f"hf.enable: model is on {model.device}, but needs to be on the CPU")
    check_kv_dtype(kv_dtype, model.dtype)
    model.set_attn_implementation("attnkit")
    # transformers has no public hook for the cache that `generate` makes.
    model._prepare_cache_for_generation = functools.partial(_prepare_cache, model, kv_dtype)
    return model


def _prepare_cache(
    model: Any,
    kv_dtype: torch.dtype | None,
    generation_config: Any,
    model_kwargs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Puts pages in place of the default cache. A cache that the caller gave or named stays."""
    chosen = model_kwargs.get("cache") is not None or generation_config.cache_implementation is not None
    result = type(model)._prepare_cache_for_generation(
        model, generation_config, model_kwargs, *args, **kwargs
    )
    enabled = model.config._attn_implementation == "attnkit"
    if enabled and not chosen and type(model_kwargs.get("cache")) is DynamicCache:
        model_kwargs["cache"] = PagedCache(model.config, kv_dtype)
    return result
