"""PyTorch's SDPA on a GPU, held to one of its back ends. Left alone, it would not say which it had chosen."""

import functools

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from attnkit._tools.bench.paged import Call, Form, dense_form
from attnkit._tools.bench.workload import Shape


def _held_to(back_end: SDPBackend, s: Shape, call: Call) -> Form:
    def attend(
        query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, causal: bool
    ) -> torch.Tensor:
        with sdpa_kernel(back_end):
            return sdpa(query, keys, values, mask, is_causal=causal, enable_gqa=causal)

    return dense_form(attend, call)


FLASH = {"SDPA": functools.partial(_held_to, SDPBackend.FLASH_ATTENTION)}
CUDNN = {"SDPA": functools.partial(_held_to, SDPBackend.CUDNN_ATTENTION)}
