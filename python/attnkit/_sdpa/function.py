"""Checks a call in SDPA's terms, and turns its [..., H, L, D] into dense attention's [..., L, H, D]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attnkit._arrays import HAVE_TORCH
from attnkit._core import MAX_HEAD_SIZE, MAX_HEADS
from attnkit._errors import check_number, raising_argument_errors
from attnkit._ops.training import dense_attention

if TYPE_CHECKING or HAVE_TORCH:
    import torch
    from torch import Tensor

    KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_NAME = "scaled_dot_product_attention"
# The kernels refuse a larger scale, but in a traced graph only when it is too late to use PyTorch.
_MAX_SCALE = 3.4e38


class Call(NamedTuple):
    """A call that attnkit can serve, after autocast."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    top_left: bool
    scale: float | None
    batch: Sequence[int]  # the result's axes before the heads
    heads: int
    kv_heads: int
    is_regular: bool  # the operands have four axes, heads and channels, and one batch size


@raising_argument_errors
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """``torch.nn.functional.scaled_dot_product_attention``, for fp32, fp16 and bf16. Leading axes broadcast.

    Args:
        query: [..., Hq, Lq, D].
        key: [..., Hkv, Lk, D].
        value: [..., Hkv, Lk, Dv].
        attn_mask: broadcasts to [..., Hq, Lq, Lk]. True attends; a float is added to the score, and may
            require a gradient. It may also be a bias of ``torch.nn.attention.bias``.
        dropout_p: the chance that a weight is dropped. Each call draws one seed from PyTorch's generator.
        is_causal: query i sees the keys up to i.
        scale: 1 / sqrt(D) by default.
        enable_gqa: lets Hkv be any divisor of Hq.

    Returns:
        [..., Hq, Lq, Dv]. A row that sees no key gives 0.
    """
    return attend(check_call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa))


def check_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Call:
    """Raises ``TypeError`` or ``ValueError`` for a call that is wrong, or that only PyTorch can serve."""
    _check_plain("query", query)
    _check_plain("key", key)
    _check_plain("value", value)
    top_left = True
    if attn_mask is not None:
        if is_causal:
            raise ValueError(f"{_NAME}: attn_mask is given, but needs is_causal to be false")
        # Importing the class CausalBias would import PyTorch's compiler, which takes seconds.
        if hasattr(attn_mask, "seq_len_kv"):
            attn_mask, is_causal, top_left = None, True, _is_top_left(attn_mask, query, key)
        else:
            _check_plain("attn_mask", attn_mask)
    if torch._C._is_any_autocast_enabled():
        query, key, value, attn_mask = (_autocast(x) for x in (query, key, value, attn_mask))
    _check_dtypes(query, key, value, attn_mask)
    _check_numbers(dropout_p, scale)

    q, k, v = query.shape, key.shape, value.shape
    is_regular = (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and 0 < k[1] <= q[1] <= MAX_HEADS
        and (q[1] % k[1] == 0 if enable_gqa else q[1] == k[1] or k[1] == 1)
        and q[3] > 0
        and v[3] > 0
    )
    batch, heads, kv_heads = ((q[0],), q[1], k[1]) if is_regular else _leading_axes(q, k, v, enable_gqa)
    _check_rows(q, k, v)
    if attn_mask is not None:
        _check_mask_shape(attn_mask.shape, (*batch, heads, q[-2], k[-2])[-max(len(q), len(k), len(v)) :])
    options = dropout_p, is_causal, top_left, scale
    return Call(query, key, value, attn_mask, *options, batch, heads, kv_heads, is_regular)


def attend(call: Call) -> Tensor:
    out = (
        _attend_heads(call, call.query, call.key, call.value, call.mask)
        if call.is_regular
        else _attend_broadcast(call)
    )
    # Callers view the result, so it has the strides that PyTorch's would.
    return out if _is_fused_in_pytorch(call) else out.contiguous()


def _is_fused_in_pytorch(call: Call) -> bool:
    """PyTorch's fused kernels keep the query's order in memory, and its unfused attention does not."""
    query, key, value, mask = call.query, call.key, call.value, call.mask
    if not call.is_regular and not (
        query.ndim == key.ndim == value.ndim == 3
        and query.shape[0] == call.heads
        and key.shape[0] == value.shape[0]
    ):
        return False
    takes_mask = mask is None or (mask.ndim in (2, query.ndim) and not mask.requires_grad)
    return query.is_cuda or (takes_mask and call.dropout == 0 and key.stride(-1) == value.stride(-1) == 1)


def _attend_broadcast(call: Call) -> Tensor:
    query, key, value, mask = call.query, call.key, call.value, call.mask
    rank = max(query.ndim, key.ndim, value.ndim)
    shape = (*call.batch, call.heads, query.shape[-2], value.shape[-1])[-rank:]
    if any(size == 0 for size in shape) or call.kv_heads == 0:
        # The empty sums give each operand a gradient of 0.
        operands = [x for x in (query, key, value, mask) if x is not None and x.is_floating_point()]
        return query.new_zeros(shape) + sum(x[None][:0].sum().to(query.dtype) for x in operands)
    if query.shape[-1] == 0:  # every dot product is 0, as it is with one channel of zeros
        query, key = (torch.nn.functional.pad(x, (0, 1)) for x in (query, key))
    query = _with_heads(query, call.heads)
    key, value = (_with_heads(x, call.kv_heads) for x in (key, value))
    if rank == 3 and call.kv_heads == call.heads:  # a batch, which may be longer than the limit on heads
        query, key, value = (x[:, None] for x in (query, key, value))
        mask = mask[:, None] if mask is not None and mask.ndim == 3 else mask
    return _attend_heads(call, query, key, value, mask).view(shape)


def _attend_heads(call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """The operands and the result are [..., H, L, D]."""
    out: Tensor = dense_attention(
        query.transpose(-3, -2),
        key.transpose(-3, -2),
        value.transpose(-3, -2),
        mask=mask,
        causal=call.causal,
        top_left=call.top_left,
        scale=call.scale,
        dropout=call.dropout,
        like_query=True,
    )
    return out.transpose(-3, -2)


def _with_heads(x: Tensor, heads: int) -> Tensor:
    if _heads_of(x.shape) == 1:
        return x.expand(*x.shape[:-3], heads, -1, -1)
    return x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3)


def _heads_of(shape: Sequence[int]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _leading_axes(
    q: Sequence[int], k: Sequence[int], v: Sequence[int], enable_gqa: bool
) -> tuple[Sequence[int], int, int]:
    """The result's batch axes and heads, and the fewest KV heads that the keys and values can share."""
    least_rank = 3 if enable_gqa else 2
    for name, shape in ("query", q), ("key", k), ("value", v):
        if len(shape) < least_rank:
            reason = " with enable_gqa" if enable_gqa else ""
            raise ValueError(f"{_NAME}: {name} has shape {[*shape]}, but needs {least_rank} axes{reason}")
    leading = [*q[:-2]]
    for name, shape in ("key", k), ("value", v):
        own, own_heads = [*shape[:-2]], _heads_of(shape)
        if enable_gqa:
            if own_heads != 0 and q[-3] % own_heads != 0:
                raise ValueError(f"{_NAME}: {name} has {own_heads} heads, but needs a divisor of {q[-3]}")
            own[-1] = 1
        leading, own = [1] * (len(own) - len(leading)) + leading, [1] * (len(leading) - len(own)) + own
        if any(a != b and a != 1 and b != 1 for a, b in zip(leading, own, strict=True)):
            hint = "" if enable_gqa else " (fewer KV heads need enable_gqa)"
            raise ValueError(
                f"{_NAME}: {name} has shape {[*shape]}, but its leading axes need to broadcast with "
                f"{leading}{hint}"
            )
        leading = [b if a == 1 else a for a, b in zip(leading, own, strict=True)]
    heads = leading[-1] if leading else 1
    key_heads, value_heads = _heads_of(k), _heads_of(v)
    kv_heads = key_heads if key_heads == value_heads else math.lcm(int(key_heads), int(value_heads))
    if heads > MAX_HEADS and (len(leading) > 1 or kv_heads != heads):
        raise ValueError(f"{_NAME}: query has {heads} heads, but needs at most {MAX_HEADS}")
    return leading[:-1], heads, kv_heads


def _check_plain(name: str, x: Any) -> None:
    if not HAVE_TORCH or not isinstance(x, Tensor):
        raise TypeError(f"{_NAME}: {name} has type {type(x).__name__}, but needs to be a torch tensor")
    if x.is_nested or x.layout != torch.strided:
        raise TypeError(f"{_NAME}: {name} is nested or sparse, but needs to be plain")


def _is_top_left(bias: Any, query: Tensor, key: Tensor) -> bool:
    """As in PyTorch, the sizes of a ``CausalBias`` matter only if they move its diagonal."""
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return True
    if query.shape[-2:-1] != (bias.seq_len_q,) or key.shape[-2:-1] != (bias.seq_len_kv,):
        raise ValueError(
            f"{_NAME}: attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but query has "
            f"shape {[*query.shape]} and key {[*key.shape]}"
        )
    return False


def _autocast(x: Any) -> Any:
    """PyTorch casts each of the tensors by itself, and a float mask too."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64 or not (x.is_cpu or x.is_cuda):
        return x
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def _check_dtypes(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    dtype, device = query.dtype, query.device
    if dtype not in KERNEL_DTYPES:
        raise ValueError(f"{_NAME}: query has dtype {dtype}, but needs float32, float16 or bfloat16")
    for name, x in ("key", key), ("value", value):
        if x.dtype != dtype:
            raise ValueError(f"{_NAME}: {name} has dtype {x.dtype}, but needs the query's {dtype}")
        if x.device != device:
            raise ValueError(f"{_NAME}: {name} is on {x.device}, but needs to be on the query's {device}")
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, dtype):
        raise ValueError(
            f"{_NAME}: attn_mask has dtype {mask.dtype}, but needs bool, float32 or the query's {dtype}"
        )
    if mask is not None and mask.device != device:
        raise ValueError(f"{_NAME}: attn_mask is on {mask.device}, but needs to be on the query's {device}")


def _check_numbers(dropout_p: float, scale: float | None) -> None:
    check_number("scaled_dot_product_attention: dropout_p", dropout_p)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: dropout_p is {dropout_p}, but needs to be from 0 to 1")
    if scale is not None:
        check_number("scaled_dot_product_attention: scale", scale)
        if not -_MAX_SCALE <= scale <= _MAX_SCALE:
            raise ValueError(f"{_NAME}: scale is {scale}, but needs to be finite in float32")


def _check_rows(q: Sequence[int], k: Sequence[int], v: Sequence[int]) -> None:
    if k[-1] != q[-1]:
        raise ValueError(f"{_NAME}: key has head size {k[-1]}, but needs the query's {q[-1]}")
    if v[-2] != k[-2]:
        raise ValueError(f"{_NAME}: value has {v[-2]} tokens, but needs the key's {k[-2]}")
    for name, shape in ("query", q), ("value", v):
        if shape[-1] > MAX_HEAD_SIZE:
            raise ValueError(f"{_NAME}: {name} has head size {shape[-1]}, but needs at most {MAX_HEAD_SIZE}")


def _check_mask_shape(shape: Sequence[int], scores: Sequence[int]) -> None:
    fits = len(shape) <= len(scores)
    for axis in range(-len(shape), 0):
        # Unlike `or`, this can be decided for a traced size that depends on data.
        fits = fits and (shape[axis] == scores[axis]) | (shape[axis] == 1)
    if not fits:
        raise ValueError(f"{_NAME}: attn_mask has shape {[*shape]}, but needs to broadcast to {[*scores]}")
