"""Runs transformers' models on attnkit. docs/models.md is the manual."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, PreTrainedModel

from attnkit.hf._attention import IMPLEMENTATION, attend, refuse_inexact
from attnkit.hf._batching import init_continuous_batching, with_cache_read_in_place
from attnkit.hf._cache import PagedCache, check_kv_dtype
from attnkit.hf._latent import latent_forward
from attnkit.hf._masks import make_mask
from attnkit.hf._rotary import ROTARY_MODULES, rotary_forward

__all__ = ["PagedCache", "disable", "enable"]

# The tests run a model of each of these types.
_MODEL_TYPES = (
    *("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "gpt2", "gpt_oss", "granite", "llama", "mistral"),
    *("olmo2", "phi3", "qwen2", "qwen3", "smollm3"),
)

AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)


@dataclass
class _Changes:
    """What `enable` changed in a model, so that `disable` can undo it."""

    implementations: dict[str, str]  # by sub-configuration
    hook: RemovableHandle
    methods: list[tuple[Any, str, Any]] = field(default_factory=list)

    def override(self, module: Any, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        # Unlike a closure, a partial follows its module through deepcopy and pickle.
        setattr(module, name, functools.partial(function, module, *arguments))
        self.methods.append((module, name, vars(module)[name]))


def enable(model: Any, kv_dtype: torch.dtype | None = None) -> Any:
    """Makes the model attend with attnkit's operators, and ``generate`` keep its cache in pages.

    ``kv_dtype`` is ``torch.int8`` for a quantised cache, and otherwise the model's. Returns the model.
    """
    inner = _unwrapped(model, "enable")
    _check_supported(inner)
    check_kv_dtype(kv_dtype, inner.dtype)
    disable(inner)
    configs = {"": inner.config} | {name: getattr(inner.config, name) for name in inner.config.sub_configs}
    implementations = {name: config._attn_implementation for name, config in configs.items()}
    inner.set_attn_implementation(IMPLEMENTATION)
    changes = _Changes(implementations, inner.register_forward_pre_hook(_before_forward, with_kwargs=True))
    inner._attnkit_changes = changes

    # transformers has no public hook for any of these.
    if inner.can_generate():
        changes.override(inner, "_prepare_cache_for_generation", _prepare_cache, kv_dtype)
        changes.override(inner, "init_continuous_batching", init_continuous_batching)
    for module in inner.modules():
        if hasattr(module, "expand_kv"):
            changes.override(module, "forward", latent_forward)
        elif type(module).__name__ in ROTARY_MODULES and "forward" not in vars(module):
            changes.override(module, "forward", rotary_forward)
    return model


def disable(model: Any) -> Any:
    """Undoes :func:`enable`, if the model had it. Returns the model."""
    inner = _unwrapped(model, "disable")
    changes: _Changes | None = vars(inner).pop("_attnkit_changes", None)
    if changes is None:
        return model
    if inner.can_generate():
        inner.destroy_cached_continuous_batching_manager()  # it makes no masks, which other attention needs
    for module, name, method in changes.methods:
        if vars(module).get(name) is method:  # if it was wrapped since, it stays and passes calls on
            delattr(module, name)
    changes.hook.remove()
    if inner.config._attn_implementation == IMPLEMENTATION:
        inner.set_attn_implementation(changes.implementations)
    return model


def _unwrapped(model: Any, caller: str) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's or ``torch.compile``'s."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"hf.{caller}: model has type {type(model).__name__}, but needs to be a transformers model"
    )


def _check_supported(model: Any) -> None:
    kind = model.config.model_type
    if kind not in _MODEL_TYPES:
        raise ValueError(f"hf.enable: model is a {kind}, but needs to be one of {', '.join(_MODEL_TYPES)}")
    if not type(model.base_model).__module__.startswith(f"transformers.models.{kind.removesuffix('_text')}."):
        raise ValueError(
            f"hf.enable: model has code of its own in {type(model.base_model).__module__}, "
            "but needs transformers': load it without trust_remote_code"
        )
    if getattr(model.config, "add_cross_attention", False):
        raise ValueError("hf.enable: model has cross-attention, but needs to be a decoder alone")
    if model.config.output_attentions:
        raise ValueError("hf.enable: the config sets output_attentions, but fused attention has no weights")
    for module in model.modules():
        forward = vars(module).get("forward", latent_forward)
        if hasattr(module, "expand_kv") and getattr(forward, "func", forward) is not latent_forward:
            raise ValueError(f"hf.enable: a {type(module).__name__} has a patched forward, but needs ours")
    if model.device.type != "cpu":
        raise ValueError(f"hf.enable: model is on {model.device}, but needs to be on the CPU")


def _before_forward(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if model.config._attn_implementation != IMPLEMENTATION:
        return None
    refuse_inexact(0, kwargs)  # GPT-2 does not pass its arguments on
    return args, with_cache_read_in_place(kwargs)


def _prepare_cache(
    model: Any,
    kv_dtype: torch.dtype | None,
    generation_config: Any,
    model_kwargs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Puts a PagedCache in place of ``generate``'s default cache.

    If the caller passes ``cache=`` or sets ``cache_implementation``, attnkit reads that cache and makes no
    pages.
    """
    chosen = model_kwargs.get("cache") is not None or generation_config.cache_implementation is not None
    result = type(model)._prepare_cache_for_generation(
        model, generation_config, model_kwargs, *args, **kwargs
    )
    enabled = model.config._attn_implementation == IMPLEMENTATION
    if enabled and not chosen and type(model_kwargs.get("cache")) is DynamicCache:
        model_kwargs["cache"] = PagedCache(model.config, kv_dtype)
        if generation_config.is_assistant:
            model_kwargs["cache"].activate_past_recording()
    return result
