"""The mask function: it tells the attention function what a query sees, without a quadratic mask."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils

from attnkit.hf._lazy import LazyTensor, is_traced, placeholder
from attnkit.hf._visibility import Visibility, with_padding

# Each of these factories returns a closure, which its code identifies.
_FACTORIES: dict[Any, str] = {
    masking_utils.and_masks().__code__: "all",
    masking_utils.sliding_window_overlay(1).__code__: "window",
    masking_utils.sliding_window_bidirectional_overlay(1).__code__: "two-sided window",
    masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__: "documents",
    masking_utils.remap_positions_for_packed_sequence(bool, torch.empty(0)).__code__: "within documents",
}
# The code of these models takes any mask for a boolean one, and so is wrong with eager attention too.
_NEED_BOOLEAN_MASK = ("nemotron_asr_streaming_encoder",)


def _add_pattern(function: Any, visibility: Visibility) -> Visibility | None:
    """Narrows the visibility by one of transformers' mask functions. Gives None for one of another kind."""
    if function is masking_utils.causal_mask_function:
        return visibility._replace(causal=True, lookahead=None)
    if function is masking_utils.bidirectional_mask_function:
        return visibility
    kind = _FACTORIES.get(getattr(function, "__code__", None))
    terms = (
        dict(
            zip(
                function.__code__.co_freevars,
                [cell.cell_contents for cell in function.__closure__],
                strict=True,
            )
        )
        if kind
        else {}
    )
    if kind == "all":
        narrowed: Visibility | None = visibility
        # The documents come last, and what holds within them has to know that there are some.
        for part in reversed(terms["mask_functions"]):
            narrowed = narrowed and _add_pattern(part, narrowed)
        return narrowed
    if kind == "window" and visibility.window is None:
        return visibility._replace(window=terms["sliding_window"])
    if kind == "two-sided window" and visibility.window is None:
        reach = terms["sliding_window"]
        return visibility._replace(window=reach + 1, lookahead=None if visibility.causal else reach)
    if kind == "documents":
        documents = terms["packed_sequence_mask"]
        is_first = documents.diff(prepend=documents[:, :1] - 1).flatten() != 0
        starts = torch.nn.functional.pad(is_first.nonzero()[:, 0], (0, 1), value=len(is_first))
        return visibility._replace(document_starts=starts)
    # Positions rise by one within a document, so causality and windows mean the same in either numbering.
    if kind == "within documents" and visibility.document_starts is not None:
        return _add_pattern(terms["mask_function"], visibility)
    return None


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **others: Any,
) -> torch.Tensor | None:
    """Gives eager attention's mask, lazily, as a model's code expects for attention that is new to it."""
    # The caller may change its tensor before the last layer, or a recomputation, has read ours.
    attention_mask = None if attention_mask is None else attention_mask.clone()
    arguments: dict[str, Any] = others | {
        "batch_size": batch_size,
        "q_length": q_length,
        "kv_length": kv_length,
        "q_offset": q_offset,
        "kv_offset": kv_offset,
        "mask_function": mask_function,
        "attention_mask": attention_mask,
        "device": device,
        "allow_is_causal_skip": False,
    }
    if getattr(others.get("config"), "model_type", None) in _NEED_BOOLEAN_MASK:
        return masking_utils.sdpa_mask(**arguments)
    shape = (batch_size, 1, q_length, kv_length)
    if is_traced():
        rows_are_alike = attention_mask is None and mask_function is masking_utils.causal_mask_function
        arguments["batch_size"] = 1 if rows_are_alike else batch_size
        mask: Any = masking_utils.eager_mask(dtype=dtype, **arguments)
        return None if mask is None else mask.expand(shape)

    visibility = _add_pattern(mask_function, Visibility())
    # A static cache has unused slots after the queries, and its offset is a tensor.
    are_last = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
    if visibility is not None and (are_last or mask_function is masking_utils.bidirectional_mask_function):
        is_token = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        is_token = None if is_token is None else is_token[:, kv_offset : kv_offset + kv_length]
        visibility = with_padding(visibility, is_token, q_length)
        if visibility.causal or visibility.window is not None or visibility.document_starts is not None:
            visibility = visibility._replace(lengths=(q_length, kv_length))
        elif visibility.mask is None and others.get("allow_is_bidirectional_skip"):
            return None
        arguments["allow_is_bidirectional_skip"] = False
        visible: Callable[[], Any] = functools.partial(masking_utils.sdpa_mask, **arguments)
    else:
        if (mask := masking_utils.sdpa_mask(**arguments)) is None:
            return None
        visibility, visible = Visibility(mask=mask), functools.partial(mask.to)

    def compute() -> torch.Tensor:
        return torch.where(visible(), torch.zeros((), dtype=dtype, device=device), torch.finfo(dtype).min)

    return LazyTensor.make(placeholder(shape, dtype, device), visibility, compute)
