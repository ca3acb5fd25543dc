"""The last rank errs. Every rank has to raise, and the group has to stay in step."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ring_checks import cumulative, operands

from attnkit._ops import training_operators
from attnkit.distributed import context_parallel_decode, ring_attention, shard, unshard


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def check_bad_shards():
    size, last = dist.get_world_size(), is_last()
    good, starts = operands(4), cumulative([size, size])
    packed = {name: x[0, :2] for name, x in good.items()} | {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    others = cumulative([size + last, size - last])
    many = cumulative([0] * 99 + others.diff().tolist())
    for action, message in (
        (lambda: shard(torch.ones(1, 2 * size + 1)), f"{size} ranks need a multiple of {2 * size}"),
        (lambda: shard(torch.ones(1, 2 * size + last)), "need a multiple"),
        (lambda: unshard(torch.ones(1, 2 + 2 * last)), r"x \[1, 4\].* need to agree"),
        (lambda: (shard if last else unshard)(torch.ones(1, 2 * size)), "is in shard with"),
        (lambda: unshard(torch.ones(1, 2, device="meta" if last else "cpu")), "x is on meta"),
        (lambda: shard(torch.ones(2 * size), cu_seqlens=others), r"cu_seqlens=\[0, .* need to agree"),
        (lambda: shard(torch.ones(2 * size), cu_seqlens=many), "102 values with the hash .* need to agree"),
        (lambda: unshard(torch.ones(2 + last), cu_seqlens=starts), r"shape \[3\], but needs 2 tokens"),
        (lambda: unshard(torch.ones(2, 1 + last), cu_seqlens=starts), r"x \[T, 2\].* need to agree"),
        (lambda: ring_attention(**operands(4 + 2 * last)), r"query \[2, 6, 4, 24\].* need to agree"),
        (lambda: ring_attention(**operands(4, torch.half) if last else good), "float16.* need to agree"),
        (lambda: ring_attention(**good, causal=last), "causal=True"),
        (
            lambda: ring_attention(**good | {"key": good["key"].clone().requires_grad_(last)}),
            "gradients=True",
        ),
        (lambda: ring_attention(**operands(3), causal=True), "needs one even number"),
        (lambda: ring_attention(**good | {"key": good["key"][..., last:]}), "axis D differs"),
        (lambda: ring_attention(**packed if last else good), r"query \[T, 4, 24\].* need to agree"),
        (lambda: ring_attention(**packed | {"cu_seqlens_k": others}), "cu_seqlens_k=.* need to agree"),
        (lambda: ring_attention(**packed | {"cu_seqlens_k": others}, causal=True), "causal needs them equal"),
        (lambda: ring_attention(**packed | {"query": packed["query"][last:]}), "describes whole sequences"),
        (lambda: ring_attention(**packed | {"value": packed["value"][last:]}), "axis Tk differs"),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(TypeError if last else ValueError, match="causal has type Tensor"):
        ring_attention(**good, causal=torch.ones(2) if last else True)
    with pytest.raises(TypeError if last else ValueError, match="x is sparse"):
        unshard(torch.ones(1, 2).to_sparse() if last else torch.ones(1, 2))


def check_bad_decodes():
    last = is_last()
    keys, page = torch.ones(1, 4, 2, 24), (torch.tensor([[0]]), torch.tensor([4]))
    decode = functools.partial(context_parallel_decode, torch.ones(1, 4, 24), keys, keys)
    codes = [x.to(torch.int8) for x in decode.args]
    int8 = functools.partial(context_parallel_decode, *codes, *page, key_scale=1, value_scale=1)
    for action, message in (
        (lambda: decode(torch.tensor([[int(last)]]), torch.tensor([4])), r"block_tables\[0, 0\] is 1"),
        (lambda: decode(*page, scale=1.0 + last), "scale=2"),
        (lambda: decode(*page, causal=False, lookahead=1 + last), "lookahead=2"),
        (lambda: decode(*page, sequence_scale=torch.tensor([1.0 + last])), r"sequence_scale=\[2"),
        (lambda: decode(*page, window=9, alibi_slopes=torch.ones(4) if last else None), "alibi_slopes=None"),
        (lambda: decode(*page, alibi_slopes=torch.ones(1, 4) + last), r"alibi_slopes=\[\[2"),
        (lambda: decode(*page, out=torch.zeros(1, 1 if last else 4, 24).expand(1, 4, 24)), "out is expanded"),
        (lambda: int8(query_scale=1 if last else None), "query_scale is missing"),
        (lambda: int8(query_scale=1 if last else torch.ones(3)), "query_scale has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    spelled_out = {"causal": True, "softcap": 2} if last else {"softcap": 2.0}
    torch.testing.assert_close(decode(*page, **spelled_out), torch.ones(1, 4, 24))


def failing_in(operator, rank, call, fail):
    """Makes one rank run `fail` in this call of the operator, counted from 0."""
    calls, real = itertools.count(), getattr(training_operators, operator)

    def run(**arguments):
        if next(calls) == call and dist.get_rank() == rank:
            fail()
        return real(**arguments)

    return mock.patch.object(training_operators, operator, run)


def check_failures_on_the_way():
    size, last = dist.get_world_size(), is_last()
    leaves = [x.requires_grad_() for x in operands(4).values()]
    run_out = mock.Mock(side_effect=MemoryError("no room"))
    # The forward pass has one more call, which checks the arguments.
    for operator, calls in ("attention", size + 1), ("attention_grad", size):
        for call in range(calls):
            failure = pytest.raises(MemoryError if last else RuntimeError, match="no room")
            with failing_in(operator, size - 1, call, run_out), failure:
                ring_attention(*leaves, causal=True).sum().backward()

    first, second = (ring_attention(*leaves).sum() for _ in range(2))
    with pytest.raises(ValueError, match=r"the gradient of call .* need to agree"):
        (first if last else second).backward()
    skipped = ring_attention(*leaves).sum()
    with pytest.raises(ValueError, match=r"the gradient of call .* need to agree"):
        ring_attention(*leaves) if last else skipped.backward()

    overwritten = leaves[0].clone()
    loss = ring_attention(overwritten, *leaves[1:]).sum()
    if last:
        overwritten.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
