"""CANN's RopeQuantKvcache, and the wider operator that torch_npu calls by that name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import attnkit
from attnkit._arrays import AnyArray, dense_copy, empty, indices
from attnkit.ascend._contracts import check_cann, with_ascend_errors

Outputs = tuple[AnyArray, AnyArray, AnyArray, AnyArray, AnyArray]


def _shaped(x: AnyArray, *shape: int) -> AnyArray:
    """A view costs as much as rotating a token, so none is made that is not needed."""
    return x if x.shape == shape else x.reshape(*shape)


def _split(heads: AnyArray, query_heads: int, kv_heads: int) -> Sequence[AnyArray]:
    if isinstance(heads, np.ndarray):
        return np.split(heads, [query_heads, query_heads + kv_heads], 1)
    parts: Sequence[AnyArray] = heads.split_with_sizes((query_heads, kv_heads, kv_heads), 1)
    return parts


def _write(
    inputs: dict[str, AnyArray], shapes: dict[str, list[int]], paged: bool, kv_output: bool, **scales: Any
) -> Outputs:
    qkv, key_cache, value_cache = inputs["qkv"], inputs["k_cache"], inputs["v_cache"]
    query_heads, (kv_heads, channels) = shapes["q"][-2], shapes["k"][-2:]
    sequences, each = qkv.shape[0], qkv.shape[1] if qkv.ndim == 3 else 1
    tokens = sequences * each
    slots = inputs["indice"].reshape(-1) if inputs["indice"].ndim != 1 else inputs["indice"]
    if not paged:  # a sequence's cache is one page
        first = [b * key_cache.shape[1] + row for b, row in enumerate(slots.tolist())]
        slots = indices(qkv, first)
        if each != 1:
            slots = (slots[:, None] + indices(qkv, range(each))).reshape(-1)
    heads = qkv.reshape(tokens, query_heads + 2 * kv_heads, channels)
    query, key, value = _split(heads, query_heads, kv_heads)
    cos, sin = _shaped(inputs["cos"], tokens, channels), _shaped(inputs["sin"], tokens, channels)
    query, key = attnkit.rope_quant_kvcache(
        query, key, value, cos, sin, key_cache, value_cache, slots, **scales
    )
    if kv_output:
        key, value = key.reshape(shapes["k"]), dense_copy(value).reshape(shapes["v"])
    else:
        key = value = empty(qkv, (0,))
    return _shaped(query, *shapes["q"]), key, value, key_cache, value_cache


@with_ascend_errors
def rope_quant_kvcache(
    qkv: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    quant_scale: AnyArray,
    quant_offset: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    indice: AnyArray,
    *,
    size_splits: Sequence[int],
    layout: str = "BSND",
    kv_output: bool = False,
) -> Outputs:
    """Returns q, k, v and the two caches. As in CANN, ``layout`` and ``kv_output`` change nothing."""
    inputs = {"qkv": qkv, "cos": cos, "sin": sin, "k_cache": k_cache, "v_cache": v_cache, "indice": indice}
    inputs |= {"quant_scale": quant_scale, "quant_offset": quant_offset}
    shapes = check_cann("rope_quant_kvcache", inputs, size_splits=size_splits)
    scale, zero = quant_scale.reshape(-1), quant_offset.reshape(-1)
    return _write(
        inputs, shapes, False, True, key_scale=scale, value_scale=scale, key_zero=zero, value_zero=zero
    )


@with_ascend_errors
def npu_rope_quant_kvcache(
    x: AnyArray,
    cos: AnyArray,
    sin: AnyArray,
    k_cache: AnyArray,
    v_cache: AnyArray,
    indices: AnyArray,
    scale_k: AnyArray,
    scale_v: AnyArray,
    size_splits: Sequence[int],
    *,
    offset_k: AnyArray = None,
    offset_v: AnyArray = None,
    quant_mode: int = 0,
    input_layout: str = "BSND",
    kv_output: bool = False,
    cache_mode: str = "contiguous",
) -> Outputs:
    """Returns q, k, v and the two caches. k and v are empty unless ``kv_output``.

    As in torch_npu, an offset counts only if both are given.
    """
    inputs = {"qkv": x, "cos": cos, "sin": sin, "k_cache": k_cache, "v_cache": v_cache, "indice": indices}
    inputs |= {"scale_k": scale_k, "scale_v": scale_v, "offset_k": offset_k, "offset_v": offset_v}
    cache_mode = cache_mode.lower() if isinstance(cache_mode, str) else cache_mode
    attributes = {"layout": input_layout, "cache_mode": cache_mode, "quant_mode": quant_mode}
    shapes = check_cann("npu_rope_quant_kvcache", inputs, size_splits=size_splits, **attributes)
    scales = {"key_scale": scale_k, "value_scale": scale_v}
    if offset_k is not None and offset_v is not None:
        scales |= {"key_zero": offset_k, "value_zero": offset_v}
    scales = {name: _shaped(scale, *shapes["k"][-2:]) for name, scale in scales.items()}
    return _write(inputs, shapes, cache_mode == "page", bool(kv_output), **scales)
