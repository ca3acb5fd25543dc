"""`attnkit bench --cores`: how well one request uses many cores.

*Efficiency* is the time on one core, over n times the time on n cores. It is estimated on any machine by
timing each item of the plan for n threads, and replaying those times on n ideal cores.
"""

import dataclasses
import heapq
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.table import Table

import attnkit
from attnkit import _core
from attnkit._ops import training_operators
from attnkit._ops.functions import CHOOSERS
from attnkit._tools.bench import report
from attnkit._tools.bench.paged import Call, paged_call
from attnkit._tools.bench.sparse import indexer_call
from attnkit._tools.bench.timing import sample_in_alternation, sampler
from attnkit._tools.bench.workload import UNPAGED, Shape

Operation = tuple[Callable[..., Any], Call]

LEGEND = """\
efficiency: the time on one core, over the cores times the time on them.
estimated: each item is timed on one core, and the times are replayed on ideal cores. That leaves out the
checks, the barriers and the memory's bandwidth. measured: for real, where this machine has the cores."""


@dataclass(frozen=True)
class Request:
    name: str
    shape: Shape
    prepare: Callable[[Shape], Operation]
    targets: Mapping[int, float] = dataclasses.field(default_factory=dict)  # of efficiency, by cores


@dataclass(frozen=True)
class Scaling:
    name: str
    shape: str
    cores: int
    items: int
    one_core_seconds: float
    estimated_efficiency: float
    measured_efficiency: float | None
    target: float | None


def _paged(s: Shape) -> Operation:
    return attnkit.paged_attention, paged_call(s)


def _latent(s: Shape) -> Operation:
    return attnkit.paged_attention, paged_call(s, s.latent_size)


def _sparse(s: Shape) -> Operation:
    lists = [torch.randperm(s.length)[:2048] for _ in range(s.batch * s.queries * s.kv_heads)]
    indices = torch.stack(lists).int().unflatten(0, (-1, s.kv_heads))
    return attnkit.sparse_attention, paged_call(s, s.latent_size) | {"indices": indices}


def _backward(forward: Callable[..., Any], backward: Callable[..., Any], call: Call) -> Operation:
    results = forward(**call, in_float32=True)
    saved = {name: getattr(results, name) for name in ("out", "softmax_max", "softmax_sum")}
    return backward, call | saved | {"grad_out": torch.randn_like(call["query"])}


def _causal_backward(s: Shape) -> Operation:
    heads = {"query": s.heads, "key": s.kv_heads, "value": s.kv_heads}
    call: Call = {name: s.random(s.batch, s.length, count, s.head_size) for name, count in heads.items()}
    return _backward(training_operators.attention, training_operators.attention_grad, call | {"causal": True})


def _floyd_backward(s: Shape) -> Operation:
    names = "query", "key1", "value1", "key2", "value2"
    call = {name: s.random(s.batch, s.heads, s.length, s.length, s.head_size) for name in names}
    return _backward(training_operators.floyd_attention, training_operators.floyd_attention_grad, call)


def _mla(length: int) -> Shape:
    return Shape(heads=128, kv_heads=1, head_size=576, length=length, page_size=64)


REQUESTS = (
    Request("decode-8k", Shape(length=8192), _paged, {16: 0.8, 64: 0.6}),
    Request("mla-1k", _mla(1024), _latent, {16: 0.7, 64: 0.4}),
    Request("mla-8k", _mla(8192), _latent, {16: 0.85, 64: 0.7}),
    Request("sparse-mla", _mla(32768), _sparse, {16: 0.75, 64: 0.5}),
    Request(
        "indexer-32k",
        Shape(heads=64, kv_heads=1, length=32768, page_size=64),
        lambda s: (attnkit.lightning_indexer, indexer_call(s)),
        {16: 0.75, 64: 0.5},
    ),
    Request("prefill-512", Shape(length=512, queries=512), _paged, {16: 0.98, 64: 0.84}),
    Request("backward-512", Shape(length=512, lacks=UNPAGED), _causal_backward, {16: 0.85, 64: 0.6}),
    Request(
        "floyd-backward",
        Shape(heads=4, head_size=64, length=128, lacks=("kv_heads", *UNPAGED)),
        _floyd_backward,
        {16: 0.9, 64: 0.7},
    ),
)


def replay(phases: Sequence[Sequence[float]], threads: int) -> float:
    """The time that the items take if each goes to the first free thread, and a phase waits for the last."""
    total = 0.0
    for seconds in phases:
        free_at = [0.0] * threads
        for item in seconds:
            heapq.heapreplace(free_at, free_at[0] + item)
        total += max(free_at)
    return total


def _real_efficiency(operation: Operation, cores: int, seconds: float, least_rounds: int) -> float | None:
    if _core.threads(cores) < cores:
        return None
    usual = torch.get_num_threads()
    function, call = operation

    def median_on(threads: int) -> float:
        # The two do not alternate, since each change in the number of threads starts or ends some.
        torch.set_num_threads(threads)
        return statistics.median(
            *sample_in_alternation([sampler(lambda: function(**call))], seconds / 2, least_rounds)
        )

    try:
        return median_on(1) / (cores * median_on(cores))
    finally:
        torch.set_num_threads(usual)


@torch.no_grad()
def measure(request: Request, cores: Sequence[int], seconds: float, least_rounds: int) -> list[Scaling]:
    torch.manual_seed(0)
    operation = function, call = request.prepare(request.shape)
    form, arguments = CHOOSERS[function](**call)
    plans = [form.plan(arguments, threads) for threads in (1, *cores)]
    timers = [form.item_timer(arguments, plan) for plan in plans]
    for timer in timers:
        timer()  # touches the results' memory
    times = []
    for plan, rounds in zip(plans, sample_in_alternation(timers, seconds, least_rounds), strict=True):
        # Each item's median leaves out the interrupts, any of which would hold up a whole phase.
        phases = [
            list(map(statistics.median, zip(*phase, strict=True))) for phase in zip(*rounds, strict=True)
        ]
        times.append(replay(phases, plan.threads()))
    return [
        Scaling(
            name=request.name,
            shape=str(request.shape),
            cores=count,
            items=max(items for _, items in plan.phases()),
            one_core_seconds=times[0],
            estimated_efficiency=times[0] / (count * time),
            measured_efficiency=_real_efficiency(operation, count, seconds, least_rounds),
            target=request.targets.get(count),
        )
        for count, plan, time in zip(cores, plans[1:], times[1:], strict=True)
    ]


def table(results: Sequence[Scaling]) -> Table:
    rows = report.table(
        "request", ">on one core", ">cores", ">items", ">estimated efficiency", ">measured", ">target"
    )
    for r in results:
        is_met = r.target and r.estimated_efficiency >= r.target
        rows.add_row(
            r.name,
            report.duration(r.one_core_seconds),
            str(r.cores),
            str(r.items),
            f"{r.estimated_efficiency:.0%}",
            f"{r.measured_efficiency:.0%}" if r.measured_efficiency else "",
            f"{r.target:.0%} {'[green]met' if is_met else '[red]missed'}" if r.target else "",
        )
    return rows
