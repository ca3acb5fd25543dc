"""zentorch's attention. Its releases have no paged kernel, so it gets contiguous data."""

import torch
import zentorch  # noqa: F401  (registers its operators)

from attnkit._tools.bench.paged import Call, Form, dense_form
from attnkit._tools.bench.workload import Shape


def _sdpa(s: Shape, call: Call) -> Form:
    def attend(*operands: torch.Tensor | bool | None) -> torch.Tensor:
        *tensors, mask, causal = operands
        if isinstance(mask, torch.Tensor):
            mask = mask.to(call["query"].dtype).log()  # it takes only a mask to add
        return torch.ops.zentorch.zentorch_sdpa(*tensors, 0.0, causal, attn_mask=mask)[0]  # type: ignore[no-any-return]

    return dense_form(attend, call)


FORMS = {"zentorch_sdpa": _sdpa}
