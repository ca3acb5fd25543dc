"""Runs transformers' models on attnkit. docs/models.md is the manual."""

import functools
import inspect
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    DynamicCache,
    EncoderDecoderCache,
    PreTrainedConfig,
    PreTrainedModel,
)

from attnkit._devices import checked_device
from attnkit.hf import _paths
from attnkit.hf._attention import UNSERVED_ARGUMENTS, attend
from attnkit.hf._batching import init_continuous_batching, with_cache_read_in_place
from attnkit.hf._cache.paged_cache import PagedCache
from attnkit.hf._cache.store import KvDtype, check_kv_dtype, is_lossy
from attnkit.hf._latent import AbsorbedLatents
from attnkit.hf._masks import make_mask
from attnkit.hf._paths import IMPLEMENTATION, Path
from attnkit.hf._rotary import FusedRope
from attnkit.hf._shortcuts import Method, cache_among
from attnkit.hf._stock_code import PatchedError

__all__ = ["PagedCache", "Path", "disable", "enable", "paths"]

AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, make_mask)


@dataclass
class _Changes:
    """What `enable` changed in a model, so that `disable` can undo it."""

    kv_dtype: KvDtype  # None if it is the model's
    implementations: list[tuple[PreTrainedConfig, str | None]]
    hooks: list[RemovableHandle]


def enable(model: Any, kv_dtype: KvDtype = None) -> Any:
    """Makes the model attend with attnkit's operators, and ``generate`` keep its cache in pages.

    ``kv_dtype`` is the model's dtype by default. For a quantised cache it is ``torch.int8``, ``"int4"``,
    ``torch.float8_e4m3fn`` or ``torch.float8_e5m2``. An fp32 model also takes ``torch.bfloat16`` and
    ``torch.float16``. A pair is one for the keys and one for the values. Returns the model.
    """
    inner = _unwrapped(model, "enable")
    _check_supported(inner, kv_dtype)
    disable(inner)
    kv_dtype = kv_dtype if is_lossy(kv_dtype, inner.dtype) else None
    configs = {id(module.config): module.config for module in inner.modules() if _follows_its_config(module)}
    # A caller may also run a model inside this one, such as its decoder.
    parts = [module for module in inner.modules() if isinstance(module, PreTrainedModel)]
    before = functools.partial(_before_forward, kv_dtype)
    hooks = [part.register_forward_pre_hook(before, with_kwargs=True) for part in parts]
    hooks += [part.register_forward_hook(_after_forward, with_kwargs=True) for part in parts]
    inner._attnkit_changes = _Changes(
        kv_dtype, [(x, x._attn_implementation) for x in configs.values()], hooks
    )
    for config in configs.values():
        config._attn_implementation_internal = IMPLEMENTATION

    # transformers has no public hook for either of these.
    if hasattr(inner, "_prepare_cache_for_generation"):
        inner._prepare_cache_for_generation = Method(_prepare_cache, inner)
        inner.init_continuous_batching = Method(init_continuous_batching, inner)
    for module in inner.modules():
        _add_shortcut(module)
    return model


def disable(model: Any) -> Any:
    """Undoes :func:`enable`, if the model had it. Returns the model."""
    inner = _unwrapped(model, "disable")
    changes: _Changes | None = vars(inner).pop("_attnkit_changes", None)
    if changes is None:
        return model
    if hasattr(inner, "destroy_cached_continuous_batching_manager"):
        inner.destroy_cached_continuous_batching_manager()  # it makes no masks, which other attention needs
    for module in inner.modules():
        _paths.forget(module)
        # A method that was wrapped since stays, and passes its calls on.
        for name in [name for name, value in vars(module).items() if isinstance(value, Method)]:
            delattr(module, name)
    for hook in changes.hooks:
        hook.remove()
    for config, implementation in changes.implementations:
        if config._attn_implementation == IMPLEMENTATION:
            config._attn_implementation_internal = implementation
    return model


def paths(model: Any) -> dict[str, Path]:
    """How each attention module last ran on attnkit, by its name. Compiled code leaves no record."""
    found = {name: _paths.path_of(module) for name, module in _unwrapped(model, "paths").named_modules()}
    return {name: path for name, path in found.items() if path is not None}


def _unwrapped(model: Any, caller: str) -> Any:
    """The model itself, or the one inside a wrapper such as PEFT's or ``torch.compile``'s."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            return module
    raise TypeError(
        f"hf.{caller}: model has type {type(model).__name__}, but needs to be a transformers model"
    )


def _uses_interface(module: torch.nn.Module) -> bool:
    """Whether the module comes from a file whose attention is looked up in transformers' interface."""
    sources = [sys.modules.get(cls.__module__) for cls in type(module).__mro__ if cls is not PreTrainedModel]
    return any(
        hasattr(source, "ALL_ATTENTION_FUNCTIONS") for source in sources if source is not _MODELING_UTILS
    )


_MODELING_UTILS = sys.modules[PreTrainedModel.__module__]


def _follows_its_config(module: Any) -> bool:
    if not isinstance(getattr(module, "config", None), PreTrainedConfig):
        return False
    return _uses_interface(module) or (
        isinstance(module, PreTrainedModel) and module._can_set_attn_implementation()
    )


def _check_supported(model: Any, kv_dtype: KvDtype) -> None:
    kind = model.config.model_type or type(model).__name__
    kinds = {type(module): module for module in model.modules()}
    if not any(map(_uses_interface, kinds.values())):
        raise ValueError(
            f"hf.enable: model is a {kind}, but needs to be one that uses transformers' attention interface"
        )
    for cls in kinds:
        # A call's keywords are among the constants of its code.
        constants = getattr(getattr(inspect.unwrap(cls.forward), "__code__", None), "co_consts", ())
        words = {
            word for x in constants for word in (x if isinstance(x, tuple) else [x]) if isinstance(word, str)
        }
        if unserved := words.intersection(UNSERVED_ARGUMENTS):
            raise ValueError(
                f"hf.enable: {cls.__name__} leaves its mask to a kernel that takes {unserved.pop()}, "
                "but attnkit has none"
            )
    checked_device("hf.enable: the model's device is", model.device)
    check_kv_dtype(kv_dtype, model.dtype)
    if is_lossy(kv_dtype, model.dtype):
        if hasattr(model, "_supports_default_dynamic_cache") and not model._supports_default_dynamic_cache():
            raise ValueError(f"hf.enable: kv_dtype is {kv_dtype}, but a {kind} needs a cache of its own kind")
        try:
            PagedCache(model.config, kv_dtype)
        except AttributeError as error:
            raise ValueError(
                f"hf.enable: kv_dtype is {kv_dtype}, but a {kind} has no cache: {error}"
            ) from None


def _add_shortcut(module: Any) -> None:
    if not hasattr(module, "o_proj"):
        return _paths.record_obstacle(module, "no shortcut is written for its code")
    if "forward" in vars(module):
        return _paths.record_obstacle(module, "its forward is patched")
    try:
        shortcut = (AbsorbedLatents if hasattr(module, "expand_kv") else FusedRope)(module)
    except PatchedError as error:
        return _paths.record_obstacle(module, f"{error} is not transformers' own")
    if shortcut.variant is None:
        return _paths.record_obstacle(module, "no shortcut is written for its code")
    module.forward = shortcut
    return None


def _paged_cache_among(arguments: dict[str, Any]) -> PagedCache | None:
    cache = cache_among(arguments)
    cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    return cache if isinstance(cache, PagedCache) else None


def _before_forward(kv_dtype: KvDtype, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (cache := _paged_cache_among(kwargs)) is not None:
        cache._begin_pass(kv_dtype)
    elif model.config._attn_implementation == IMPLEMENTATION:
        return args, with_cache_read_in_place(kwargs)
    return None


def _after_forward(model: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    if (cache := _paged_cache_among(kwargs)) is not None:
        cache._end_pass()


def _prepare_cache(model: Any, generation_config: Any, model_kwargs: Any, *args: Any, **kwargs: Any) -> Any:
    """Puts a PagedCache in place of ``generate``'s default cache.

    If the caller passes ``cache=`` or sets ``cache_implementation``, attnkit reads that cache and makes no
    pages.
    """
    chosen = model_kwargs.get("cache") is not None or generation_config.cache_implementation is not None
    result = type(model)._prepare_cache_for_generation(
        model, generation_config, model_kwargs, *args, **kwargs
    )
    changes = vars(model).get("_attnkit_changes")
    outer = model_kwargs.get("cache")
    if changes is None or chosen or outer is None:
        return result
    has_other_attention = model.config.get_text_config(decoder=True)._attn_implementation != IMPLEMENTATION
    if has_other_attention and changes.kv_dtype is None:
        return result
    stock = outer.self_attention_cache if isinstance(outer, EncoderDecoderCache) else outer
    cache = PagedCache(model.config, changes.kv_dtype)
    if type(stock) is not DynamicCache or len(stock) != len(cache):
        if changes.kv_dtype is not None:
            warnings.warn(
                f"hf: the model makes a cache of its own, so kv_dtype={changes.kv_dtype} does not apply",
                stacklevel=1,
            )
        return result
    if generation_config.is_assistant:
        drafts = generation_config.num_assistant_tokens
        cache.activate_past_recording(recurrent_states_to_keep=drafts)  # type: ignore[no-untyped-call]
    if stock is outer:
        model_kwargs["cache"] = cache
    else:
        outer.self_attention_cache = cache
    return result
