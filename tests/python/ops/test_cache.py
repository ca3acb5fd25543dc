import copy
import pickle
import random
import tracemalloc

import fresh_process
import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, consumes, invariant, rule

import attnkit
from attnkit import reference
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
        self.remembered = [[]]

    @rule(target=sequences, age=st.integers(0, 3), shared=st.integers(0, 20))
    def allocate(self, age, shared):
        """A token's id is also its key, so the pages that are found have to read back as the prefix."""
        prompt = self.remembered[-1 - age % len(self.remembered)][:shared]
        sequence = self.cache.allocate([*prompt, -1, -1, -1, -1])
        self.tokens[sequence] = prompt[: self.cache.length(sequence)]
        return sequence

    @rule(sequence=sequences)
    def remember(self, sequence):
        try:
            self.cache.remember(sequence, self.tokens[sequence])
        except ValueError:  # it has discarded some
            return
        self.remembered.append(list(self.tokens[sequence]))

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


def test_large_tables_are_kept_right_from_step_to_step(seeds, monkeypatch):
    """Two caches take the same steps, and one of them takes any tables for large."""
    for seed in seeds(20):
        draw = random.Random(seed)
        dtype = draw.choice([np.float32, torch.float32])
        caches, steps = [small_cache(pages=400, dtype=dtype) for _ in range(2)], []
        for cache in caches:
            batch = [cache.allocate() for _ in range(3)]
        for _ in range(25):
            action, b, counts = draw.randrange(12), draw.randrange(3), draw.choices([0, 1, 1, 5], k=3)
            for cache, limit in zip(caches, (0, 1000), strict=True):
                if action == 0:
                    cache.truncate(batch[b], cache.length(batch[b]) // 2)
                elif action == 1:
                    forked = cache.fork(batch[b])
                elif action == 2:  # outside the batch, and maybe into a copy of its last page
                    monkeypatch.setattr("attnkit.cache._block_tables.SMALL_TABLES", 1000)
                    cache.append([batch[b]])
                monkeypatch.setattr("attnkit.cache._block_tables.SMALL_TABLES", limit)
                steps.append(
                    cache.append(
                        [forked if action == 1 and i == b else x for i, x in enumerate(batch)], counts
                    )
                )
            batch[b] = forked if action == 1 else batch[b]
            if draw.random() < 0.5:
                assert steps[-2].block_tables.tolist() == steps[-1].block_tables.tolist()


def test_one_long_sequence_costs_the_short_ones_nothing():
    """With a million tokens, the tables of 1024 x 62,500 entries would take 244 MiB."""
    rows, taken = np.zeros((1024, 1, 1), np.float32), []
    for length in 10**4, 10**6:
        cache = PagedKVCache(64000, kv_heads=1, head_size=1, dtype=np.float32)
        batch = [cache.allocate() for _ in range(1024)]
        cache.write(0, cache.append(batch[500:501], length), *np.ones((2, length, 1, 1), np.float32))
        before = fresh_process.mapped_and_resident_bytes()[1]
        cache.write(0, cache.append(batch), rows, rows)
        tracemalloc.start()
        step = cache.append(batch)
        taken.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        cache.write(0, step, rows, rows)
        assert cache.attend(0, step, rows).ravel().round(3).tolist() == [b == 500 for b in range(1024)]
        assert fresh_process.mapped_and_resident_bytes()[1] - before < 64 << 20
    assert taken[1] - taken[0] < 4 * 62500 // 2  # a later step does not even copy the long one's pages


@pytest.mark.parametrize("dtype", [np.float32, "int4"])
def test_growing_by_single_pages_takes_linear_time(dtype):
    cache, moved = small_cache(pages=0, dtype=dtype), 0
    for _ in range(2000):
        before = np.asarray(cache.layer(0)["key_cache"])
        cache.grow(1)
        moved += len(before) * (not np.may_share_memory(before, np.asarray(cache.layer(0)["key_cache"])))
    assert len(cache.layer(0)["key_cache"]) == cache.free_pages == 2000
    assert moved < 2 * 2000


def test_known_prefixes_are_shared_and_evicted_from_the_end_of_the_oldest():
    cache, prompts = small_cache(pages=5), [list(range(13)), [0, 1, 2, 3, 9, 9, 9, 9]]

    def known(tokens):
        length = cache.length(sequence := cache.allocate(tokens))
        cache.free(sequence)
        return length

    for prompt, found in zip(prompts, (0, 4), strict=True):
        sequence = cache.allocate(torch.tensor(prompt))
        assert cache.length(sequence) == found
        cache.append([sequence], len(prompt) - found)
        cache.remember(sequence, [*prompt, 5, 5, 5, 5])  # tokens that it has not got yet do not count
        cache.free(sequence)
    assert cache.free_pages == 5
    assert [known(x) for x in (prompts[0][4:], prompts[0][:11], [*prompts[0], 5, 5, 5], prompts[1])] == [
        0,
        8,
        12,
        8,
    ]
    cache.append([other := cache.allocate()], 8)
    assert [known(x) for x in prompts] == [8, 8]
    user = cache.allocate(prompts[0])
    with pytest.raises(OutOfPagesError, match="needs 2 more, and 1 are free"):
        cache.append([other], 8)
    assert known(prompts[1]) == 8
    cache.truncate(user, 6)
    cache.append([user])  # over a token of the prefix
    assert known(prompts[0]) == 4
    cache.forget_prefixes()
    assert (known(prompts[1]), cache.free_pages) == (0, 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.int8, 0.05)])
@pytest.mark.parametrize("share_prefixes", [False, True])
@pytest.mark.parametrize("latent", [False, True])
def test_a_fork_attends_to_the_shared_prompt_and_its_own_token(dtype, tolerance, latent, share_prefixes):
    cache = PagedKVCache(4, kv_heads=2, head_size=32, value_size=16, dtype=dtype, values_in_keys=latent)
    keys, query = torch.randn(22, 2, 32), torch.randn(2, 2, 32)
    values = keys[..., :16] if latent else torch.randn(22, 2, 16)
    first = cache.allocate()
    cache.write(0, cache.append([first], 20), keys[:20], None if latent else values[:20])
    step = cache.append([first, cache.fork(first)])
    attnkit.write_kv_cache(keys[20:], None if latent else values[20:], slots=step.slots, **cache.layer(0))
    assert cache.free_pages == 1
    for b, out in enumerate(cache.attend(0, step, query, scale=0.2, share_prefixes=share_prefixes)):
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
    "change",
    [
        PagedKVCache.fork,
        PagedKVCache.free,
        lambda cache, s: cache.truncate(s, 0),
        lambda cache, s: cache.remember(s, [1]),
    ],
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
        (lambda: small_cache(dtype="int3"), "dtype is 'int3', but needs .* or int4"),
        (lambda: small_cache(dtype="int4", head_size=7), "7 channels, but int4 needs an even number"),
        (lambda: small_cache(dtype=(np.int8, torch.int8)), "all PyTorch's or all NumPy's"),
        (lambda: small_cache(dtype=(torch.int8, "int4"), values_in_keys=True), "needs one for both"),
        (lambda: small_cache(pages=2**40), "pages is 1099511627776"),
        (lambda: small_cache(value_size=9, values_in_keys=True), "value_size is 9"),
        (lambda: (c := small_cache()).write(0, c.append([]), torch.zeros(0, 1, 8)), "given otherwise"),
    ):
        with pytest.raises(ValueError, match=message):
            action()
    for tokens in "text", [[1, 2]], [0.5], 3, None, [[1], [1, 2]]:
        with pytest.raises(TypeError, match="tokens needs to be one list of integers"):
            cache.allocate(tokens)
    cache.append([a], 5)
    cache.discard(a, 4)
    with pytest.raises(ValueError, match="has discarded its first tokens"):
        cache.remember(cache.fork(a), range(5))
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


def dtype_named(name, library=torch):
    return (
        name
        if library is torch and name == "int4"
        else getattr(library, name, None) or getattr(ml_dtypes, name)
    )


@np.errstate(all="ignore")  # unwritten slots hold anything
def read_back(cache, sequence, names, layer=0):
    """The keys and the values [L, Hkv, D]."""
    pages, arrays = cache.append([sequence], 0).block_tables[0], cache.layer(layer)
    parts = (
        KV_FORMATS[name].read(arrays, part, pages) for name, part in zip(names, ("key", "value"), strict=True)
    )
    return [x.reshape(-1, *x.shape[2:])[: cache.length(sequence)] for x in parts]


@pytest.mark.parametrize("library", [torch, np])
@pytest.mark.parametrize(
    ("names", "bits"),
    [
        (("float16", "float16"), 16),
        (("int8", "int8"), 8.75),
        (("int4", "int4"), 5),
        (("float8_e4m3fn", "float8_e4m3fn"), 8.5),
        (("float8_e5m2", "float8_e5m2"), 8.5),
        (("int8", "int4"), 7),
        (("float16", "float8_e4m3fn"), 12.25),
    ],
)
def test_attention_is_over_what_each_format_holds(names, bits, library):
    dtype = tuple(dtype_named(name, library) for name in names)
    cache = PagedKVCache(2, kv_heads=2, head_size=64, dtype=dtype, page_size=64)
    assert cache.page_bytes == 64 * 2 * 2 * 64 * bits / 8
    keys, values, query = (x if library is torch else x.numpy() for x in torch.randn(3, 70, 2, 64).half())
    step = cache.append([sequence := cache.allocate()], 70)
    cache.write(0, step, keys, values)
    assert cache.nbytes == 2 * cache.page_bytes + (64 * 2 * 64 + 2 * 4) * (names[0] == "int4")
    held = [
        torch.as_tensor(x).double() for x in read_back(pickle.loads(pickle.dumps(cache)), sequence, names)
    ]
    for name, x, written in zip(names, held, (keys, values), strict=True):
        assert (x - torch.as_tensor(written)).square().mean().sqrt() <= ROUNDING[name]
    tables = torch.arange(70)[None], torch.tensor([70])
    wanted = reference.paged_attention(
        torch.as_tensor(query).double(), *(x[:, None] for x in held), *tables, query_lens=tables[1]
    )
    got = torch.as_tensor(cache.attend(0, step, query)).double()
    torch.testing.assert_close(got, wanted, atol=2**-8, rtol=0)  # two units of fp16, for results under 4


# The root mean square of the error for normal numbers: a step over the root of 12. 64 of them span about
# 4.7, and a float's step is at most 2^-mantissa of the number.
ROUNDING = {"float16": 0, "int8": 5.5 / 255 / 12**0.5, "int4": 5 / 15 / 12**0.5}
ROUNDING |= {"float8_e4m3fn": 2**-3 / 12**0.5, "float8_e5m2": 2**-2 / 12**0.5}


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_no_order_of_calls_and_no_outlier_hurts_integer_keys(name, seeds):
    """A sequence's bits change only when it does, and its keys stay about as exact as if written at once."""
    spread, offset = 2.0 ** torch.randint(-9, 10, (2, 8)), 100 * torch.randn(2, 8)
    errors = []
    for seed in seeds(6):
        draw = random.Random(seed)
        cache = PagedKVCache(0, kv_heads=2, head_size=8, dtype=dtype_named(name), layers=2, page_size=64)
        written, held = {cache.allocate(): torch.empty(0, 2, 8)}, {}
        for _ in range(120):
            action, chosen = draw.randrange(20), draw.sample([*written], min(len(written), 2))
            first = chosen[0]
            if action == 0 and len(written) < 4:
                written[cache.fork(first)] = written[first]
            elif action == 1:
                written[first] = written[first][: -draw.randint(1, 5)]
                cache.truncate(first, len(written[first]))
            elif action == 2:
                written[first] = written[first][cache.discard(first, len(written[first]) // 2) :]
            elif action == 3 and len(written) > 1:
                cache.free(first)
                del written[first]
            else:
                counts = draw.choices([0, 1, 1, 1, 1, 2, 3, 9], k=len(chosen))
                cache.grow(max(4 - cache.free_pages, 0))
                step, rows = cache.append(chosen, counts), torch.randn(sum(counts), 2, 8)
                for layer in range(2):
                    attnkit.write_kv_cache(
                        (rows + offset) * spread, rows, slots=step.slots, **cache.layer(layer)
                    )
                written |= {
                    s: torch.cat([written[s], x]) for s, x in zip(chosen, rows.split(counts), strict=True)
                }
            before, held = held, {s: read_back(cache, s, (name, name), 1)[0] for s in written}
            assert all(torch.equal(held[s], before[s]) for s in held.keys() & before.keys() - {*chosen})
        errors += [held[s] / spread - offset - written[s] for s in written]
        assert name == "int8" or len(cache.layer(0)["key_residuals"]) <= 2 * 4 + 2
    # int8 has no residuals. Its ranges have a quarter more room, and a key is rounded about three times.
    allowed = ROUNDING[name] * (1 if name == "int4" else 1.25 * 3**0.5)
    assert torch.cat(errors).square().mean().sqrt() <= allowed
