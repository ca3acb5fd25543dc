"""torch.compile's attention, FlexAttention. Compiling SDPA would only call SDPA."""

import functools

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from attnkit._tools.bench.paged import Call, Form, dense_form, uniform_parts
from attnkit._tools.bench.workload import Shape


def _flex(s: Shape, call: Call) -> Form:
    torch.compiler.reset()  # or a sweep would reach the limit on one function's versions
    too_many_shapes = len(uniform_parts(call)) > torch._dynamo.config.recompile_limit
    compiled = torch.compile(flex_attention, dynamic=too_many_shapes, fullgraph=True)

    @functools.cache
    def causal_blocks(rows: int, keys: int, group: int) -> BlockMask:
        def sees(
            batch: torch.Tensor, head: torch.Tensor, row: torch.Tensor, key: torch.Tensor
        ) -> torch.Tensor:
            return key <= row // group + (keys - rows // group)

        return create_block_mask(sees, None, None, rows, keys, call["query"].device)

    def attend(
        query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, causal: bool
    ) -> torch.Tensor:
        group = 1 if causal else s.heads // s.kv_heads
        blocks = causal_blocks(query.shape[2], keys.shape[2], group) if causal or mask is not None else None
        return compiled(query, keys, values, block_mask=blocks, enable_gqa=True)

    return dense_form(attend, call)


FORMS = {"FlexAttention": _flex}
