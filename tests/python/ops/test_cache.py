import copy

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

import attnkit
from attnkit._kv_formats import KV_FORMATS
from attnkit.cache import OutOfPagesError, PagedKVCache


class CacheBesideLists(RuleBasedStateMachine):
    """Each sequence must read back as a plain list of its tokens would, whatever the others do."""

    sequences = Bundle("sequences")

    def __init__(self):
        super().__init__()
        self.cache = PagedKVCache(6, kv_heads=1, head_size=1, dtype=np.float32, layers=2, page_size=4)
        self.tokens = {}
        self.written = 0

    @rule(target=sequences)
    def allocate(self):
        self.tokens[sequence := self.cache.allocate()] = []
        return sequence

    @rule(target=sequences, parent=sequences)
    def fork(self, parent):
        free = self.cache.free_pages
        self.tokens[sequence := self.cache.fork(parent)] = list(self.tokens[parent])
        assert self.cache.free_pages == free
        return sequence

    @rule(counts=st.dictionaries(sequences, st.integers(0, 9), max_size=4))
    def append(self, counts):
        try:
            step = self.cache.append(counts, counts.values())
        except OutOfPagesError as error:
            roomier = copy.deepcopy(self.cache)
            roomier.grow(error.needed - error.free)
            roomier.append(counts, counts.values())
            assert roomier.free_pages == 0
            return
        rows = np.arange(self.written, self.written + sum(counts.values()), dtype=np.float32)[:, None, None]
        for layer in range(2):
            self.cache.write(layer, step, rows + layer, -rows)
        for sequence, count in counts.items():
            self.tokens[sequence] += range(self.written, self.written + count)
            self.written += count

    @rule(sequence=sequences, dropped=st.integers(0, 6))
    def truncate(self, sequence, dropped):
        length = max(len(self.tokens[sequence]) - dropped, 0)
        self.cache.truncate(sequence, length)
        del self.tokens[sequence][length:]

    @rule(sequence=sequences, count=st.integers(0, 9))
    def discard(self, sequence, count):
        count = min(count, len(self.tokens[sequence]))
        gone = self.cache.discard(sequence, count)
        assert gone == count - count % self.cache.layer(0)["key_cache"].shape[1]
        del self.tokens[sequence][:gone]

    @rule(sequence=consumes(sequences))
    def free(self, sequence):
        self.cache.free(sequence)
        del self.tokens[sequence]

    @rule()
    def grow(self):
        self.cache.grow(1)

    @invariant()
    def reads_back_and_leaks_no_page(self):
        tables = self.cache.append(self.tokens, 0).block_tables
        assert self.cache.free_pages == self.cache.pages - len(set(tables.flat) - {-1})
        for table, (sequence, tokens) in zip(tables, self.tokens.items(), strict=True):
            assert self.cache.length(sequence) == len(tokens)
            for layer in range(2):
                keys, values = (x[table].flatten()[: len(tokens)] for x in self.cache.layer(layer).values())
                assert (keys - layer).tolist() == (-values).tolist() == tokens


TestCacheBesideLists = CacheBesideLists.TestCase
TestCacheBesideLists.settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.int8, 0.05)])
@pytest.mark.parametrize("latent", [False, True])
def test_a_fork_attends_to_the_shared_prompt_and_its_own_token(dtype, tolerance, latent):
    cache = PagedKVCache(4, kv_heads=2, head_size=32, value_size=16, dtype=dtype, values_in_keys=latent)
    keys, query = torch.randn(22, 2, 32), torch.randn(2, 2, 32)
    values = keys[..., :16] if latent else torch.randn(22, 2, 16)
    first = cache.allocate()
    cache.write(0, cache.append([first], 20), keys[:20], None if latent else values[:20])
    step = cache.append([first, cache.fork(first)])
    attnkit.write_kv_cache(keys[20:], None if latent else values[20:], slots=step.slots, **cache.layer(0))
    assert cache.free_pages == 1
    for b, out in enumerate(cache.attend(0, step, query, scale=0.2)):
        own = [*range(20), 20 + b]
        weights = (torch.einsum("hd,jhd->hj", query[b], keys[own]) * 0.2).softmax(1)
        torch.testing.assert_close(
            out, torch.einsum("hj,jhd->hd", weights, values[own]), atol=tolerance, rtol=0
        )


def small_cache(**changes):
    return PagedKVCache(
        **{"pages": 3, "kv_heads": 1, "head_size": 8, "dtype": torch.float32, "page_size": 4} | changes
    )


def test_running_out_of_pages_changes_nothing():
    cache = small_cache()
    a, b = cache.allocate(), cache.allocate()
    with pytest.raises(OutOfPagesError, match="needs 4 more, and 3 are free"):
        cache.append([a, b], [4, 9])
    assert (cache.length(a), cache.length(b), cache.free_pages) == (0, 0, 3)


@pytest.mark.parametrize(
    "change", [PagedKVCache.fork, PagedKVCache.free, lambda cache, s: cache.truncate(s, 0)]
)
def test_an_outdated_step_cannot_write_to_pages_that_it_has_lost(change):
    cache = small_cache()
    step = cache.append([sequence := cache.allocate()])
    change(cache, sequence)
    with pytest.raises(ValueError, match="step is outdated"):
        cache.write(0, step, *torch.zeros(2, 1, 1, 8))


def test_a_cache_made_in_inference_mode_can_be_forked_outside_it():
    with torch.inference_mode():
        cache = small_cache()
    first = cache.allocate()
    cache.write(0, cache.append(torch.tensor([first]), torch.tensor(2)), *torch.ones(2, 2, 1, 8))
    step = cache.append([cache.fork(first)])
    cache.write(0, step, *torch.ones(2, 1, 1, 8))
    assert (cache.attend(0, step, torch.zeros(1, 1, 8)) == 1).all()


def test_bad_input_is_named():
    cache = small_cache()
    a = cache.allocate()
    for action, message in (
        (lambda: cache.append([a, a]), "sequences has one twice"),
        (lambda: cache.append([a], [1, 1]), "counts has 2 entries"),
        (lambda: cache.append([a], -1), "a count is -1"),
        (lambda: cache.fork(7), "sequence is 7"),
        (lambda: cache.truncate(a, 1), "length is 1, but needs to be from 0 to 0"),
        (lambda: cache.layer(-1), "layer is -1"),
        (lambda: cache.attend(0, small_cache().append([]), torch.zeros(0, 1, 8)), "another cache's"),
        (lambda: small_cache(dtype=np.float64), "dtype is float64"),
        (lambda: small_cache(pages=2**40), "pages is 1099511627776"),
        (lambda: small_cache(value_size=9, values_in_keys=True), "value_size is 9"),
        (lambda: (c := small_cache()).write(0, c.append([]), torch.zeros(0, 1, 8)), "given otherwise"),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(TypeError, match="a count has type float"):
        cache.append([a], 1.5)
    with pytest.raises(TypeError, match="a count has type Tensor"):
        cache.append([a], torch.ones(1))
    with pytest.raises(TypeError, match=r"sequences is array\(0\), but needs to be a list"):
        cache.append(np.array(a))
    with pytest.raises(TypeError, match="sequence has type NoneType"):
        cache.fork(None)
    with pytest.raises(TypeError, match="sequences is 0, but needs to be a list"):
        cache.append(a)


@pytest.mark.parametrize("kv_format", KV_FORMATS.values(), ids=KV_FORMATS)
def test_every_format_of_the_kernels_makes_a_cache_that_reads_back(kv_format):
    dtype = getattr(torch, kv_format.name, kv_format.name)
    cache = PagedKVCache(1, kv_heads=2, head_size=32, dtype=dtype, page_size=4)
    assert cache.page_bytes == 2 * 4 * 2 * (32 * kv_format.bits // 8 + 4 * kv_format.quantized)
    rows = torch.randn(2, 4, 2, 32).to(torch.float32 if kv_format.quantized else dtype)
    step = cache.append([cache.allocate()], 4)
    cache.write(0, step, *rows)
    for part, written in zip(("key", "value"), rows, strict=True):
        read = kv_format.read(cache.layer(0), part, step.block_tables)[0, 0]
        # A code is within half a step, and a row's largest magnitude is the largest code.
        half_step = written.abs().amax(-1, True) / (2**kv_format.bits - 2) if kv_format.quantized else 0
        assert ((read - written).abs() <= 1.001 * half_step).all()
