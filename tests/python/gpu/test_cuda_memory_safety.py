"""Every CUDA kernel, and bad values that only a kernel sees. compute-sanitizer runs these too."""

import pytest
import torch
from cuda_calls import (
    assert_dense_is_right,
    attention_grad,
    compress_call,
    indexer_call,
    int8_query_call,
    packed_call,
    page_write_call,
    paged_call,
    ring_attention_update,
    ring_call,
    sparse_call,
    to,
    write_call,
)
from drawing import Draw, same_bits

import attnkit
from attnkit import reference

HUGE = 2**31 - 1


def test_every_kernel_at_a_small_size(device):
    """Small enough for compute-sanitizer."""
    for function, call in (
        ("paged_attention", paged_call() | {"mask": torch.rand(300) < 0.8}),
        ("paged_attention", paged_call(size=288, value_size=256, heads=24, query_lens=(1, 1))),
        ("paged_attention", paged_call(size=320, value_size=264, query_lens=(1, 1), length=70)),
        ("paged_attention", paged_call(torch.float32, 20)),
        ("paged_attention", int8_query_call()),
        ("sparse_attention", sparse_call()),
        ("lightning_indexer", indexer_call()),
        ("compress_kv_cache", compress_call()),
    ):
        got = getattr(attnkit, function)(**to(device, call)).cpu()
        wanted = getattr(reference, function)(**call)
        torch.testing.assert_close(
            got.double(),
            wanted.double(),
            atol=0.03 * float(wanted.abs().max()) * got.is_floating_point(),
            rtol=0,
        )

    call = write_call() | {
        "query": torch.randn(5, 3, 24),
        "cos": torch.randn(5, 16),
        "sin": torch.randn(5, 16),
    }
    got = attnkit.rope_quant_kvcache(**to(device, call))
    torch.testing.assert_close(
        [x.cpu().double() for x in got], reference.rope_quant_kvcache(**call), atol=1e-5, rtol=0
    )

    for function, operands, shape, keys in (
        ("attention", 3, (1, 70, 2, 32), 70),
        ("floyd_attention", 5, (1, 1, 18, 18, 32), 18),
    ):
        leaves = [torch.randn(shape).half().requires_grad_() for _ in range(operands)]
        bias = torch.randn(keys, requires_grad=True)
        outs = (
            getattr(attnkit, function)(*(x.to(device) for x in leaves), mask=bias.to(device)),
            getattr(reference, function)(*leaves, mask=bias),
        )
        torch.testing.assert_close(
            *(torch.autograd.grad(out.square().sum(), [*leaves, bias]) for out in outs), atol=0.03, rtol=0.01
        )
    assert_dense_is_right(device, packed_call() | {"dropout": 0.2, "seed": torch.tensor(1)})


def changed(make, name, index, value):
    def call():
        made = make()
        made[name][index] = value
        return made

    return call


def with_arguments(make, **arguments):
    return lambda: make() | arguments


BAD_VALUES = [
    (
        attnkit.paged_attention,
        changed(paged_call, "block_tables", (1, 2), page),
        rf"block_tables\[1\] holds {page}",
    )
    for page in (40, -1, 2**40)
]
BAD_VALUES += [
    (
        attnkit.paged_attention,
        changed(paged_call, "context_lens", 0, length),
        rf"context_lens\[0\] is {length}",
    )
    for length in (321, -1, 2**32 + 5)
]
BAD_VALUES += [
    (attnkit.paged_attention, changed(paged_call, "query_lens", 1, -3), "sequence 1 has -3 new tokens"),
    (attnkit.paged_attention, changed(paged_call, "query_lens", 1, 21), "21 tokens, but .* sum to 22"),
    (attnkit.paged_attention, changed(paged_call, "query_lens", 1, 19), "21 tokens, but .* sum to 20"),
    (attnkit.paged_attention, with_arguments(paged_call, max_context_len=299), "is 300, .* max_context_len"),
    (attnkit.paged_attention, with_arguments(paged_call, mask=torch.zeros(299)), "a mask that covers"),
    (
        attnkit.paged_attention,
        with_arguments(paged_call, query_positions=torch.full((21,), 2**62)),
        "query_positions",
    ),
    (attnkit.paged_attention, with_arguments(int8_query_call, key_scale=0.0), "finite and not zero"),
    (attnkit.paged_attention, with_arguments(int8_query_call, value_zero=torch.inf), "zero point"),
    (attnkit.paged_attention, with_arguments(int8_query_call, query_scale=torch.inf), "query_scale for head"),
    (
        attnkit.paged_attention,
        changed(int8_query_call, "probability_scale", 2, 128),
        r"probability_scale\[2\]",
    ),
    (attnkit.sparse_attention, changed(sparse_call, "indices", (5, 0, 3), 37), r"indices\[5\] holds 37"),
    (attnkit.sparse_attention, changed(sparse_call, "indices", (0, 0, 0), -2), r"indices\[0\] holds -2"),
    (attnkit.lightning_indexer, changed(indexer_call, "block_tables", (0, 18), HUGE), "block_tables"),
    (attnkit.lightning_indexer, changed(indexer_call, "context_lens", 1, HUGE), "context_lens"),
    (attnkit.lightning_indexer, changed(indexer_call, "query_lens", 0, 9), "sum to 29"),
    (attnkit.write_kv_cache, changed(write_call, "slots", 3, 20), r"slots\[3\] is 20"),
    (attnkit.write_kv_cache, changed(write_call, "key_scale", (1, 7), 0), "head 1, channel 7"),
    (attnkit.write_kv_cache, changed(page_write_call, "slots", 3, 12), r"slots\[3\] is 12"),
    (attnkit.write_kv_cache, changed(page_write_call, "residual_pages", 2, 2), r"residual_pages\[2\] is 2"),
    (attnkit.write_kv_cache, changed(page_write_call, "residual_pages", 2, 0), "needs to differ"),
    (attnkit.compress_kv_cache, changed(compress_call, "sequence_lens", 0, 9), "sum to 16"),
    (attnkit.compress_kv_cache, changed(compress_call, "windows", (1, 0), -1), "windows"),
    (attnkit.compress_kv_cache, changed(compress_call, "merge_starts", (1, 0), 4), "merge_starts"),
    (attnkit.compress_kv_cache, changed(compress_call, "first_slots", (1, 1), 42), "leave room"),
    (attnkit.compress_kv_cache, changed(compress_call, "first_slots", (1, 1), 2), "no other head takes"),
    (ring_attention_update, changed(ring_call, "sequence_starts", 1, 10**6), "sequence_starts"),
    (ring_attention_update, changed(ring_call, "sequence_starts", 0, -(10**6)), "sequence_starts"),
    (ring_attention_update, changed(ring_call, "sequence_starts", 2, 8), "sequence_starts"),
]
BAD_VALUES += [
    (function, changed(packed_call, name, index, start), rf"{name}\[{index}\] is {start}")
    for function in (attnkit.attention, attention_grad)
    for name in ("cu_seqlens_q", "cu_seqlens_k")
    for index, start in ((0, 1), (1, -1), (1, 2**32 + 3), (2, 2), (3, HUGE), (3, 72))
]
BAD_VALUES += [
    (function, with_arguments(packed_call, mask=torch.zeros(shape)), message)
    for function in (attnkit.attention, attention_grad)
    for shape, message in (((70, 299), "covers 299 keys, .* 300"), ((69, 300), "covers 69 queries, .* 70"))
]


@pytest.mark.parametrize(("function", "make_call", "message"), BAD_VALUES)
def test_a_bad_value_stays_within_its_tensors_and_is_reported_once(device, function, make_call, message):
    function(**to(device, make_call()))
    with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
        attnkit.check_errors()
    attnkit.check_errors()


def test_bad_values_in_any_of_the_starts_stay_within_the_tensors(device, seeds):
    for seed in seeds(40):
        draw, call = Draw(seed), packed_call((2, 20, 1, 1, 0, 3), (300, 9, 280, 300, 0, 1))
        name = draw.choice(("cu_seqlens_q", "cu_seqlens_k"))
        starts, tokens = call[name], int(call[name][-1])
        for index in draw.sample(range(7), 3):
            starts[index] = draw.randint(0, tokens)
        starts[draw.randrange(7)] = draw.choice((-(2**63), -1, tokens + 1, 2**63 - 1))
        for function in attnkit.attention, attention_grad:
            function(**to(device, call | {"mask": torch.zeros(6, 1, 20, 300)}))
            with pytest.raises(ValueError, match=name):
                attnkit.check_errors()


def test_a_bad_value_spoils_only_its_own_sequence(device):
    call = to(device, paged_call())
    wanted = attnkit.paged_attention(**call)
    call["block_tables"][0, 3] = 999
    assert same_bits(attnkit.paged_attention(**call)[1:], wanted[1:])
    with pytest.raises(ValueError, match="holds 999"):
        attnkit.check_errors()
