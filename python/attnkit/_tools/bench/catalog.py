"""The workloads and their targets, which are for bf16 on 2 threads."""

from dataclasses import replace
from functools import partial
from typing import Any

from attnkit._tools.bench import ascend, attention, deepseek, sparse, training, writes
from attnkit._tools.bench.attention import against_plain, against_sdpa
from attnkit._tools.bench.workload import Shape, Workload

_GQA = Shape(batch=16)
_MLA = Shape(batch=4, heads=128, kv_heads=1, head_size=576, page_size=64)
_ONE_TOKEN = Shape(heads=9, kv_heads=3, head_size=64, length=16)
_PREFILL = Shape(length=2048, queries=2048)
_MERGE = Shape(length=8192)
_CHUNK = Shape(length=256)
_INDEXER = Shape(batch=4, heads=64, kv_heads=1, length=32768, page_size=64)
_FLOYD = Shape(heads=4, kv_heads=1, head_size=64, length=256)
_FLOYD_FP32 = replace(_FLOYD, dtype="float32")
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

WORKLOADS = (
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
        Shape(heads=128, kv_heads=1, length=16384, dtype="float32"),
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
    Workload("dense-train", Shape(heads=16, kv_heads=4), training.dense_step, "SDPA", 1.3, slow=True),
    Workload("merge", _MERGE, training.merge, "torch.lerp", 0.9, neighbours=(*_DTYPES, *_HEAD_SIZES)),
    Workload("write", _CHUNK, writes.write, "index_copy_"),
    Workload("rope", _CHUNK, writes.rope, "eager", 4, neighbours=(*_DTYPES, *_HEAD_SIZES)),
    Workload("compress", Shape(batch=2), writes.compress, "mean, cat"),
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
