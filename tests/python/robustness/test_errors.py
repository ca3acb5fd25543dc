"""Bad input gets a message that names the operator and the argument, and nothing is written."""

import numpy as np
import pytest
import torch
from bad_calls import BAD_DENSE_VALUES, BAD_VALUES, PACKED, good_call, good_dense_call
from drawing import as_numpy, same_bits

import attnkit


@pytest.fixture(params=["torch", "numpy"])
def as_kind(request):
    def convert(call):
        return {n: as_numpy(x) if request.param == "numpy" else x for n, x in call.items()}

    return convert


def assert_refused(operator, call, convert, error, message):
    before = {name: x.clone() for name, x in call.items() if torch.is_tensor(x)}
    with pytest.raises(error, match=f"^{operator}: {message}"):
        getattr(attnkit, operator)(**convert(call))
    assert all(same_bits(call[name], x) for name, x in before.items())


@pytest.mark.parametrize("operator", BAD_VALUES)
def test_bad_values(operator, as_kind):
    getattr(attnkit, operator)(**as_kind(good_call(operator)))
    for changes, message in BAD_VALUES[operator]:
        assert_refused(operator, good_call(operator) | changes, as_kind, ValueError, message)
        if operator == "paged_attention" and "out" not in changes:
            assert_refused(
                operator, good_call(operator) | changes | {"out": None}, as_kind, ValueError, message
            )


def test_bad_values_of_dense_attention(as_kind):
    for call in good_dense_call(), PACKED, PACKED | {"mask": torch.ones(3, 4)}:
        attnkit.attention(**as_kind(call))
    for changes, message in BAD_DENSE_VALUES:
        assert_refused("attention", good_dense_call() | changes, as_kind, ValueError, message)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("lookahead", 1.5), ("top_left", "yes"), ("dropout", "0.1"), ("seed", "1"), ("cu_seqlens_q", [0, 2, 5])],
)
def test_dense_options_of_the_wrong_type(as_kind, name, wrong):
    assert_refused("attention", PACKED | {name: wrong}, as_kind, TypeError, f"{name} has type")


@pytest.mark.parametrize("operator", BAD_VALUES)
@pytest.mark.parametrize("wrong", [[1, 2], "text", None, 3])
def test_objects_that_are_not_arrays(operator, as_kind, wrong):
    for name in good_call(operator).keys() - ({"out", "value", "value_cache"} if wrong is None else set()):
        for call in good_call(operator), {n: x for n, x in good_call(operator).items() if n != "out"}:
            assert_refused(
                operator, call | {name: wrong}, as_kind, TypeError, f"{name} has type {type(wrong).__name__}"
            )


@pytest.mark.parametrize(
    ("name", "wrong"),
    [("window", 2.5), ("scale", "1"), ("causal", "no"), ("softcap", [1]), ("key_scale", np.complex64(1))],
)
def test_options_of_the_wrong_type(as_kind, name, wrong):
    assert_refused("paged_attention", good_call("paged_attention") | {name: wrong}, as_kind, TypeError, name)


def test_a_numpy_scalar_is_not_an_array():
    call = good_call("paged_attention") | {"query": np.float32(1), "return_lse": True}
    with pytest.raises(TypeError, match="query has type float32"):
        attnkit.paged_attention(**call)
    with pytest.raises(TypeError, match="out_a has type float32"):
        attnkit.merge_attention(*[np.float32(1)] * 4, out=call["out"])


def test_kinds_of_array_do_not_mix():
    call = good_call("paged_attention")
    arrays = {name: x.numpy() for name, x in call.items()}
    with pytest.raises(TypeError, match="context_lens has type ndarray, but needs to be a torch tensor"):
        attnkit.paged_attention(**call | {"context_lens": arrays["context_lens"]})
    with pytest.raises(TypeError, match="key_cache has type Tensor, but needs to be a NumPy array"):
        attnkit.paged_attention(**arrays | {"key_cache": call["key_cache"]})
    with pytest.raises(TypeError, match="mask is sparse"):
        attnkit.paged_attention(**call, mask=torch.ones(16).to_sparse())
    with pytest.raises(ValueError, match="need to be on one device"):
        attnkit.paged_attention(**call, mask=torch.ones(16, device="meta"))


def test_an_output_may_not_overlap_anything(as_kind):
    call = good_call("paged_attention")
    for out, message in (
        (call["query"], "out overlaps query"),
        (
            call["value_cache"][3, :2].view(1, 4, 16).as_strided((2, 4, 16), (64, 16, 1)),
            "out overlaps value_cache",
        ),
        (torch.zeros(1, 4, 16).expand(2, 4, 16), "out has shape .* so its elements overlap"),
    ):
        assert_refused("paged_attention", call | {"out": out}, as_kind, ValueError, message)
    call = good_call("write_kv_cache")
    for changes in {"value_cache": call["key_cache"]}, {"key": call["key_cache"][0, :3]}:
        assert_refused("write_kv_cache", call | changes, as_kind, ValueError, "key_cache overlaps")


def test_views_that_only_interleave_do_not_overlap():
    call = good_call("write_kv_cache")
    both = torch.zeros(4, 8, 2, 2, 16)
    attnkit.write_kv_cache(**call | {"key_cache": both[..., 0, :], "value_cache": both[..., 1, :]})
    assert torch.equal(both[3, 7], torch.stack([call["key"][2], call["value"][2]], 1))


def test_numpy_arrays_that_cannot_be_used():
    call = {name: x.numpy() for name, x in good_call("paged_attention").items()}
    read_only = call["out"].copy()
    read_only.flags.writeable = False
    for changes, message in (
        ({"out": read_only}, "out is read-only"),
        ({"query": call["query"].astype(">f4")}, "query has dtype >f4"),
        ({"sinks": np.zeros(4, "f4,i1")["f0"]}, "sinks has a stride of 5 bytes"),
        ({"sinks": np.zeros(17, np.int8)[1:].view(np.float32)}, "sinks starts at address"),
    ):
        with pytest.raises(ValueError, match=message):
            attnkit.paged_attention(**call | changes)
