"""The workloads and their targets, which are for their own shapes on 2 threads."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from attnkit._tools.bench import ascend, attention, deepseek, encoders, sparse, training, writes
from attnkit._tools.bench.attention import against_plain, against_sdpa
from attnkit._tools.bench.workload import UNPAGED, Shape, Trial, Workload

_GQA = Shape(batch=16)
_GQA_64 = replace(_GQA, page_size=64)
_MLA = Shape(batch=4, heads=128, kv_heads=1, head_size=576, page_size=64)
_ONE_TOKEN = Shape(heads=9, kv_heads=3, head_size=64, length=16)
_PREFILL = Shape(length=2048, queries=2048)
_MERGE = Shape(length=8192, lacks=("kv_heads", *UNPAGED))
_CHUNK = Shape(length=256, lacks=("queries",))
_INDEXER = Shape(batch=4, heads=64, kv_heads=1, length=32768, page_size=64)
_FLOYD = Shape(heads=4, head_size=64, length=256, lacks=("kv_heads", *UNPAGED))
_FLOYD_FP32 = replace(_FLOYD, dtype="float32")
_DENSE_TRAIN = Shape(heads=16, kv_heads=4, lacks=UNPAGED)
_DOCUMENTS = Shape(batch=8, heads=9, kv_heads=3, head_size=64, length=256, dtype="float32", lacks=UNPAGED)
_padded = partial(encoders.encoder, make_mask=encoders.padding)
_biased = partial(encoders.encoder, make_mask=encoders.bias_for_each_head)
_floyd_forward = partial(training.floyd, train=False)
_floyd_step = partial(training.floyd, train=True)
_ragged = partial(against_sdpa, ragged=True)
_OWN = "our decode-gqa"


def _each(name: str, *values: int | str) -> tuple[dict[str, Any], ...]:
    return tuple({name: value} for value in values)


_DTYPES = _each("dtype", "float16", "float32")
_HEAD_SIZES = _each("head_size", 64, 80, 96, 256)
_NEAR_DECODE = (
    *_DTYPES,
    *_HEAD_SIZES,
    *_each("heads", 8, 16, 24, 40, 56, 64, 128),
    *_each("kv_heads", 1, 2, 4),
    *_each("page_size", 1, 4, 64, 256),
    *_each("queries", 2, 4, 5, 16),
    *({"batch": batch, "length": length} for batch, length in ((512, 128), (61, 1031), (3, 20000))),
)
_NEAR_QUANTIZED = (
    *_DTYPES,
    *_HEAD_SIZES,
    *_each("heads", 8, 24, 64, 128),
    *_each("kv_heads", 1, 4),
    *_each("page_size", 16, 64, 256),
    *_each("queries", 2, 5),
    *({"batch": batch, "length": length} for batch, length in ((512, 128), (3, 20000))),
)
_NEAR_SHARED = (
    *_DTYPES,
    *_each("batch", 2, 5, 128),
    *_each("length", 512, 16500),
    *({"heads": 8}, {"head_size": 64}, {"page_size": 256}, {"queries": 4}),
)
_NEAR_PREFILL = (
    *_DTYPES,
    *_HEAD_SIZES,
    *_each("kv_heads", 1, 32),
    *_each("page_size", 1, 256),
    {"length": 8192, "queries": 256},
    *({"batch": batch, "length": length, "queries": length} for batch, length in ((16, 256), (3, 1031))),
)
_NEAR_INDEXER = (*_DTYPES, *_each("heads", 16, 32), {"head_size": 64}, {"page_size": 16}, {"queries": 4})
_NEAR_FLOYD = (*_DTYPES, *_each("head_size", 32, 48, 128), *_each("length", 100, 200))


def _lengths(*lengths: int) -> tuple[dict[str, Any], ...]:
    return tuple({"length": length, "queries": length} for length in lengths)


_BF16: dict[str, Any] = {"dtype": "bfloat16"}
_NEAR_EMBEDDER = (_BF16, *_each("head_size", 26, 40, 64), *_lengths(100, 129, 512), {"batch": 1})
_NEAR_SHORT = (_BF16, *_each("head_size", 26, 64), *_lengths(8, 17, 33, 65))
_NEAR_VIT = (_BF16, *_each("head_size", 72, 80), *_lengths(50, 257, 577))
_NEAR_DIFFUSION = (_BF16, *_each("head_size", 64, 80), *_lengths(1024), *_each("length", 16, 77))
_NEAR_WINDOWS = (_BF16, *_each("head_size", 24, 30), *_lengths(64, 144))
_NEAR_DOCUMENTS = (_BF16, *({"batch": 2048 // n, "length": n} for n in (30, 100, 1000)))


def _encoder(
    name: str, sizes: tuple[int, int, int, int], prepare: Callable[[Shape], Trial], target: float, **more: Any
) -> Workload:
    """`sizes` are the batch, the tokens, the heads and their size."""
    batch, tokens, heads, head_size = sizes
    shape = Shape(
        batch, heads, heads, head_size, length=tokens, queries=tokens, dtype="float32", lacks=("page_size",)
    )
    return Workload(name, shape, prepare, "SDPA", target, crosses=True, **more)


_WORKLOADS = (
    Workload("decode-gqa", _GQA, against_sdpa, "folded SDPA", 2.5, neighbours=_NEAR_DECODE),
    Workload("decode-mha", Shape(batch=8, kv_heads=32, length=2048), against_sdpa, "SDPA", 3.5),
    Workload("decode-long", Shape(length=65536), against_sdpa, "folded SDPA", 2.5),
    Workload("decode-ragged", Shape(batch=24, length=8192), _ragged, "folded SDPA", neighbours=_DTYPES),
    Workload("prefill", _PREFILL, against_sdpa, "SDPA", 1.8, neighbours=_NEAR_PREFILL),
    Workload("prefill-ragged", replace(_PREFILL, batch=5), _ragged, "SDPA", slow=True, neighbours=_DTYPES),
    Workload(
        "decode-mla",
        _MLA,
        attention.latent,
        "matmul, softmax",
        1.1,
        neighbours=(*_DTYPES, *_each("heads", 16, 64), {"queries": 2}),
    ),
    Workload("decode-int8", _GQA, against_plain(attention.int8_cache), _OWN, 1.4),
    Workload("decode-int8-token", _GQA, against_plain(attention.int8_cache_per_token), _OWN),
    Workload("decode-all-int8", _GQA, against_plain(attention.all_int8), _OWN),
    Workload("decode-int8-page", _GQA_64, against_plain(attention.int8_cache_per_page), _OWN),
    Workload("decode-fp8", _GQA, against_plain(attention.fp8_cache), _OWN, 1.2, neighbours=_NEAR_QUANTIZED),
    Workload(
        "decode-int4", _GQA_64, against_plain(attention.int4_cache), _OWN, 1.8, neighbours=_NEAR_QUANTIZED
    ),
    Workload(
        "shared-prefix",
        Shape(batch=32, length=4096 + 128),
        attention.shared_prefix,
        "our plain call",
        1.7,
        neighbours=_NEAR_SHARED,
    ),
    Workload("decode-alibi", _GQA, against_plain(attention.alibi), _OWN, 0.8),
    Workload("decode-softcap", _GQA, against_plain(attention.softcap), _OWN, 0.8),
    Workload("decode-mask", _GQA, against_plain(attention.mask), _OWN, 0.8),
    Workload("decode-nz", _GQA, against_plain(attention.nz_layout), _OWN),
    Workload("indexer", _INDEXER, sparse.indexer, "matmul, topk", 1.8, neighbours=_NEAR_INDEXER),
    Workload(
        "indexer-1m", replace(_INDEXER, batch=1, length=1 << 20), sparse.indexer, "matmul, topk", slow=True
    ),
    Workload(
        "indexer-prefill",
        replace(_INDEXER, batch=1, queries=2048),
        sparse.indexer,
        "chunked",
        2,
        only_by_name=True,
    ),
    *(
        Workload(
            f"sparse-mla-{k}k",
            replace(_MLA, batch=1, length=k << 10),
            sparse.indexed_latent,
            "our dense MLA",
            target,
        )
        for k, target in ((4, None), (16, None), (64, None), (128, 8))
    ),
    Workload(
        "deepseek-layer",
        Shape(heads=128, length=16384, dtype="float32", lacks=("kv_heads", "head_size", "page_size")),
        deepseek.sparse_layer,
        "transformers",
        10,
        only_by_name=True,
    ),
    Workload("floyd-forward", _FLOYD, _floyd_forward, "einsum", 3, neighbours=_NEAR_FLOYD),
    Workload("floyd-train", _FLOYD, _floyd_step, "einsum", 2.5, slow=True),
    Workload("floyd-forward-fp32", _FLOYD_FP32, _floyd_forward, "einsum", 2, slow=True),
    Workload("floyd-train-fp32", _FLOYD_FP32, _floyd_step, "einsum", 2, slow=True),
    Workload("floyd-train-small", replace(_FLOYD, batch=32, length=32), _floyd_step, "einsum", 1),
    Workload(
        "floyd-train-1024",
        replace(_FLOYD, heads=1, length=1024),
        partial(_floyd_step, with_baseline=False),
        "",
        only_by_name=True,
    ),
    Workload("dense-train", _DENSE_TRAIN, training.dense_step, "SDPA", 1.3, slow=True),
    Workload(
        "dropout", _DENSE_TRAIN, training.dropout_step, "our dense-train", 0.8, slow=True, neighbours=_DTYPES
    ),
    _encoder("embedder", (32, 128, 12, 32), _padded, 1.6, neighbours=_NEAR_EMBEDDER),
    _encoder(
        "embedder-train",
        (32, 128, 12, 32),
        partial(_padded, train=True),
        1.5,
        slow=True,
        neighbours=_NEAR_EMBEDDER,
    ),
    _encoder("short", (256, 24, 12, 32), _padded, 1.3, neighbours=_NEAR_SHORT),
    _encoder("vit", (16, 197, 12, 64), encoders.encoder, 1.4, neighbours=_NEAR_VIT),
    _encoder("diffusion", (2, 4096, 8, 40), encoders.encoder, 1.25, slow=True, neighbours=_NEAR_DIFFUSION),
    _encoder("windows", (256, 49, 3, 32), _biased, 1.3, neighbours=_NEAR_WINDOWS),
    *(
        Workload(
            f"packed-{form}",
            _DOCUMENTS,
            partial(encoders.packed_step, by_mask=form == "mask"),
            "our batch",
            target,
            slow=True,
            neighbours=_NEAR_DOCUMENTS,
        )
        for form, target in (("mask", 0.7), ("lengths", 0.95))
    ),
    Workload("merge", _MERGE, training.merge, "torch.lerp", 0.9, neighbours=(*_DTYPES, *_HEAD_SIZES)),
    Workload("write", _CHUNK, writes.write, "index_copy_"),
    Workload("rope", _CHUNK, writes.rope, "eager", 4, neighbours=(*_DTYPES, *_HEAD_SIZES)),
    Workload("compress", Shape(batch=2, lacks=UNPAGED), writes.compress, "mean, cat"),
    Workload("call", _ONE_TOKEN, attention.call_overhead, "folded SDPA", target_seconds=25e-6),
    *(
        Workload(f"ascend-{name}", shape, prepare, "our own call", 0.91, slow=True)
        for name, shape, prepare in (
            ("gqa", _GQA, ascend.paged),
            ("int8", _GQA, partial(ascend.paged, int8=True)),
            ("mla", _MLA, partial(ascend.paged, latent=True)),
            ("prefill", _PREFILL, ascend.paged),
            ("indexer", _INDEXER, ascend.indexer),
            ("floyd", _FLOYD, ascend.floyd),
            ("merge", _MERGE, ascend.merge),
            ("rope", _CHUNK, ascend.rope),
            ("call", _ONE_TOKEN, ascend.paged),
        )
    ),
)
_FLOOR_SHARES = {
    **dict.fromkeys(("decode-gqa", "decode-long", "prefill"), 0.85),
    "decode-mla": 0.8,
    "decode-int8": 0.75,
    **dict.fromkeys(("indexer", "floyd-forward"), 0.7),
    "floyd-train-small": 0.5,
}
WORKLOADS = tuple(replace(w, target_floor_share=_FLOOR_SHARES.get(w.name)) for w in _WORKLOADS)
