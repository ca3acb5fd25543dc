"""The shapes of the CUDA kernels' blocks, and how a call is shared out among them."""

import math

import pytest
import torch
from attention_cases import allowed_error, largest_error, unfused
from cuda_calls import (
    assert_dense_is_right,
    attention_grad,
    indexer_call,
    on,
    packed_call,
    paged_call,
    to,
    write_call,
)
from dense_cases import DENSE_OPERANDS, starts_of
from drawing import same_bits
from error_bounds import assert_within, paged_bounds
from training_cases import results_and_gradients

import attnkit
from attnkit import reference

CONSUMER_SHARED_BYTES, A100_SHARED_BYTES = 99 << 10, 163 << 10


def assert_paged_is_right(device, call):
    results = attnkit.paged_attention(**to(device, call), return_lse=True)
    exact = reference.paged_attention(**call, return_lse=True)
    for result, wanted, bound in zip(results, exact, paged_bounds(call), strict=True):
        assert_within(result.cpu(), wanted, bound)
    attnkit.check_errors()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("size", "value_size"), [(64, None), (128, None), (256, None), (576, 512)])
def test_each_fixed_shape_over_plain_causal_and_masked_tiles(device, size, value_size, dtype, masked):
    """The first sequence takes the decode path in two KV splits, and the second the prefill path."""
    call = paged_call(dtype, size, value_size, query_lens=(1, 9), length=320)
    call["context_lens"][1] = 70
    assert_paged_is_right(device, call | ({"mask": torch.rand(10, 1, 320) < 0.6} if masked else {}))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [64, 128, 256])
def test_each_fixed_shape_of_the_backward_pass(device, size, dtype):
    assert_dense_is_right(device, packed_call((140,), (150,), dtype, size, heads=1) | {"causal": True})


def test_mla_gets_the_same_bits_from_its_small_and_large_blocks(device, monkeypatch):
    """The large ones are taken if there are enough to fill the GPU, as the larger batch has on a real one."""
    monkeypatch.setenv("ATTNKIT_STAND_IN_MULTIPROCESSORS", "3")
    batch = 3 if device == "cpu" else 500
    call = paged_call(size=576, value_size=512, heads=40, query_lens=(1,) * batch)
    del call["query_lens"]
    call["block_tables"] = call["block_tables"][:1, :5].expand(batch, -1)
    call["context_lens"] = torch.full((batch,), 70)
    alone = call | {name: call[name][:1] for name in ("query", "block_tables", "context_lens")}
    among, first = (attnkit.paged_attention(**to(device, c)) for c in (call, alone))
    assert same_bits(among[:1], first)


@pytest.mark.parametrize(
    ("function", "make_call"),
    [(attnkit.paged_attention, paged_call), (attnkit.lightning_indexer, indexer_call)],
)
def test_the_workspace_follows_max_context_len_and_not_the_tables(device, function, make_call):
    def workspace(**call):
        return attnkit.plan(function, **to(device, call)).workspace_bytes

    call = make_call()
    wide = call | {"block_tables": torch.nn.functional.pad(call["block_tables"], (0, 10_000), value=-1)}
    assert workspace(**wide, max_context_len=320) == workspace(**call) < workspace(**wide) / 10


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
    """It grows with the keys, and not with the sequences, of which only some are long enough to be split."""
    call = packed_call((1, 2, 1, 0, 3, 1, 1, 1), (321, 330, 0, 250, 700, 1, 2, 480))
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


@pytest.mark.parametrize(
    ("dtype", "gain"), [(torch.float32, 1e4), (torch.bfloat16, 1e4), (torch.float16, 5e3)]
)
def test_a_huge_score_keeps_its_gradient(device, dtype, gain):
    """The backward pass has to round it as the forward did."""
    query, key, value = (torch.randn(1, 64, 1, 128, device=device).to(dtype) for _ in range(3))
    out = attnkit.attention(query * gain, key * gain, value.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(out.sum(), value)[0].float().sum().item(), 64.0 * 128)


def test_many_tokens_with_equal_and_skipped_slots(device):
    call = write_call(1500)
    on_device = to(device, {name: x.clone() for name, x in call.items()})
    attnkit.write_kv_cache(**on_device)
    reference.write_kv_cache(**call)
    assert torch.equal(on_device["key_cache"].cpu(), call["key_cache"])
