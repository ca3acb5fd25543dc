"""The functions that write and read caches, and DeepSeek-V3.2's that choose from them."""

import pytest
import torch
from npu_cases import BLOCK, Sequences, int32, padded, running, unpadded

from attnkit import ascend
from attnkit.ascend import AscendError

pytestmark = pytest.mark.cpu_only


def bits(x):
    return x.contiguous().view(torch.uint8)


def random_bits(*shape, dtype):
    return torch.randint(0, 256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)


def as_nz(cache):
    return cache.unflatten(3, (-1, 32 // cache.itemsize)).movedim(1, 3).contiguous()


@pytest.mark.parametrize("form", ["Norm", None, "NZ", "NZ with heads"])
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, torch.int8, torch.uint8, torch.int32, torch.float8_e5m2], ids=str
)
def test_scatter_and_gather_keep_every_bit(form, dtype):
    rows, before = (
        [random_bits(*lead, 2, size, dtype=dtype) for size in (64, 32)] for lead in ([21], [5, BLOCK])
    )
    table = int32([[3, 0, -1], [1, 4, 2]])
    slots = torch.cat(
        [torch.arange(18) % BLOCK + table[0, torch.arange(18) // BLOCK] * BLOCK, int32([64, 65, -1])]
    )
    stored = {"NZ": lambda x: as_nz(x).flatten(1, 2), "NZ with heads": as_nz}.get(form, torch.clone)
    caches = [stored(x) for x in before]
    ascend.npu_scatter_pa_kv_cache(*rows, *caches, slots, **{} if "NZ" in str(form) else {"cache_mode": form})
    for cache, old, new in zip(caches, before, rows, strict=True):
        bits(old).flatten(0, 1)[slots[:-1]] = bits(new[:-1])
        assert torch.equal(bits(cache), bits(stored(old)))
    caches = [x.flatten(1, 2) if x.ndim == 5 else x for x in caches]
    for lengths, is_cumulative in ([18, 2], False), ([0, 18, 20], True):
        key, value = (torch.zeros_like(x) for x in rows)
        options = {
            "seq_offset": int32([0, BLOCK]),
            "is_seq_lens_cumsum": is_cumulative,
            "key": key,
            "value": value,
        }
        ascend.npu_gather_pa_kv_cache(*caches, table, int32(lengths), **options)
        for got, wanted in zip((key, value), rows, strict=True):
            assert torch.equal(bits(got[:-1]), bits(wanted[:-1]))
            assert not bits(got[-1]).any()


def test_scatter_to_one_cache():
    key, cache = torch.randn(3, 1, 8).half(), torch.zeros(2, BLOCK, 8).half()
    ascend.npu_scatter_pa_cache(key, torch.tensor([17, 2, 5]), key_cache=cache.unsqueeze(2))
    assert torch.equal(cache.flatten(0, 1)[[17, 2, 5]], key[:, 0])
    assert cache.count_nonzero() == key.numel()


@pytest.mark.parametrize(
    ("table", "length", "message"),
    [([[0, 9]], 20, "outside the cache"), ([[0]], 20, "outside its row"), ([[0, 1]], 25, "at most 24 rows")],
)
def test_a_gather_out_of_bounds_writes_nothing(table, length, message):
    cache, rows = torch.ones(2, BLOCK, 1, 8).half(), torch.zeros(2, 24, 1, 8).half()
    with pytest.raises(AscendError, match=message):
        ascend.npu_gather_pa_kv_cache(cache, cache, int32(table), int32([length]), *rows)
    assert not rows.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint8])
def test_tables_and_slots_hold_integers(dtype):
    cache, rows = torch.zeros(2, BLOCK, 1, 8).half(), torch.ones(1, 1, 8).half()
    table = torch.ones(1, 1, dtype=dtype)
    with pytest.raises(AscendError, match="block_tables has dtype"):
        ascend.npu_gather_pa_kv_cache(cache, cache, table, int32([1]), rows, rows)
    kv, gamma = torch.ones(1, 1, 1, 16).half(), torch.ones(8).half()
    with pytest.raises(AscendError, match="index has dtype"):
        ascend.npu_kv_rmsnorm_rope_cache(
            kv, gamma, rows[None], rows[None], table, cache, cache, cache_mode="PA"
        )
    assert rows.all()
    assert not cache.any()


def test_a_plain_cache_is_not_taken_for_nz():
    rows, cache = torch.ones(1, 2, 64).half(), torch.zeros(2, 2, BLOCK, 2, 64).half()
    with pytest.raises(AscendError, match="not PA_NZ"):
        ascend.npu_scatter_pa_kv_cache(rows, rows, *cache, int32([0]))


@pytest.mark.parametrize("mode", ["Norm", "PA", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"])
@pytest.mark.parametrize("stored", ["floats", "int8", "fp8 latents", "with v"])
def test_norm_rope_and_write(mode, stored):
    kv, (cos, sin) = torch.randn(2, 1, 20, 96).bfloat16(), torch.randn(2, 2, 1, 20, 32).bfloat16()
    v = torch.randn(2, 1, 20, 32).bfloat16() if stored == "with v" else None
    gamma = torch.randn(64 if v is None else 96).bfloat16()
    head = kv.double()[..., : len(gamma)]
    normed = head / (head.square().mean(-1, True) + 1e-3).sqrt() * gamma
    pairs = (kv.double()[..., 64:] if v is None else normed[..., :32]).unflatten(3, (16, 2))
    rotated = pairs.mT.flatten(3) * cos + torch.cat([-pairs[..., 1], pairs[..., 0]], -1) * sin
    wanted = [rotated, normed] if v is None else [torch.cat([rotated, normed[..., 32:]], -1), v.double()]

    dtypes = {"int8": [torch.int8] * 2, "fp8 latents": [torch.bfloat16, torch.float8_e4m3fn]}.get(
        stored, [torch.bfloat16] * 2
    )
    scales = [
        None if t.itemsize > 1 else torch.randn(x.shape[3]) * 5 for t, x in zip(dtypes, wanted, strict=True)
    ]
    lead = (2, 1, 32) if mode == "Norm" else (4, BLOCK, 1)
    caches = [torch.zeros(*lead, x.shape[3]).to(t) for t, x in zip(dtypes, wanted, strict=True)]
    slots = (
        torch.stack([torch.arange(20) + 32, torch.arange(20)])
        if mode != "Norm"
        else torch.arange(64).view(2, 32)[:, 5:25]
    )
    index = (
        slots % 32 if mode == "Norm" else slots[:, ::BLOCK].flatten() if "BLK" in mode else slots.flatten()
    )
    results = ascend.npu_kv_rmsnorm_rope_cache(
        *(kv, gamma, cos, sin, index, *caches),
        **{"k_rope_scale": scales[0], "c_kv_scale": scales[1], "v": v, "epsilon": 1e-3},
        cache_mode=mode,
        is_output_kv=True,
    )
    for cache, returned, rows, exact, scale in zip(
        caches, results[:2], results[2:], wanted, scales, strict=True
    ):
        assert returned is cache
        # Beside half a unit of the result, these allow for fp32's rounding of terms below 32.
        torch.testing.assert_close(rows.double(), exact, atol=2**-17, rtol=2**-8)
        values = cache.double()
        if "NZ" in mode:
            values = values.view(4, -1, BLOCK, 32 // cache.itemsize).transpose(1, 2)
        values = values.reshape(64, -1)
        exact = exact[:, 0] if scale is None else exact[:, 0] * scale
        if cache.dtype == torch.int8:
            torch.testing.assert_close(values[slots], exact.clamp(-128, 127), atol=0.5 + 2**-14, rtol=0)
        else:
            half_unit = torch.finfo(cache.dtype).eps / 2
            torch.testing.assert_close(
                values[slots], exact, atol=2**-10 if scale is not None else 2**-17, rtol=half_unit
            )
        assert not values.index_fill(0, slots.flatten(), 0).any()


def sparse_case(block_size, mode):
    s = Sequences([3, 1, 6], [50, 9, 33], kv_heads=1, size=160, value_size=128, dtype=torch.bfloat16)
    blocks = [torch.rand(q, 1, 64 // block_size).argsort()[..., :6].int() for q in s.query_lens]
    for own in blocks:
        own[..., 0], own[..., -1] = 0, -1
        own[..., 1:][own[..., 1:] == 0] = -1

    def sees(b, queries, keys):
        is_chosen = (torch.arange(keys)[:, None] // block_size == blocks[b][:, :, None]).any(-1)
        return (
            is_chosen & (torch.arange(keys) <= torch.arange(keys - queries, keys)[:, None, None])
            if mode
            else is_chosen
        )

    return s, blocks, sees


def sparse_options(s, layout, kv_layout):
    def lengths(x, layout):
        return int32(running(x) if layout == "TND" else x)

    options = {"actual_seq_lengths_query": lengths(s.query_lens, layout), "layout_query": layout}
    options |= {"actual_seq_lengths_kv": lengths(s.key_lens, kv_layout), "layout_kv": kv_layout}
    return options | {"block_table": s.table if kv_layout == "PA_BSND" else None, "attention_mode": 2}


@pytest.mark.parametrize(
    ("layout", "kv_layout"), [("TND", "PA_BSND"), ("BSND", "PA_BSND"), ("TND", "TND"), ("BSND", "BSND")]
)
@pytest.mark.parametrize(("block_size", "mode", "has_sinks"), [(1, 3, False), (4, 3, True), (2, 0, False)])
def test_sparse_attention(layout, kv_layout, block_size, mode, has_sinks):
    s, blocks, sees = sparse_case(block_size, mode)
    s.values, sinks = [k[..., :128] for k in s.keys], {"sinks": torch.randn(4)} if has_sinks else {}
    query, query_rope = padded(s.queries, layout).split([128, 32], -1)
    key, key_rope = (s.cache(s.keys) if "PA" in kv_layout else padded(s.keys, layout)).split([128, 32], -1)
    out, top, total = ascend.npu_sparse_flash_attention(
        *(query, key, key, padded(blocks, layout), s.scale),
        **sparse_options(s, layout, kv_layout) | sinks,
        **{
            "query_rope": query_rope,
            "key_rope": key_rope,
            "sparse_block_size": block_size,
            "sparse_mode": mode,
        },
        return_softmax_lse=True,
    )
    s.check(out, layout, sees, **sinks)
    top, total = (unpadded(x.squeeze(-3)[..., None], layout, s.query_lens, 4) for x in (top, total))
    for b, (query, key) in enumerate(zip(s.queries, s.keys, strict=True)):
        scores = (query.double() @ key[:, 0].double().T * s.scale).masked_fill(
            ~sees(b, len(query), len(key)), -torch.inf
        )
        scores = torch.cat(
            [scores, *(x[:, None].expand(len(query), -1, -1) for x in sinks.values())], 2
        ).float()
        torch.testing.assert_close(top[b], scores.amax(2, True))
        torch.testing.assert_close(
            total[b], (scores - scores.amax(2, True)).exp().sum(2, True), atol=0, rtol=2**-7
        )


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_sparse_attention_on_a_quantised_cache(dtype):
    s, blocks, sees = sparse_case(1, 3)
    rows = []
    for b, key in enumerate(s.keys):
        codes, scales = torch.randint(-15, 16, (len(key), 1, 128)).to(dtype), torch.rand(len(key), 1, 2) / 4
        s.values[b] = (codes.float() * scales.repeat_interleave(64, 2)).bfloat16()
        s.keys[b] = torch.cat([s.values[b], key[..., 128:]], 2)
        rows.append(torch.cat([bits(codes), bits(key[..., 128:]), bits(scales)], 2))
    cache = s.cache(rows).view(dtype)
    out = ascend.npu_kv_quant_sparse_flash_attention(
        *(padded(s.queries, "TND"), cache, cache, padded(blocks, "TND"), s.scale, 2, 2),
        **sparse_options(s, "TND", "PA_BSND"),
        tile_size=64,
        rope_head_dim=32,
    )
    s.check(out, "TND", sees)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize(("layout", "kv_layout"), [("TND", "PA_BSND"), ("TND", "TND"), ("BSND", "BSND")])
def test_the_quantised_indexer(isa, dtype, layout, kv_layout):
    s = Sequences([3, 1], [50, 9], heads=8, kv_heads=1, size=128)
    queries, keys = (
        [torch.randint(-15, 16, x.shape, dtype=torch.int8) for x in rows] for rows in (s.queries, s.keys)
    )
    weights, query_scales = ([torch.randn(n, 8, 1).half() for n in s.query_lens] for _ in range(2))
    key_scales = [torch.randn(n, 1, 1).half() for n in s.key_lens]
    stored = [s.cache(rows) if "PA" in kv_layout else padded(rows, layout) for rows in (keys, key_scales)]
    options = sparse_options(s, layout, kv_layout)
    chosen = ascend.npu_quant_lightning_indexer(
        *(padded(queries, layout).to(dtype), stored[0].to(dtype), padded(weights, layout)[..., 0]),
        *(padded(query_scales, layout)[..., 0], stored[1][..., 0], 0, 0),
        **{name.replace("_kv", "_key"): x for name, x in options.items() if name != "attention_mode"},
        sparse_count=12,
    )
    for b, own in enumerate(unpadded(chosen, layout, s.query_lens, 1)):
        products = (queries[b] * query_scales[b].double()) @ (keys[b] * key_scales[b].double())[:, 0].T
        for number, scores in enumerate((products.relu() * weights[b]).sum(1)):
            best = scores[: s.key_lens[b] - s.query_lens[b] + number + 1].argsort(
                descending=True, stable=True
            )[:12]
            assert own[number, 0].tolist() == best.tolist() + [-1] * (12 - len(best))
