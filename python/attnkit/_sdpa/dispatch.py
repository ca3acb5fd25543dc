"""Puts attnkit's kernels on a key of PyTorch's dispatcher that only an overriding thread has switched on.

Patching the function would miss the names that are already imported, and a ``TorchFunctionMode`` would send
every operator through Python. A dispatch key costs the other operators nothing. Autograd's threads inherit
it, and ``torch.compile`` guards on it. Importing this module registers the kernels, for good.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.compiler.config
import torch.utils.checkpoint
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad

from attnkit import _core
from attnkit._sdpa import function, multi_head

# PyTorch has no key for other libraries' modes. This one is the only mode that none of its operators use,
# and it comes before autograd, autocast and torch.func, so a kernel on it may do all that a caller may.
_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = torch._C._dispatch_key_parse(_KEY_NAME)
_CACHE_TAG = "+attnkit.override_sdpa"
_MAX_GPU_HEAD_SIZE = 256  # larger heads may not fit a GPU's shared memory

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_MULTI_HEAD = torch.ops.aten._native_multi_head_attention.default


def _is_overriding() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_KEY)


@contextlib.contextmanager
def _key_included(included: bool) -> Iterator[None]:
    was_included = _is_overriding()
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, included)
    try:
        yield
    finally:
        torch._C._dispatch_tls_set_dispatch_key_included(_KEY, was_included)


@contextlib.contextmanager
def overriding(enabled: bool) -> Iterator[None]:
    if enabled == _is_overriding():
        yield
        return
    # The compiler's caches on disk know nothing of the key, so a tag keeps the two kinds of graph apart.
    config: Any = torch.compiler.config
    tag = config.cache_key_tag.removesuffix(_CACHE_TAG) + _CACHE_TAG * enabled
    with _key_included(enabled), config.patch(cache_key_tag=tag):
        yield


def _has_kernels(query: torch.Tensor, head_size: int) -> bool:
    if query.is_cpu:
        return True
    fits = query.is_cuda and _core.has_cuda() and head_size <= _MAX_GPU_HEAD_SIZE
    return fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _knows_our_operators(x: Any) -> bool:
    """A subclass that implements operators itself, such as DTensor, has no rule for attnkit's."""
    if x is None or type(x) is torch.Tensor or isinstance(x, (FakeTensor, FunctionalTensor)):
        return True
    return type(x).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _needs_pytorch(*tensors: Any) -> bool:
    """Programs ask for the math back end alone to get second derivatives, which attnkit does not have."""
    backends = torch.backends.cuda
    is_fused = backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled()
    return (
        not (is_fused or backends.cudnn_sdp_enabled())
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or not all(map(_knows_our_operators, tensors))
    )


def _scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not _needs_pytorch(query, key, value, attn_mask):
        try:
            call = function.check_call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        except (TypeError, ValueError):
            pass  # PyTorch serves the call, or raises the error that its callers expect
        else:
            if _has_kernels(query, max(query.shape[-1], value.shape[-1])):
                return function.attend(call)
    with _key_included(False):
        return _SDPA(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)


def _native_multi_head_attention(*arguments: Any) -> Any:
    """The modules' fused path for inference calls this operator, and never SDPA."""
    call = multi_head.Call(*arguments)
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    if not _needs_pytorch(*tensors) and call.can_be_served() and _has_kernels(call.query, call.head_size):
        return multi_head.attend(call), None
    with _key_included(False):
        return _MULTI_HEAD(*arguments)


def _as_now(recompute: Callable[..., Any]) -> Callable[..., Any]:
    enabled = _is_overriding()

    def recompute_as_now(*arguments: Any, **options: Any) -> Any:
        with overriding(enabled):
            return recompute(*arguments, **options)

    return recompute_as_now


def _recompute_checkpoints_as_they_ran() -> None:
    """A backward pass often runs after the ``with`` block, and another kernel would drop other weights.

    Checkpointing restores autocast and the generators for its second run, but has no hook for more state.
    """
    checkpoint: Any = torch.utils.checkpoint
    forward, init = checkpoint.CheckpointFunction.forward, checkpoint._CheckpointFrame.__init__

    @functools.wraps(forward)
    def reentrant_forward(ctx: Any, run_function: Any, *others: Any) -> Any:
        return forward(ctx, _as_now(run_function), *others)

    @functools.wraps(init)
    def frame_init(frame: Any, recompute_fn: Any, *others: Any, **options: Any) -> None:
        init(frame, _as_now(recompute_fn), *others, **options)

    checkpoint.CheckpointFunction.forward = staticmethod(reentrant_forward)
    checkpoint._CheckpointFrame.__init__ = frame_init


def _register() -> list[torch.library.Library]:
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    # Higher-order operators, such as torch.cond, have a dispatcher of their own.
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_KEY)
    for operator in list(torch._ops._higher_order_ops.values()):
        operator.fallthrough(_KEY)
    aten.impl(_SDPA, _scaled_dot_product_attention, _KEY_NAME)
    aten.impl(_MULTI_HEAD, _native_multi_head_attention, _KEY_NAME)
    _recompute_checkpoints_as_they_ran()
    return [others, aten]


_LIBRARIES = _register()
