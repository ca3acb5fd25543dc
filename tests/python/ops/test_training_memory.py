"""Dense attention's workspace is linear in the tokens, but for a bias and its gradient."""

import pytest
import torch
from dense_cases import starts_of

from attnkit import _core
from attnkit._ops.tables import TABLES

HEADS, SIZE, THREADS = 2, 16, 4


def workspace_and_tensor_bytes(operator, tokens, mask_shape=None, **options):
    """Plans a call whose tensors have these leading axes. It touches none of them but the lengths."""
    rows = ("query", "key", "value", "out", "grad_out", "grad_query", "grad_key", "grad_value")
    call = {name: torch.empty(*tokens, HEADS, SIZE, dtype=torch.bfloat16) for name in rows}
    call |= {name: torch.empty(*tokens, HEADS) for name in ("softmax_max", "softmax_sum")}
    if mask_shape:
        call |= {"mask": torch.empty(mask_shape), "grad_mask": torch.empty(mask_shape)}
    arguments = tuple((call | options).get(row.name, row.default) for row in TABLES[operator])
    plan = getattr(_core, f"plan_{operator}")(arguments, THREADS)
    return plan.workspace_bytes(), sum(x.nbytes for x in call.values())


def packed(lengths):
    return {"tokens": [sum(lengths)], "cu_seqlens_q": starts_of(lengths), "cu_seqlens_k": starts_of(lengths)}


LINEAR_CALLS = {
    "plain": lambda n: {"tokens": [1, n]},
    "causal with dropout": lambda n: {
        "tokens": [1, n],
        "causal": True,
        "dropout": 0.1,
        "seed": torch.tensor(0),
    },
    "a bias for each key": lambda n: {"tokens": [1, n], "mask_shape": (n,)},
    "a bias for each row": lambda n: {"tokens": [1, n], "mask_shape": (HEADS, n, 1)},
    "one long sequence among short ones": lambda n: packed([n // 2, *[32] * (n // 64)]),
    "the same with a bias for each key": lambda n: (
        packed([n // 2, *[32] * (n // 64)]) | {"mask_shape": (n // 2,)}
    ),
}
each_pass = pytest.mark.parametrize("operator", ["attention", "attention_grad"])


@each_pass
@pytest.mark.parametrize("name", LINEAR_CALLS)
def test_four_times_the_tokens_take_at_most_four_times_the_workspace(isa, operator, name):
    (short, _), (long, tensors) = (
        workspace_and_tensor_bytes(operator, **LINEAR_CALLS[name](n)) for n in (1 << 14, 1 << 16)
    )
    assert long <= 4 * short + (1 << 16)  # which allows for alignment
    assert long <= 2 * tensors  # an fp32 copy of each


@each_pass
def test_a_bias_that_the_batch_shares_is_not_kept_for_each_sequence(isa, operator):
    workspace, tensors = workspace_and_tensor_bytes(operator, [32, 1024], (1024, 1024))
    assert workspace <= 2 * tensors
