"""Every call that the release accepted is still accepted, with the same defaults."""

import json
import pathlib

import pytest
from python_api import breaks, describe, describe_inherited, describe_package

from attnkit import ascend, cache


def test_the_package_offers_all_that_was_released():
    released = json.loads(pathlib.Path(__file__).with_name("python_api.json").read_text())
    assert breaks(released, describe_inherited(released) | describe_package()) == []


def test_errors_keep_their_attributes():
    error = cache.OutOfPagesError(3, 1)
    assert (error.needed, error.free) == (3, 1)
    with pytest.raises(ascend.AscendError) as caught:
        ascend.PagedAttentionOperation(headNum=0)
    assert (caught.value.status, caught.value.rule) == ("ERROR_INVALID_PARAM", "C2")


def changes(released, current):
    return breaks(dict(describe("x", released)), dict(describe("x", current)))


def attend(query, key, scale=None, *, causal=True, **options): ...


@pytest.mark.parametrize(
    ("current", "finding"),
    [
        (lambda query, key, scale=None, **options: 0, "causal is gone"),
        (lambda query, keys, scale=None, *, causal=True, **options: 0, "key is gone"),
        (lambda key, query, scale=None, *, causal=True, **options: 0, "query has moved"),
        (lambda query, key, plan=None, scale=None, *, causal=True, **options: 0, "scale has moved"),
        (lambda query, key, *, scale=None, causal=True, **options: 0, "scale has moved"),
        (lambda query, /, key, scale=None, *, causal=True, **options: 0, "query is no longer a keyword"),
        (lambda query, key, scale=None, *, causal=False, **options: 0, "causal has another default"),
        (lambda query, key, scale, *, causal=True, **options: 0, "scale has another default"),
        (lambda query, key, scale=None, *, causal=True, plan, **options: 0, "plan is new and required"),
        (lambda query, key, scale=None, *, causal=True: 0, "no longer takes **"),
    ],
)
def test_a_changed_signature_is_rejected(current, finding):
    assert f"x: {finding}" in changes(attend, current)


@pytest.mark.parametrize(
    "current",
    [
        lambda query, key, scale=None, plan=None, *, causal=True, **options: 0,
        lambda query, key, scale=None, *, plan=None, causal=True, **others: 0,
        lambda query, key=None, scale=None, causal=True, **options: 0,
    ],
)
def test_a_wider_signature_passes(current):
    assert changes(attend, current) == []


def test_a_class_may_gain_members_but_lose_none():
    members = {"attend": attend, "pages": property(), "LIMIT": 3}

    def compared(base=ValueError, **current):
        own = {"__module__": "attnkit"}
        return changes(type("Old", (ValueError,), members | own), type("New", (base,), current | own))

    assert compared(**members, grow=attend) == []
    assert compared(attend=attend, LIMIT=3) == ["x.pages: was attribute, but is nothing"]
    assert compared(**members | {"LIMIT": 4}) == ["x.LIMIT: was = 3, but is = 4"]
    assert compared(TypeError, **members) == ["x < builtins.ValueError: was base, but is nothing"]
