"""A plan is made once, serves every like call with the same bits, and refuses any other call."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from bad_calls import BAD_VALUES, good_call
from drawing import Draw, as_numpy, same_bits
from entry_points import OWN, as_tuple
from recorder import Recorder
from torch._dynamo.testing import CompileCounterWithBackend

import attnkit
from attnkit.cache import PagedKVCache

PLANNED = ("paged_attention", "sparse_attention", "lightning_indexer", "write_kv_cache", "rope_quant_kvcache")
each_operator = pytest.mark.parametrize("name", PLANNED)


def tensors_of(call):
    return [x for x in call.values() if torch.is_tensor(x)]


def outcome(name, call, **plan):
    """The results, and the arguments as the call leaves them. It runs on a copy."""
    call = copy.deepcopy(call)
    return [*as_tuple(getattr(attnkit, name)(**call, **plan)), *tensors_of(call)]


def assert_same_bits(got, wanted):
    assert all(same_bits(x, y) for x, y in zip(got, wanted, strict=True))


def decode_call(lengths=(3000, 700), heads=8):
    """Large enough to be split over threads."""
    keys, values = torch.randn(2, 400, 16, 2, 64)
    call = {"query": torch.randn(2, heads, 64), "key_cache": keys, "value_cache": values}
    return call | {"block_tables": torch.randperm(400).view(2, 200), "context_lens": torch.tensor(lengths)}


@each_operator
def test_planning_writes_nothing_and_a_planned_call_has_the_same_bits(name, isa, seeds):
    for seed in seeds(12):
        call = OWN[name].draw_within(Draw(seed), 100_000)
        before = copy.deepcopy(call)
        plan = attnkit.plan(getattr(attnkit, name), **call)
        assert_same_bits(tensors_of(call), tensors_of(before))
        assert_same_bits(outcome(name, call, plan=plan), outcome(name, call))


@each_operator
def test_a_plan_for_a_similar_call_is_refused_or_gives_the_same_bits(name, seeds):
    """The plan's call lacks one argument, or has a narrower head."""
    served = 0
    for seed in seeds(15):
        call = OWN[name].draw_within(Draw(seed), 100_000)
        wanted = outcome(name, call)
        rows = {"query", "key", "value", "key_cache", "value_cache", "out", "cos", "sin"} & call.keys()
        narrower = call | {key: call[key][..., :2] for key in rows if call[key] is not None}
        for similar in narrower, *({k: x for k, x in call.items() if k != left_out} for left_out in call):
            try:
                plan = attnkit.plan(getattr(attnkit, name), **similar)
            except (TypeError, ValueError):
                continue
            try:
                got = outcome(name, call, plan=plan)
            except ValueError as error:
                assert "plan was made for other" in str(error)  # noqa: PT017
            else:
                assert_same_bits(got, wanted)
                served += 1
    assert served


@each_operator
def test_one_plan_serves_tensors_and_numpy_arrays(name):
    function, call = getattr(attnkit, name), good_call(name)
    wanted = outcome(name, call)
    plan = attnkit.plan(function, **{key: as_numpy(x) for key, x in call.items()})
    assert_same_bits(outcome(name, call, plan=plan), wanted)
    results = as_tuple(function(**{key: as_numpy(x) for key, x in call.items()}, plan=plan))
    assert_same_bits([*map(torch.from_numpy, results), *tensors_of(call)], wanted)


@each_operator
@pytest.mark.parametrize("convert", [lambda x: x, as_numpy], ids=["torch", "numpy"])
def test_planning_refuses_what_the_call_would(name, convert):
    for changes, message in BAD_VALUES[name]:
        with pytest.raises(ValueError, match=f"^{name}: {message}"):
            attnkit.plan(
                getattr(attnkit, name), **{k: convert(x) for k, x in (good_call(name) | changes).items()}
            )
    with pytest.raises(TypeError, match=f"^{name}: key_cache has type list"):
        attnkit.plan(getattr(attnkit, name), **good_call(name) | {"key_cache": [1]})


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("paged_attention", {"context_lens": torch.tensor([6, 16])}),
        ("paged_attention", {"window": 3}),
        ("paged_attention", {"causal": False}),
        ("paged_attention", {"causal": False, "lookahead": 1}),
        ("paged_attention", {"query": torch.ones(2, 2, 16), "out": torch.ones(2, 2, 16)}),
        ("lightning_indexer", {"top_k": 5}),
        ("write_kv_cache", {"slots": torch.tensor([0, 9, 30])}),
        ("rope_quant_kvcache", {"slots": torch.tensor([0, -1, 31])}),
    ],
)
@pytest.mark.parametrize("convert", [lambda x: x, as_numpy], ids=["torch", "numpy"])
def test_another_call_is_refused_before_anything_is_written(name, changes, convert):
    plan = attnkit.plan(getattr(attnkit, name), **good_call(name))
    call = good_call(name) | changes
    before = copy.deepcopy(call)
    with pytest.raises(ValueError, match=f"^{name}: plan was made for other shapes"):
        getattr(attnkit, name)(**{key: convert(x) for key, x in call.items()}, plan=plan)
    assert_same_bits(tensors_of(call), tensors_of(before))


def test_what_is_not_this_operators_plan_is_refused():
    plan = attnkit.plan(attnkit.write_kv_cache, **good_call("write_kv_cache"))
    with pytest.raises(ValueError, match="rope_quant_kvcache: plan was made for write_kv_cache"):
        attnkit.rope_quant_kvcache(**good_call("rope_quant_kvcache"), plan=plan)
    with pytest.raises(TypeError, match=r"plan has type Tensor, but needs to be an attnkit\.Plan"):
        attnkit.paged_attention(**good_call("paged_attention"), plan=torch.tensor(1))
    with pytest.raises(ValueError, match="has a plan already"):
        attnkit.plan(attnkit.write_kv_cache, **good_call("write_kv_cache"), plan=plan)
    for other in attnkit.attention, attnkit.compress_kv_cache, attnkit.reference.paged_attention, "text", []:
        with pytest.raises(TypeError, match="needs to be one of attnkit's paged_attention, "):
            attnkit.plan(other)
    with pytest.raises(TypeError, match=r"paged_attention\(\) got an unexpected keyword argument 'windows'"):
        attnkit.plan(attnkit.paged_attention, **good_call("paged_attention"), windows=3)


def test_a_plan_shows_itself_and_keeps_its_threads():
    call = decode_call()
    torch.set_num_threads(2)
    plan = attnkit.plan(attnkit.paged_attention, *call.values())
    heading = f"paged_attention: {attnkit.isa()}, threads: 2, workspace: {plan.workspace_bytes} bytes"
    assert str(plan).splitlines()[0] == heading
    assert "items: " in str(plan)
    assert repr(plan) == f"<attnkit.Plan for {heading}>"
    for threads in 1, 5:
        torch.set_num_threads(threads)
        assert same_bits(attnkit.paged_attention(**call, plan=plan), attnkit.paged_attention(**call))
    torch.set_num_threads(1)
    assert "threads: 1," in str(attnkit.plan(attnkit.paged_attention, **call))


def test_threads_share_a_plan():
    calls = [decode_call() for _ in range(4)]
    plan = attnkit.plan(attnkit.paged_attention, **calls[0])
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda call: attnkit.paged_attention(**call, plan=plan), calls * 10))
    assert_same_bits(got, [attnkit.paged_attention(**call) for call in calls] * 10)


def test_a_plan_copies_but_does_not_pickle():
    call = good_call("paged_attention")
    plan = attnkit.plan(attnkit.paged_attention, **call)
    for copied in copy.copy(plan), copy.deepcopy({"plan": plan})["plan"]:
        assert_same_bits(outcome("paged_attention", call, plan=copied), outcome("paged_attention", call))
    with pytest.raises(TypeError, match="a Plan cannot be pickled"):
        pickle.dumps(plan)


def test_a_plan_holds_no_argument_and_ends_with_its_last_user():
    call = good_call("paged_attention")
    plan = attnkit.plan(attnkit.paged_attention, **call)
    cache = weakref.ref(call.pop("key_cache"))
    assert cache() is None
    with Recorder() as recorder:
        attnkit.paged_attention(**good_call("paged_attention"), plan=plan)
    op, arguments, _ = recorder.calls.pop()
    copied = copy.deepcopy(arguments)  # as a saved graph would
    del plan
    op(*copied)
    del arguments
    gc.collect()
    with pytest.raises(ValueError, match="plan no longer exists"):
        op(*copied)


@each_operator
def test_opcheck_accepts_a_planned_call(name):
    call = good_call(name)
    plan = attnkit.plan(getattr(attnkit, name), **call)
    with Recorder() as recorder:
        getattr(attnkit, name)(**call, plan=plan)
    ((op, arguments, _),) = recorder.calls
    assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_a_compiled_step_takes_each_new_plan_without_recompiling():
    def step(write, attend, write_plan=None, plan=None):
        attnkit.write_kv_cache(**write, plan=write_plan)
        return attnkit.paged_attention(**attend, plan=plan) * 2

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(step, fullgraph=True, backend=counter)
    for length in 5, 6, 7:
        attend = decode_call((length, 700))
        write = {name: attend[name] for name in ("key_cache", "value_cache")}
        write |= {"key": torch.randn(1, 2, 64), "value": torch.randn(1, 2, 64)}
        write["slots"] = attend["block_tables"][:1, 0] * 16 + length - 1
        wanted = step(*copy.deepcopy((write, attend)))
        plans = attnkit.plan(attnkit.write_kv_cache, **write), attnkit.plan(attnkit.paged_attention, **attend)
        assert same_bits(compiled(write, attend, *plans), wanted)
    with pytest.raises(ValueError, match="plan was made for other"):
        compiled(write, attend | {"context_lens": torch.tensor([8, 700])}, *plans)
    assert counter.frame_count == 1


def test_a_plan_made_inside_compiled_code_breaks_the_graph_and_works():
    def step(call):
        return attnkit.paged_attention(**call, plan=attnkit.plan(attnkit.paged_attention, **call)) * 2

    compiled = torch.compile(step, backend="aot_eager")
    for length in 5, 6:
        call = decode_call((length, 700))
        assert same_bits(compiled(call), step(call))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_keeps_its_plan(strict):
    class Layer(torch.nn.Module):
        def forward(self, *arguments):
            return attnkit.paged_attention(*arguments, plan=self.plan)

    arguments, layer = tuple(decode_call().values()), Layer()
    layer.plan = attnkit.plan(attnkit.paged_attention, *arguments)
    exported = torch.export.export(layer, arguments, strict=strict).module()
    assert same_bits(exported(*arguments), attnkit.paged_attention(*arguments))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_cache_plans_a_step_for_all_its_layers(dtype):
    cache = PagedKVCache(8, kv_heads=2, head_size=16, dtype=dtype, layers=3)
    step = cache.append([cache.allocate(), cache.allocate()], [20, 3])
    plan = cache.plan(step, torch.empty(23, 4, 16), window=9)
    for layer in range(3):
        cache.write(layer, step, *torch.randn(2, 23, 2, 16))
        query = torch.randn(23, 4, 16)
        assert same_bits(*(cache.attend(layer, step, query, window=9, plan=p) for p in (plan, None)))
    with pytest.raises(ValueError, match="plan was made for other"):
        cache.attend(0, cache.append([0, 1], [20, 3]), query, window=9, plan=plan)
