"""The back ends against fp64 on random steps, with the options that no small model has."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from error_bounds import assert_within, paged_bounds
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.plugins import load_general_plugins
from vllm.v1.attention.backend import CommonAttentionMetadata

from attnkit import reference
from attnkit._vllm import expansion
from attnkit._vllm.caches import FP8_DTYPES
from attnkit._vllm.indexer import KeySelector
from attnkit._vllm.latent import LatentAttention, LatentStep, SparseAttention
from attnkit._vllm.standard import StandardAttention
from attnkit._vllm.steps import Step

SEEDS = range(40)
PADDING = 3  # rows of an array past the step's tokens


@pytest.fixture(autouse=True)
def config():
    load_general_plugins()
    config = VllmConfig()
    with set_current_vllm_config(config):
        yield config


class Batch:
    """Requests in shuffled pages. ``slots`` are all their tokens', and ``is_new`` marks this step's."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        self.draw = draw = random.Random(seed)
        self.new = sorted(draw.choice([1, 1, 4, 37, 90]) for _ in range(draw.randint(1, 5)))
        self.lengths = [new + draw.choice([0, 0, 5, 70]) for new in self.new]
        self.page_size = size = draw.choice([1, 16, 24, 128])
        self.tables = (
            torch.randperm(len(self.new) * -(-max(self.lengths) // size)).view(len(self.new), -1).int()
        )
        self.places = [(i, position) for i, length in enumerate(self.lengths) for position in range(length)]
        self.slots = torch.tensor([int(self.tables[i, p // size]) * size + p % size for i, p in self.places])
        self.is_new = torch.tensor([p >= self.lengths[i] - self.new[i] for i, p in self.places])
        self.queries = list(itertools.compress(self.places, self.is_new))

    def metadata(self, **options):
        starts = torch.tensor([0, *itertools.accumulate(self.new)], dtype=torch.int32)
        sizes = len(self.new), sum(self.new) + PADDING, max(self.new), max(self.lengths)
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        slots = torch.cat([self.slots[self.is_new], torch.full([PADDING], -1)])
        return CommonAttentionMetadata(starts, starts, lengths, *sizes, self.tables, slots, **options)

    def cache(self, heads, channels, dtype):
        """[P, H, S, channels] of NaN, in either of the orders in memory that we offer."""
        cache = torch.empty(self.tables.numel(), heads, self.page_size, channels, dtype=dtype)
        cache.view(torch.uint8).fill_(255)
        return cache if self.draw.random() < 0.5 else cache.transpose(1, 2).contiguous().transpose(1, 2)

    def mask(self, sees):
        """[new tokens, all tokens] for ``sees(request, position, key position)``."""
        return torch.tensor([[i == k and sees(i, p, j) for k, j in self.places] for i, p in self.queries])


@pytest.mark.parametrize("seed", SEEDS)
def test_standard_attention(seed):
    batch = Batch(seed)
    draw, count = batch.draw, len(batch.new)
    dtype = draw.choice([torch.float32, torch.bfloat16, torch.float16])
    kv_heads, group, size = draw.choice([1, 3]), draw.choice([1, 4]), draw.choice([20, 64, 72])
    heads, value_size = kv_heads * group, draw.choice([size, 48])
    window, cache_dtype = draw.choice([None, 7, 50]), draw.choice(["auto", "auto", "fp8", "fp8_e5m2"])
    causal = [draw.random() < 0.7 for _ in range(count)]
    spans = {
        i: [(1, 3), (n - 4, n - 1)] for i, n in enumerate(batch.lengths) if n > 20 and draw.random() < 0.4
    }
    scales = {name: 2.0 ** torch.randint(-3, 1, draw.choice([(), (kv_heads,)])) for name in ("key", "value")}
    layer = SimpleNamespace(_k_scale=scales["key"], _v_scale=scales["value"])
    layer.mm_prefix_clamp_sliding_window = draw.random() < 0.5
    options = {"scale": 0.2, "softcap": draw.choice([None, 3.0])}
    options["sinks"] = draw.choice([None, torch.randn(heads).to(dtype)])

    def sees(request, position, key):
        is_near = window is None or abs(position - key) < window
        if not causal[request]:
            return is_near
        is_in_span = any(a <= position <= b and a <= key <= b for a, b in spans.get(request, []))
        may_pass_window = not layer.mm_prefix_clamp_sliding_window or key > position
        return (is_near and key <= position) or (is_in_span and (is_near or may_pass_window))

    keys, values = (torch.randn(len(batch.places), kv_heads, n).to(dtype) for n in (size, value_size))
    query, fp8 = torch.randn(sum(batch.new) + PADDING, heads, size).to(dtype), FP8_DTYPES.get(cache_dtype)
    cache = batch.cache(kv_heads, size + value_size, torch.uint8 if fp8 else dtype)
    attention = StandardAttention(
        heads, size, 0.2, kv_heads, None, window, cache_dtype, options["softcap"], sinks=options["sinks"]
    )
    attention.do_kv_cache_update(layer, keys, values, cache, batch.slots)
    step = Step(batch.metadata(causal=torch.tensor(causal), mm_req_doc_ranges=spans), caches_prefixes=True)
    out = torch.full((len(query), heads, value_size), 7, dtype=dtype)
    attention.forward(layer, query, None, None, cache, step, out)

    # The reference takes all the requests as one sequence in one page, under the mask.
    call = {"query": query[:-PADDING], "causal": False, "mask": batch.mask(sees)[:, None]}
    call |= {"block_tables": torch.zeros(1, 1).int(), "context_lens": torch.tensor([len(keys)])}
    call |= {"query_lens": torch.tensor([sum(batch.new)])} | {
        k: v for k, v in options.items() if v is not None
    }
    for name, rows in ("key", keys), ("value", values):
        call[f"{name}_cache"] = rows[None]
        if fp8:
            call[f"{name}_scale"] = scale = scales[name].reshape(-1, 1)
            call[f"{name}_cache"] = (rows.float() / scale).to(fp8)[None]
    exact = torch.as_tensor(reference.paged_attention(**call))
    assert_within(out[:-PADDING], exact, paged_bounds(call)[0])
    assert (out[-PADDING:] == 7).all()


def test_pages_that_a_connector_sends_keep_the_order_of_vllm(config):
    config.kv_transfer_config = SimpleNamespace()
    cache, rows = torch.zeros(1, 2, 4, 16), torch.randn(4, 2, 16)
    layer = SimpleNamespace(_k_scale=None, _v_scale=None)
    attention = StandardAttention(2, 8, 1, 2, None, None, "auto")
    attention.do_kv_cache_update(layer, *rows.split(8, 2), cache, torch.arange(4))
    assert torch.equal(cache[0], rows.transpose(0, 1))


@pytest.mark.parametrize("seed", SEEDS)
def test_latent_attention(seed, monkeypatch):
    batch = Batch(seed)
    draw, tokens = batch.draw, sum(batch.new)
    monkeypatch.setattr(expansion, "_PACKED_KEYS", draw.choice([1, 150, 1000]))
    monkeypatch.setattr(expansion, "_EXPANDED_BYTES", draw.choice([1, 50_000, 1 << 30]))
    heads, rank, plain, rotated, value_size = 5, 48, 16, draw.choice([8, 8, 0]), 12
    cache_dtype, top_k = draw.choice(["auto", "fp8", "fp8_e5m2"]), draw.choice([None, 60])
    window = draw.choice([None, None, 9]) if top_k is None else None
    arguments = dict.fromkeys(["alibi_slopes", "logits_soft_cap", "kv_sharing_target_layer_name"])
    arguments |= {"q_lora_rank": None, "kv_b_proj": None, "attn_type": "decoder", "num_kv_heads": 1}
    arguments |= {"num_heads": heads, "head_size": rank + rotated, "scale": 0.2, "sliding_window": window}
    arguments |= {"kv_cache_dtype": cache_dtype, "kv_lora_rank": rank, "v_head_dim": value_size}
    arguments |= {"qk_nope_head_dim": plain, "qk_rope_head_dim": rotated, "qk_head_dim": plain + rotated}
    chosen = {(i, p): draw.sample(range(p + 1), min(p + 1, top_k or 999)) for i, p in batch.queries}
    if top_k is None:
        attention = LatentAttention(**arguments)
    else:
        indices = torch.tensor([keys + [-1] * (top_k - len(keys)) for keys in chosen.values()]).int()
        attention = SparseAttention(topk_indices_buffer=indices, **arguments)
    to_keys, to_values = torch.randn(heads, plain, rank) / 7, torch.randn(heads, rank, value_size) / 7
    attention.layer = layer = SimpleNamespace(W_UK_T=to_keys, W_UV=to_values, _k_scale=torch.tensor(0.25))
    rows, query = torch.randn(len(batch.places), rank + rotated), torch.randn(tokens, heads, plain + rotated)
    fp8 = FP8_DTYPES.get(cache_dtype)
    cache = batch.cache(1, rank + rotated, torch.uint8 if fp8 else torch.float32)[:, 0]

    attention.do_kv_cache_update(
        rows[:, :rank], rows[:, None, rank:], cache, batch.slots, cache_dtype, layer._k_scale
    )
    step = LatentStep(batch.metadata(), True, attention, may_expand=window is None)
    out, first = torch.empty(tokens, heads, value_size), step.num_decode_tokens
    if first:
        absorbed = torch.einsum("thd,hdr->thr", query[:first, :, :plain], to_keys), query[:first, :, plain:]
        out[:first] = torch.einsum(
            "thr,hrd->thd", attention.forward_mqa(absorbed, cache, step, layer)[0], to_values
        )
    attention.forward_mha(query[first:], None, None, cache, step, layer._k_scale, out[first:].flatten(1))

    rows = ((rows * 4).to(fp8).double() / 4 if fp8 else rows).double()
    keys = torch.einsum("kr,hdr->khd", rows[:, :rank], to_keys.double())
    keys = torch.cat([keys, rows[:, None, rank:].expand(-1, heads, -1)], -1)
    mask = batch.mask(lambda i, p, j: j in chosen[i, p] and p - j < (window or 999))
    scores = (0.2 * torch.einsum("thd,khd->htk", query.double(), keys)).masked_fill(~mask, -torch.inf)
    exact = torch.einsum("htk,kr,hrd->thd", scores.softmax(-1), rows[:, :rank], to_values.double())
    # Four fp32 sums of at most 160 terms, each of order 1, lie between the inputs and the result.
    torch.testing.assert_close(out.double(), exact, atol=4 * 160 * 2**-24, rtol=0)


def selector_for(config, cache_dtype, **attention_options):
    config.model_config = SimpleNamespace(dtype=torch.float32)
    config.cache_config.cache_dtype = cache_dtype
    vars(config.attention_config).update(attention_options)
    indexer = SimpleNamespace(head_dim=16, k_cache=SimpleNamespace(prefix="cache"))
    indexer.topk_indices_buffer = torch.full((500, 30), -7, dtype=torch.int32)
    KeySelector(indexer)
    return indexer


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
@pytest.mark.parametrize("seed", range(12))
def test_the_indexer_chooses_the_best_keys(config, seed, cache_dtype):
    batch, indexer = Batch(seed), selector_for(config, cache_dtype)
    layer, tokens = indexer.k_cache, sum(batch.new)
    cache = batch.cache(1, layer.head_dim, layer.dtype)[:, 0]
    # These keys are exact in fp8 under a row's own scale, and the scores are exact in fp32.
    keys = torch.randint(-7, 8, (len(batch.places), 16)).float()
    keys[:, 0] = 7
    query, weights = (
        torch.randint(-9, 10, (len(keys), 3, 16)).float(),
        torch.randint(-9, 10, (len(keys), 3)).float(),
    )
    history = Batch(seed)
    history.new, history.is_new = history.lengths, torch.ones_like(batch.is_new)
    indexer.topk_indices_buffer.resize_(max(500, len(keys)), 30)
    layer.select_keys(Step(history.metadata(), False), cache, query, keys, weights)
    query, weights = query[batch.is_new], weights[batch.is_new]
    layer.select_keys(Step(batch.metadata(), False), cache, query, keys[batch.is_new], weights)

    scores = torch.einsum("thk,th->tk", (query.double() @ keys.double().T).relu(), weights.double())
    mask = batch.mask(lambda i, p, j: j <= p)
    for row, is_seen, chosen in zip(scores, mask, indexer.topk_indices_buffer[:tokens], strict=True):
        seen, chosen = row[is_seen], chosen[chosen >= 0]
        assert len(chosen.unique()) == len(chosen)
        assert torch.equal(seen[chosen].sort(descending=True).values, seen.topk(min(30, len(seen))).values)


@pytest.mark.parametrize(
    "option",
    [{"indexer_kv_dtype": "mxfp4"}, {"indexer_kv_dtype": "bf16"}, {"indexer_logits_dtype": "bfloat16"}],
)
def test_the_indexer_refuses_a_format_that_it_lacks(config, option):
    with pytest.raises(ValueError, match=f"attnkit: {next(iter(option))} is"):
        selector_for(config, "auto", **option)


@pytest.mark.parametrize("starts", [None, [0, 4, 21, 30]])
def test_a_media_encoder_attends_within_each_image(starts):
    query, (key, value) = torch.randn(2, 30, 4 * 24), torch.randn(2, 2, 30, 2 * 24)
    layer = MMEncoderAttention(4, 24, 0.3, num_kv_heads=2)
    out = layer(query, key, value, cu_seqlens=starts and torch.tensor(starts, dtype=torch.int32))
    for a, b in itertools.pairwise(starts or [0, 30]):
        exact = reference.attention(
            *(x[:, a:b].unflatten(2, (-1, 24)) for x in (query, key, value)), scale=0.3
        )
        torch.testing.assert_close(out[:, a:b], torch.as_tensor(exact).flatten(2).float())
