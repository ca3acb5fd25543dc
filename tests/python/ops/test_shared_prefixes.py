"""share_prefixes, and the bound on the workspace of KV splits."""

import functools
import re

import pytest
import torch
from attention_cases import draw_call, with_shared_prefixes
from drawing import Draw, same_bits
from error_bounds import assert_within, paged_bounds

import attnkit
from attnkit import reference


@functools.lru_cache(60)  # the next instruction set uses them again
def drawn(seed):
    call = draw_call(seed, integer_query=seed % 7 == 0, longest=1400 if seed % 5 == 0 else 500)
    call = with_shared_prefixes(Draw.after(seed), call) | {"return_lse": True}
    return call, reference.paged_attention(**call), paged_bounds(call)


def test_forks_with_any_options_and_formats(isa, seeds):
    for seed in seeds(30):
        call, exact, bounds = drawn(seed)
        torch.set_num_threads(1)
        results = attnkit.paged_attention(**call)
        for result, wanted, bound in zip(results, exact, bounds, strict=True):
            assert_within(result, wanted, bound, f"seed {seed}")
        torch.set_num_threads(3)
        assert all(map(same_bits, results, attnkit.paged_attention(**call))), f"seed {seed}"


def forks(tables):
    keys, values = torch.randn(2, 16, 128, 1, 8)
    call = {"query": torch.randn(len(tables), 2, 8), "key_cache": keys, "value_cache": values}
    lengths = torch.full((len(tables),), 128 * len(tables[0]))
    return call | {"block_tables": torch.tensor(tables), "context_lens": lengths, "share_prefixes": True}


@pytest.mark.parametrize(
    ("tables", "stretches"),
    [
        ([[0, 1, 2], [3, 1, 2]], 0),
        ([[0, 1, 2], [0, 1, 3], [0, 1, 4]], 1),
        ([[0, 1, 2], [5, 6, 7], [0, 1, 3], [5, 8, 9], [10, 1, 2]], 2),
        ([[0, 1, 2], [0, 4, 5], [0, 1, 3], [0, 4, 6], [0, 7, 8]], 3),
    ],
)
def test_each_shared_stretch_is_one_item(tables, stretches):
    call = forks(tables)
    items = re.search(r"attend, items: (\d+)", str(attnkit.plan(attnkit.paged_attention, **call)))
    assert int(items[1]) == len(tables) + stretches
    assert_within(attnkit.paged_attention(**call), reference.paged_attention(**call), paged_bounds(call)[0])


def test_a_plan_serves_only_tables_that_share_what_its_own_did():
    plan = attnkit.plan(attnkit.paged_attention, **forks([[0, 1, 2], [0, 1, 3]]))
    moved = forks([[7, 5, 1], [7, 5, 0]])
    assert same_bits(attnkit.paged_attention(**moved, plan=plan), attnkit.paged_attention(**moved))
    with pytest.raises(
        ValueError, match=r"plan was made for tables in which sequences . and . share entry 1"
    ):
        attnkit.paged_attention(**forks([[0, 1, 2], [0, 4, 3]]), plan=plan)
    with pytest.raises(ValueError, match="plan was made for other"):
        attnkit.paged_attention(**moved | {"share_prefixes": False}, plan=plan)


@pytest.mark.parametrize("share_prefixes", [False, True])
def test_a_long_mla_batch_fits_the_workspace_that_is_kept(share_prefixes):
    torch.set_num_threads(2)
    keys = torch.empty(65, 64, 1, 576, dtype=torch.bfloat16)
    tables = torch.arange(1, 65)[:, None].repeat(1, 512)
    tables[:, :8] = 0
    call = (
        torch.empty(64, 128, 576, dtype=keys.dtype),
        keys,
        keys[..., :512],
        tables,
        torch.full((64,), 32768),
    )
    assert (
        attnkit.plan(attnkit.paged_attention, *call, share_prefixes=share_prefixes).workspace_bytes < 64 << 20
    )


@pytest.mark.cpu_only
def test_a_sequence_that_takes_its_splits_in_turn_has_the_same_bits():
    """The states of the first sequences use up the budget, and the last ones have none."""
    batch, heads, length = 150, 32, 1100
    keys, values = torch.randn(1, length, 1, 4).bfloat16(), torch.randn(1, length, 1, 1000).bfloat16()
    query, sinks = torch.randn(1, heads, 4).bfloat16().expand(batch, -1, -1), torch.randn(heads)
    call = query, keys, values, torch.zeros(batch, 1).int(), torch.full((batch,), length)
    all_states = batch * heads * 2 * 1000 * 4
    torch.set_num_threads(2)
    assert attnkit.plan(attnkit.paged_attention, *call).workspace_bytes < all_states
    for result in attnkit.paged_attention(*call, sinks=sinks, return_lse=True):
        assert same_bits(result, result[:1].expand_as(result))
