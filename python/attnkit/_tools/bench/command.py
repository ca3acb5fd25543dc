"""`attnkit bench`: chooses the workloads, runs them and reports."""

import dataclasses
import importlib.metadata
import json
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import Progress

from attnkit import _core
from attnkit._tools.bench import baselines, many_cores, report
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.measure import is_machine_busy, machine, measure
from attnkit._tools.bench.workload import Shape, Workload
from attnkit._tools.plan.command import MOST_THREADS

_CPU_ONLY = ("ascend-", "deepseek-")
_SWEPT = [workload.name for workload in WORKLOADS if workload.neighbours]
_Named = TypeVar("_Named", Workload, many_cores.Request)


def _changes(arguments: Namespace) -> dict[str, Any]:
    fields = (field.name for field in dataclasses.fields(Shape))
    return {name: value for name in fields if (value := getattr(arguments, name)) is not None}


def _matching(words: Collection[str], names: Collection[str]) -> set[str]:
    wanted = set()
    for word in words:
        matches = [word] if word in names else [name for name in names if word in name]
        if not matches:
            raise ValueError(f"no workload has {word!r} in its name; there are {', '.join(names)}")
        wanted.update(matches)
    return wanted


def _choose(arguments: Namespace) -> list[Workload]:
    changes = _changes(arguments)
    words = arguments.filter or (["decode-gqa"] if changes.keys() - {"dtype"} else [])
    if arguments.sweep and not words:
        words = _SWEPT
    names = [workload.name for workload in WORKLOADS]
    by_default = {w.name for w in WORKLOADS if not (w.only_by_name or (arguments.quick and w.slow))}
    wanted = _matching(words, names) if words else by_default
    if changes.keys() == {"dtype"} and not words:
        wanted -= {name for name in names if name.endswith("-fp32")}
    chosen = [_reshaped(w, dataclasses.replace(w.shape, **changes)) for w in WORKLOADS if w.name in wanted]
    if arguments.sweep:
        if not any(workload.neighbours for workload in chosen):
            raise ValueError(f"--sweep needs a workload that has neighbours: {', '.join(_SWEPT)}")
        chosen = [neighbour for workload in chosen for neighbour in _sweep(workload)]
    if arguments.device == "cpu":
        return chosen
    if not (_core.has_cuda() and torch.cuda.is_available()):
        raise ValueError("--device cuda needs a GPU, and builds of attnkit and PyTorch that have CUDA")
    # The targets are the CPU's.
    return [_without_target(w) for w in chosen if not w.name.startswith(_CPU_ONLY)]


def _checked(
    shape: Shape, has_room_for_queries: Callable[[Shape], bool] = lambda s: s.queries <= s.length
) -> Shape:
    if shape.heads % shape.kv_heads:
        raise ValueError(f"--heads is {shape.heads}, but needs to be a multiple of {shape.kv_heads} KV heads")
    if not has_room_for_queries(shape):
        raise ValueError(f"--queries is {shape.queries}, but needs to be at most the length, {shape.length}")
    return shape


def _reshaped(workload: Workload, shape: Shape) -> Workload:
    _checked(shape, workload.has_room_for_queries)
    if shape == workload.shape:
        return workload
    return _without_target(dataclasses.replace(workload, shape=shape))


def _without_target(workload: Workload) -> Workload:
    return dataclasses.replace(workload, target_ratio=None, target_seconds=None, target_floor_share=None)


def _sweep(workload: Workload) -> list[Workload]:
    """The workload, and those of its neighbours that are valid and differ from it."""
    swept = [workload]
    for change in workload.neighbours:
        shape = dataclasses.replace(workload.shape, **change)
        is_valid = shape.heads % shape.kv_heads == 0 and workload.has_room_for_queries(shape)
        if is_valid and shape != workload.shape:
            text = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in change.items())
            swept.append(dataclasses.replace(_reshaped(workload, shape), change=text))
    return swept


def _libraries(arguments: Namespace) -> list[str]:
    possible = baselines.LIBRARIES[arguments.device]
    if arguments.peers is None:
        return [] if arguments.quick or arguments.sweep else list(filter(baselines.is_installed, possible))
    for name in (names := [] if arguments.peers == "none" else arguments.peers.split(",")):
        if name not in possible:
            raise ValueError(f"--peers has {name!r}, but needs none, or some of {','.join(possible)}")
        if not baselines.is_installed(name):
            raise ValueError(f"--peers has {name}, which is not installed")
    return names


def _with_progress(workloads: Sequence[_Named]) -> Iterator[_Named]:
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads))
        for done, workload in enumerate(workloads):
            # The bar is refreshed only here, as a drawing thread would take a core from the timing.
            progress.update(task, description=workload.name, completed=done, refresh=True)
            yield workload


def _rounds(arguments: Namespace) -> tuple[float, int]:
    """The seconds, and the least number of rounds."""
    return (0.3, 1) if arguments.quick else (1, 5) if arguments.sweep else (3, 5)


def _caption(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in setting.items())


def _run_on_many_cores(arguments: Namespace) -> int:
    others = {name: getattr(arguments, name) for name in ("sweep", "peers", "plot", "threads")}
    for name, given in (others | {"device": arguments.device != "cpu"}).items():
        if given:
            raise ValueError(f"--{name} is given, but needs to be left out with --cores")
    if max(arguments.cores) > MOST_THREADS:
        raise ValueError(f"--cores has {max(arguments.cores)}, but needs at most {MOST_THREADS}")
    names = [request.name for request in many_cores.REQUESTS]
    wanted = _matching(arguments.filter or names, names)
    requests = [request for request in many_cores.REQUESTS if request.name in wanted]
    if changes := _changes(arguments):
        requests = [
            many_cores.Request(r.name, _checked(dataclasses.replace(r.shape, **changes)), r.prepare)
            for r in requests
        ]
    results = [
        result
        for request in _with_progress(requests)
        for result in many_cores.measure(request, arguments.cores, *_rounds(arguments))
    ]
    if arguments.json:
        print(json.dumps(machine() | {"results": list(map(dataclasses.asdict, results))}, indent=2))
    else:
        console = Console(width=115, highlight=False)
        console.print(many_cores.table(results))
        console.print(many_cores.LEGEND, _caption(machine()), sep="\n", markup=False)
    return 0


def run(arguments: Namespace) -> int:
    if arguments.cores:
        return _run_on_many_cores(arguments)
    workloads, libraries = _choose(arguments), _libraries(arguments)
    if arguments.plot:
        from attnkit._tools.bench.plot import plotter

        plot = plotter(arguments.plot)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    memory = torch.ones(512 << 20, dtype=torch.int8, device=arguments.device)
    was_busy = is_machine_busy()
    results = [measure(w, *_rounds(arguments), memory, libraries) for w in _with_progress(workloads)]

    compared = {other.library: None for result in results for other in result.libraries}
    setting = machine(arguments.device) | {
        name: importlib.metadata.version(name) for name in compared if "." not in name
    }
    caption = _caption(setting)
    if arguments.json:
        print(json.dumps(setting | {"results": [result.as_json() for result in results]}, indent=2))
    else:
        console = Console(width=115, highlight=False)
        reshaped = [f"{w.name}: {w.shape}" for w in workloads if w not in WORKLOADS and not w.change]
        console.print(*report.tables(results))
        console.print(report.verdict(results), report.LEGEND, caption, *reshaped, sep="\n", markup=False)
    if was_busy or is_machine_busy():
        print("attnkit bench: other work is using the cores, so these times are unreliable", file=sys.stderr)
    if arguments.plot:
        plot(results, caption)
    return 0 if all(result.correct for result in results) else 1
