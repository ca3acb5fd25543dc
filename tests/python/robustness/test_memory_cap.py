"""Under a cap on its memory, a call that does not fit raises MemoryError, and later calls work."""

import contextlib
import functools
import itertools
import resource

import fresh_process
import numpy as np
import pytest
import torch

import attnkit
from attnkit import _core, ascend
from attnkit.cache import PagedKVCache

MIB = 1 << 20


@contextlib.contextmanager
def room_for(size):
    usual = resource.getrlimit(resource.RLIMIT_AS)
    _core.release_memory()
    resource.setrlimit(resource.RLIMIT_AS, (fresh_process.mapped_and_resident_bytes()[0] + size, usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


def filled(library, *shape, value=1, dtype="float32"):
    """Gives a tensor of any shape that takes no memory."""
    return library.broadcast_to(library.full((), value, dtype=getattr(library, dtype)), shape)


def calls_with_results_of(library, n):
    """Each result has `n` rows or more of 256 channels."""
    x, index = functools.partial(filled, library), functools.partial(filled, library, dtype="int32")
    rows, cache, lens = x(n, 1, 256), x(1, 1, 1, 256), index(n)
    paging, slots = (index(n, 1, value=0), lens), index(n, value=-1)
    pairs, edges, edge = x(1, 1, n, 1, 256), x(1, 1, n, 1, 256), x(1, 1, 1, 1, 256)
    written = library.zeros((1, 1, 1, 256), dtype=library.float32)
    ring = (rows, x(1, 1, n, 8), x(1, 1, n, 8))
    operation = ascend.PagedAttentionOperation("any", headNum=1)
    return [
        lambda: attnkit.paged_attention(rows, cache, cache, *paging),
        lambda: attnkit.sparse_attention(rows, cache, cache, index(n, 1, 1, value=0), *paging),
        lambda: attnkit.lightning_indexer(rows, cache, x(n, 1), *paging, top_k=256),
        lambda: attnkit.rope_quant_kvcache(rows, rows, None, x(n, 2), x(n, 2), written, None, slots),
        lambda: attnkit.attention(rows[None], cache, cache),
        lambda: attnkit.floyd_attention(pairs, edges, edges, edge, edge),
        lambda: attnkit.merge_attention(rows, x(n, 1), rows, x(n, 1)),
        lambda: operation(rows, cache, cache, *paging),
        lambda: ascend.npu_ring_attention_update(*ring, *ring),
        lambda: ascend.npu_fused_floyd_attention(
            pairs, edges, edges, edge, edge, atten_mask=x(1, 1, n, 1, 1, dtype="uint8")
        ),
        lambda: PagedKVCache(n, kv_heads=1, head_size=256, page_size=1, dtype=library.float32),
    ]


def results_do_not_fit(library):
    for large, small in zip(*(calls_with_results_of(library, n) for n in (1 << 17, 2)), strict=True):
        small()
        with room_for(32 * MIB):
            with pytest.raises(MemoryError):
                large()
            small()


def plan_for_64_threads(*tensors):
    torch.set_num_threads(64)
    plan = attnkit.plan(attnkit.paged_attention, *tensors)
    torch.set_num_threads(1)
    return plan


def the_workspace_does_not_fit(library):
    """On 64 threads, a long sequence's splits keep 8 MiB of states for 64 heads. A write sorts its slots."""
    x = functools.partial(filled, library)
    out = library.zeros((1, 64, 1024), dtype=library.float32)

    def decode(x):
        paging = x(1, 64, value=0, dtype="int32"), x(1, value=1 << 17, dtype="int32")
        return x(1, 64, 1), x(1, 2048, 1, 1), x(1, 2048, 1, 1024), *paging

    plan = plan_for_64_threads(*decode(functools.partial(filled, torch)))

    def attend():
        attnkit.paged_attention(*decode(x), out=out, plan=plan)

    def write(tokens=1 << 24):
        attnkit.write_kv_cache(
            x(tokens, 1, 1), None, out[:, :1, :1, None], None, x(tokens, value=0, dtype="int32")
        )

    for call in attend, write:
        with room_for(8 * MIB), pytest.raises(MemoryError, match="bad_alloc"):
            call()
    assert not out.any()
    write(2)
    assert out.sum() == 1


def a_cache_cannot_grow(library):
    """The result is the same whichever of the cache's arrays is the first that does not fit."""
    rows = filled(library, 3, 1, 1024)
    for room in 4, 24, 40, 56:
        cache = PagedKVCache(1, kv_heads=1, head_size=1024, layers=2, dtype=library.float32)
        step = cache.append([cache.allocate()], 3)
        with room_for(room * MIB), pytest.raises(MemoryError):
            cache.grow(256)
        assert (cache.pages, cache.free_pages) == (1, 0)
        for layer in 0, 1:
            cache.write(layer, step, rows, rows)
            assert (cache.attend(layer, step, rows) == 1).all()


def a_gradient_does_not_fit():
    query, rows = filled(torch, 1, 1, 1, 256), filled(torch, 1, 1 << 16, 1, 256).requires_grad_()
    out = attnkit.attention(query, rows, rows).sum()
    with room_for(32 * MIB), pytest.raises(MemoryError):
        out.backward(retain_graph=True)
    out.backward()
    assert rows.grad.sum() == pytest.approx(256)


def a_call_needs_no_room_for_an_earlier_calls_threads():
    keys = torch.randn(1, 8192, 1, 64)
    paging = torch.tensor([[0]]), torch.tensor([8192])
    query = torch.randn(64, 1, 64)
    decode = query.transpose(0, 1), keys, keys, *paging
    plan = plan_for_64_threads(*decode)
    with room_for(60 * MIB):
        attnkit.paged_attention(*decode, plan=plan)
        # Its one thread needs about 2 MiB.
        best = attnkit.lightning_indexer(query, keys, query[..., 0], *paging, query_lens=torch.tensor([64]))
    assert best.min() >= 0


def run_out_of_memory():
    ascend.set_profile("any")
    torch.set_num_threads(1)
    for check, library in itertools.product(
        (results_do_not_fit, the_workspace_does_not_fit, a_cache_cannot_grow), (np, torch)
    ):
        check(library)
    a_gradient_does_not_fit()
    a_call_needs_no_room_for_an_earlier_calls_threads()


# Otherwise glibc keeps freed blocks and reserves arenas, which are room that the cap does not count.
EXACT_CAP = {"MALLOC_MMAP_THRESHOLD_": str(MIB), "MALLOC_ARENA_MAX": "1"}


def test_what_does_not_fit_is_a_memory_error():
    fresh_process.run(run_out_of_memory, **EXACT_CAP)


def test_a_result_too_large_to_count_is_a_memory_error():
    query, key, value = (
        filled(torch, *shape) for shape in ((1 << 31, 1 << 30, 1, 1), (1,) * 4, (1, 1, 1, 1024))
    )
    with pytest.raises(MemoryError):
        attnkit.attention(query, key, value)


def start_threads_without_room():
    rows = np.random.default_rng(0).standard_normal((3, 1, 128, 2, 32), np.float32)
    before = fresh_process.thread_count()
    with room_for(3 * MIB // 2):  # a thread's stack takes 2 MiB or more
        alone = [attnkit.attention(*x) for x in (rows, torch.from_numpy(rows))]
        assert fresh_process.thread_count() == before
    together = attnkit.attention(*rows)
    assert fresh_process.thread_count() > before
    assert all(np.array_equal(x, together) for x in alone)


@fresh_process.needs_two_cores
def test_a_call_runs_alone_if_no_thread_can_start():
    fresh_process.run(start_threads_without_room, **EXACT_CAP)
