"""`attnkit bench`: chooses the workloads, runs them and reports."""

import dataclasses
import importlib.metadata
import json
import sys
from argparse import Namespace

import torch
from rich.console import Console
from rich.progress import Progress

from attnkit import _core
from attnkit._tools.bench import baselines, report
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.measure import is_machine_busy, machine, measure
from attnkit._tools.bench.workload import Shape, Workload

_CPU_ONLY = ("ascend-", "deepseek-")
_SWEPT = [workload.name for workload in WORKLOADS if workload.neighbours]


def _choose(arguments: Namespace) -> list[Workload]:
    fields = (field.name for field in dataclasses.fields(Shape))
    changes = {name: value for name in fields if (value := getattr(arguments, name)) is not None}
    words = arguments.filter or (["decode-gqa"] if changes.keys() - {"dtype"} else [])
    if arguments.sweep and not words:
        words = _SWEPT
    names = [workload.name for workload in WORKLOADS]
    wanted = (
        set()
        if words
        else {w.name for w in WORKLOADS if not (w.only_by_name or (arguments.quick and w.slow))}
    )
    for word in words:
        matches = [word] if word in names else [name for name in names if word in name]
        if not matches:
            raise ValueError(f"no workload has {word!r} in its name; there are {', '.join(names)}")
        wanted.update(matches)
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


def _reshaped(workload: Workload, shape: Shape) -> Workload:
    if shape.heads % shape.kv_heads:
        raise ValueError(f"--heads is {shape.heads}, but needs to be a multiple of {shape.kv_heads} KV heads")
    if not workload.has_room_for_queries(shape):
        raise ValueError(f"--queries is {shape.queries}, but needs to be at most the length, {shape.length}")
    if shape == workload.shape:
        return workload
    return _without_target(dataclasses.replace(workload, shape=shape))


def _without_target(workload: Workload) -> Workload:
    return dataclasses.replace(workload, target_ratio=None, target_seconds=None)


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


def run(arguments: Namespace) -> int:
    workloads, libraries = _choose(arguments), _libraries(arguments)
    if arguments.plot:
        from attnkit._tools.bench.plot import plotter

        plot = plotter(arguments.plot)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    seconds, least_rounds = (0.3, 1) if arguments.quick else (1, 5) if arguments.sweep else (3, 5)
    memory = torch.ones(512 << 20, dtype=torch.int8, device=arguments.device)
    results, was_busy = [], is_machine_busy()
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads))
        for done, workload in enumerate(workloads):
            # The bar is refreshed only here, as a drawing thread would take a core from the timing.
            progress.update(task, description=workload.name, completed=done, refresh=True)
            results.append(measure(workload, seconds, least_rounds, memory, libraries))

    compared = {other.library: None for result in results for other in result.libraries}
    setting = machine(arguments.device) | {
        name: importlib.metadata.version(name) for name in compared if "." not in name
    }
    caption = ", ".join(f"{name} {value}" for name, value in setting.items())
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
