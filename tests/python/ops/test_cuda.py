"""What is particular to the CUDA back end. The other kernel tests run on it too; see conftest.py."""

import functools
import math

import pytest
import torch
from attention_cases import allowed_error, codes, largest_error, unfused
from dense_cases import DENSE_OPERANDS, starts_of
from drawing import Draw, same_bits
from error_bounds import dense_bounds
from training_cases import assert_within_bounds, results_and_gradients

import attnkit
from attnkit import reference
from attnkit._ops import training_operators

CONSUMER_SHARED_BYTES, A100_SHARED_BYTES = 99 << 10, 163 << 10
HUGE = 2**31 - 1


def to(device, call):
    moved = {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in call.items()}
    if "value_cache" in call and call["value_cache"].data_ptr() == call["key_cache"].data_ptr():
        moved["value_cache"] = moved["key_cache"][..., : call["value_cache"].shape[3]]
    return moved


def paged_call(dtype=torch.bfloat16, size=64, value_size=None, heads=4, query_lens=(1, 20), length=300):
    keys = torch.randn(40, 16, 1, size).to(dtype)
    return {
        "query": torch.randn(sum(query_lens), heads, size).to(dtype),
        "key_cache": keys,
        "value_cache": keys[..., :value_size] if value_size else torch.randn_like(keys),
        "block_tables": torch.randperm(40).view(2, 20),
        "context_lens": torch.tensor([length, 37]),
        "query_lens": torch.tensor(query_lens),
    }


def sparse_call():
    return paged_call() | {"indices": torch.randint(-1, 37, (21, 1, 9))}


def indexer_call(**sizes):
    call = paged_call(**sizes)
    del call["value_cache"]
    return call | {"weights": torch.randn(call["query"].shape[:2]), "top_k": 30}


def write_call(tokens=5):
    rows = {name: torch.randn(tokens, 2, 24) for name in ("key", "value")}
    caches = {f"{name}_cache": codes((tokens, 4, 2, 24)) for name in rows}
    scales = {"key_scale": torch.rand(2, 24) + 1, "value_scale": torch.ones(tokens, 4, 2, 1)}
    return rows | caches | scales | {"slots": torch.randint(-1, 4 * tokens, (tokens,))}


def compress_call():
    call = write_call(12)
    del call["slots"]
    per_head = {
        "first_slots": [[0, 0], [20, 20]],
        "windows": [[2, 3], [4, 0]],
        "merge_starts": [[1, 0], [2, -1]],
    }
    return (
        call
        | {"sequence_lens": torch.tensor([5, 7])}
        | {name: torch.tensor(x) for name, x in per_head.items()}
    )


def ring_call():
    parts = {"out": torch.randn(9, 2, 8), "max": torch.randn(9, 2, 8), "sum": torch.rand(9, 2, 8)}
    states = {f"{side}_{name}": x.clone() for side in ("prev", "cur") for name, x in parts.items()}
    return states | {"layout": "TND-head-major", "sequence_starts": torch.tensor([0, 4, 9])}


ring_attention_update = training_operators.ring_attention_update


def int8_query_call():
    call = paged_call()
    call |= {name: codes(call[name].shape) for name in ("query", "key_cache", "value_cache")}
    return call | {
        "query_scale": 0.01,
        "key_scale": 0.01,
        "value_scale": 0.1,
        "probability_scale": torch.full((4,), 99.0),
    }


def packed_call(queries=(3, 0, 70), keys=(300, 9, 40), dtype=torch.float16, size=16, heads=2):
    key, value = torch.randn(2, sum(keys), 1, size).to(dtype)
    call = {"query": torch.randn(sum(queries), heads, size).to(dtype), "key": key, "value": value}
    return call | {"cu_seqlens_q": starts_of(queries).long(), "cu_seqlens_k": starts_of(keys).long()}


def attention_grad(**call):
    """The backward pass alone, so that the forward pass cannot be the one to report a fault."""
    query = call["query"]
    ones = query.new_ones(query.shape[:-1], dtype=torch.float32)
    call |= {"out": query, "grad_out": query, "softmax_max": ones, "softmax_sum": ones}
    return training_operators.attention_grad(**call, with_grad_mask="mask" in call)


def on(device, function):
    return lambda **call: function(**to(device, call)).cpu()


def assert_dense_is_right(device, call):
    ours = on(device, attnkit.attention)
    assert_within_bounds(ours, reference.attention, dense_bounds, call, DENSE_OPERANDS, "dense")
    attnkit.check_errors()


def test_every_kernel_at_a_small_size(device):
    """Small enough for compute-sanitizer."""
    for function, call in (
        ("paged_attention", paged_call() | {"mask": torch.rand(300) < 0.8}),
        ("paged_attention", paged_call(size=288, value_size=256, heads=24, query_lens=(1, 1))),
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


@pytest.mark.parametrize("shared_bytes", [CONSUMER_SHARED_BYTES, A100_SHARED_BYTES])
@pytest.mark.parametrize(
    ("dtype", "size", "value_size"),
    [
        (torch.bfloat16, 576, 512),
        (torch.float16, 1024, None),
        (torch.float32, 576, 512),
        (torch.float32, 256, None),
    ],
)
def test_large_heads_on_a_smaller_gpu(device, monkeypatch, shared_bytes, dtype, size, value_size):
    monkeypatch.setenv("ATTNKIT_STAND_IN_SHARED_BYTES", str(shared_bytes))
    call = paged_call(dtype, size, value_size, query_lens=(1, 9)) | {"causal": True}
    wanted = reference.paged_attention(**call)
    error = largest_error(attnkit.paged_attention(**to(device, call)).cpu(), wanted)
    assert error <= allowed_error(unfused(call, dtype)[0], wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("function", ["attention", "floyd_attention"])
def test_training_in_slabs_on_a_smaller_gpu(device, monkeypatch, function, dtype):
    monkeypatch.setenv("ATTNKIT_STAND_IN_SHARED_BYTES", str(CONSUMER_SHARED_BYTES))
    names = (
        ("query", "key", "value")
        if function == "attention"
        else ("query", "key1", "value1", "key2", "value2")
    )
    call = {
        name: torch.randn((1, 70, 1, 300) if function == "attention" else (1, 1, 17, 17, 72)).to(dtype)
        for name in names
    }
    got = results_and_gradients(on(device, getattr(attnkit, function)), call, names)
    wanted = results_and_gradients(getattr(reference, function), call, names, torch.Tensor.double)
    torch.testing.assert_close(got, wanted, check_dtype=False, atol=40 * torch.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float32, 576), (torch.bfloat16, 1024), (torch.float16, 128)]
)
def test_a_bias_and_dropout_fit_on_a_smaller_gpu(device, monkeypatch, dtype, size):
    monkeypatch.setenv("ATTNKIT_STAND_IN_SHARED_BYTES", str(CONSUMER_SHARED_BYTES))
    call = packed_call((18,), (35,), dtype, size, heads=1)
    assert_dense_is_right(
        device, call | {"mask": torch.randn(18, 35), "dropout": 0.3, "seed": torch.tensor(5)}
    )


def test_a_head_that_does_not_fit_is_refused(device, monkeypatch):
    if device != "cpu":
        pytest.skip("a real GPU's shared memory cannot be lowered")
    monkeypatch.setenv("ATTNKIT_STAND_IN_SHARED_BYTES", str(CONSUMER_SHARED_BYTES))
    with pytest.raises(ValueError, match="bytes of shared memory, but GPU 0 has 101376"):
        attnkit.paged_attention(**paged_call(torch.float32, 1024))


def test_the_indexer_takes_its_tokens_in_passes_when_the_tables_have_much_room(device):
    call = indexer_call(query_lens=(1, 4))
    wanted = reference.lightning_indexer(**call)
    call["block_tables"] = torch.nn.functional.pad(call["block_tables"], (0, 300_000), value=-1)
    assert torch.equal(attnkit.lightning_indexer(**to(device, call)).cpu(), wanted)


def test_offsets_past_32_bits(device):
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 6 << 30:
        pytest.skip("needs 6 GiB of the GPU's memory")
    with torch.device(device):
        cache, row = torch.empty(131073, 16, 8, 128, dtype=torch.float16), torch.full((1, 8, 128), 7.0).half()
        history = torch.tensor([[131072]], dtype=torch.int32), torch.tensor([1])
        attnkit.write_kv_cache(row, None, cache, None, history[0][0] * 16)
        indices, scores = attnkit.lightning_indexer(
            row, cache, torch.ones(1, 8), *history, top_k=1, return_scores=True
        )
    assert (cache[131072, 0] == 7).all()
    assert (scores == 7 * 7 * 128).all()
    assert (attnkit.paged_attention(row, cache, cache, *history) == 7).all()
    assert (attnkit.sparse_attention(row, cache, cache, indices, *history) == 7).all()


@pytest.mark.parametrize("tokens", [2, 3, 5, 16, 17])
def test_draft_tokens_over_a_long_history(device, tokens):
    """Their parts' states fill the workspace to its end."""
    keys, values = torch.randn(2, 1, 4100, 1, 16).half()
    call = {"query": torch.randn(tokens, 8, 16).half(), "key_cache": keys, "value_cache": values}
    call |= {
        "block_tables": torch.tensor([[0]]),
        "context_lens": torch.tensor([4100]),
        "query_lens": torch.tensor([tokens]),
    }
    got = attnkit.paged_attention(**to(device, call)).cpu()
    torch.testing.assert_close(got.double(), reference.paged_attention(**call), atol=3e-4, rtol=0)


def test_packed_sequences_share_the_room_for_their_kv_splits(device):
    """It grows with the keys, and so here there is room for fewer sequences than the call has."""
    call = packed_call((1, 2, 1, 0, 3, 1, 1, 1), (257, 257, 0, 250, 600, 1, 2, 257))
    assert_dense_is_right(device, call | {"dropout": 0.1, "seed": torch.tensor(3)})


@pytest.mark.parametrize("bias_shape", [(3, 1, 1, 40), (3, 2, 130, 1), (3, 1, 130, 40)])
def test_a_sequences_bias_gets_the_same_bits_in_any_batch(device, bias_shape):
    """Several blocks share out the sum for a small bias, and how they do so decides the rounding."""
    call = packed_call((130, 100, 130), (40, 9, 33), torch.float32) | {"mask": torch.randn(bias_shape)}
    alone = {"query": call["query"][:130], "key": call["key"][:40], "value": call["value"][:40]}
    alone |= {"cu_seqlens_q": starts_of([130]), "cu_seqlens_k": starts_of([40]), "mask": call["mask"][:1]}
    together, first = (attention_grad(**to(device, c)).grad_mask for c in (call, alone))
    assert first.abs().min() > 0
    assert same_bits(together[:1], first)


@pytest.mark.parametrize("hidden_by", ["bool mask", "float mask", "lookahead"])
def test_the_backward_pass_skips_hidden_tiles(device, hidden_by):
    """A tile that took part would spread its NaN, as 0 x NaN."""
    query, key, value = (torch.randn(1, tokens, 1, 16).half() for tokens in (60, 256, 256))
    hidden = torch.arange(256) // 64 % 2 == 1
    call = {"query": query, "mask": ~hidden if hidden_by == "bool mask" else (~hidden).float().log()}
    if hidden_by == "lookahead":
        hidden, call = torch.arange(256) >= 64, {"query": query, "top_left": True, "lookahead": 4}
    clean, spoiled = (
        results_and_gradients(on(device, attnkit.attention), call | {"key": k, "value": v}, DENSE_OPERANDS)
        for k, v in ((key, value), (x.masked_fill(hidden[:, None, None], math.nan) for x in (key, value)))
    )
    assert all(same_bits(spoiled[name], clean[name]) for name in clean)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 64), (torch.float16, 288), (torch.float16, 1024), (torch.float32, 288)],
)
def test_a_visible_nan_spoils_its_channel_alone_in_every_shape_of_block(device, dtype, size):
    call = to(device, paged_call(dtype, size, query_lens=(1, 5)) | {"return_lse": True})
    clean_out, clean_lse = attnkit.paged_attention(**call)
    # The first sequence's one token sees its key. Of the second's five, the last two do.
    call["value_cache"][call["block_tables"][0, 17], 2, 0, size - 3] = math.nan
    call["value_cache"][call["block_tables"][1, 2], 3, 0, 1] = math.inf
    clean_out[0, :, size - 3], clean_out[-2:, :, 1] = math.nan, math.inf
    torch.testing.assert_close(
        attnkit.paged_attention(**call), (clean_out, clean_lse), rtol=0, atol=0, equal_nan=True
    )


def test_a_huge_score_keeps_its_gradient(device):
    """The backward pass has to round it as the forward did."""
    query, key, value = (torch.randn(1, 64, 1, 128, device=device) for _ in range(3))
    out = attnkit.attention(query * 1e4, key * 1e4, value.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(out.sum(), value)[0].sum().item(), 64.0 * 128)


def test_many_tokens_with_equal_and_skipped_slots(device):
    call = write_call(1500)
    on_device = to(device, {name: x.clone() for name, x in call.items()})
    attnkit.write_kv_cache(**on_device)
    reference.write_kv_cache(**call)
    assert torch.equal(on_device["key_cache"].cpu(), call["key_cache"])


@pytest.mark.parametrize(
    ("function", "make_call"),
    [
        (attnkit.paged_attention, paged_call),
        (attnkit.sparse_attention, sparse_call),
        (attnkit.lightning_indexer, indexer_call),
    ],
)
def test_a_plan_serves_other_data_and_outlives_its_call(device, function, make_call):
    plan = attnkit.plan(function, **to(device, make_call()))
    assert str(plan).startswith(f"{function.__name__}: GPU 0, ")
    assert f"workspace: {plan.workspace_bytes} bytes" in str(plan)
    for _ in range(2):
        call = to(device, make_call())
        assert same_bits(function(**call, plan=plan), function(**call))
    attnkit.check_errors()


def test_a_plan_for_other_shapes_or_the_other_device_is_refused(device):
    call = paged_call(torch.float16)
    arrays = {name: x.numpy() for name, x in call.items()}
    on_gpu, on_cpu = (attnkit.plan(attnkit.paged_attention, **c) for c in (to(device, call), arrays))
    for other, plan, message in (
        (to(device, paged_call(torch.float16, heads=2)), on_gpu, "other shapes"),
        (to(device, call) | {"window": 5}, on_gpu, "other shapes"),
        (arrays, on_gpu, "GPU 0, but needs to be made for the CPU"),
        (to(device, call), on_cpu, "the CPU, but needs to be made for GPU 0"),
    ):
        with pytest.raises(ValueError, match=f"plan was made for {message}"):
            attnkit.paged_attention(**other, plan=plan)


def test_a_plan_for_other_query_lengths_is_reported(device):
    plan = attnkit.plan(attnkit.paged_attention, **to(device, paged_call()))
    attnkit.paged_attention(**to(device, paged_call(query_lens=(20, 1))), plan=plan)
    with pytest.raises(ValueError, match=r"paged_attention: .*plan"):
        attnkit.check_errors()


@pytest.mark.gpu_only
def test_a_call_on_another_stream_waits_for_its_plan(device):
    call = to(device, paged_call())
    wanted = attnkit.paged_attention(**call)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        plan = attnkit.plan(attnkit.paged_attention, **call)
    assert same_bits(attnkit.paged_attention(**call, plan=plan), wanted)


@pytest.mark.gpu_only
def test_work_goes_to_the_current_stream(device):
    call = to(device, paged_call())
    wanted, query = attnkit.paged_attention(**call), call["query"].clone()
    call["query"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        call["query"].copy_(query)
        got = attnkit.paged_attention(**call)
    torch.cuda.synchronize()
    assert same_bits(got, wanted)


@pytest.mark.gpu_only
@pytest.mark.parametrize(
    ("function", "make_call"), [("paged_attention", int8_query_call), ("lightning_indexer", indexer_call)]
)
def test_a_graph_replays_with_new_lengths(device, function, make_call):
    call = to(device, make_call())
    run = functools.partial(getattr(attnkit, function), **call)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    call["context_lens"] -= 9
    graph.replay()
    assert same_bits(replayed, run())


@pytest.mark.gpu_only
def test_compiled_code(device):
    call = to(device, paged_call())
    compiled = torch.compile(attnkit.paged_attention, fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(**call), attnkit.paged_attention(**call))


@pytest.mark.gpu_only
def test_tensors_on_two_devices_are_refused(device):
    call = paged_call()
    with pytest.raises(ValueError, match="context_lens is on cpu, but needs to be on cuda:0"):
        attnkit.paged_attention(**to(device, call) | {"context_lens": call["context_lens"]})


@pytest.mark.gpu_only
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used(device):
    call = paged_call()
    first, second = (attnkit.paged_attention(**to(f"cuda:{index}", call)).cpu() for index in (0, 1))
    assert same_bits(first, second)
    assert torch.cuda.current_device() == 0
