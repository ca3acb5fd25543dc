"""`attnkit bench`: runs the chosen workloads and reports."""

import dataclasses
import importlib.metadata
import json
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from rich.console import Console

from attnkit._core import MAX_THREADS
from attnkit._tools.bench import baselines, choice, many_cores, report
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.measure import is_machine_busy, machine, measure, warn_if_busy
from attnkit._tools.bench.workload import Workload

_Named = TypeVar("_Named", Workload, many_cores.Request)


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
    # Plain lines reach a log too, and need no drawing thread, which would take a core from the timing.
    for number, workload in enumerate(workloads, 1):
        print(f"[{number}/{len(workloads)}] timing {workload.name}: {workload.shape}", file=sys.stderr)
        yield workload


def _console() -> Console:
    return Console(width=115, highlight=False)


def _refuse_beside(flag: str, **others: object) -> None:
    for name, given in others.items():
        if given:
            raise ValueError(f"--{name} is given, but needs to be left out with --{flag}")


def _rounds(arguments: Namespace) -> tuple[float, int]:
    """The seconds, and the least number of rounds."""
    return (0.3, 1) if arguments.quick else (1, 5) if arguments.sweep else (3, 5)


def _caption(setting: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in setting.items())


def _list(arguments: Namespace) -> int:
    _refuse_beside("list", peers=arguments.peers, plot=arguments.plot, threads=arguments.threads)
    if arguments.cores:
        rows = [{"name": r.name, "shape": str(r.shape)} for r in choice.requests(arguments)]
    else:
        rows = [{"name": w.name, "shape": str(w.shape), "runs": w.runs} for w in choice.workloads(arguments)]
    if arguments.json:
        print(json.dumps({"workloads": rows}, indent=2))
    else:
        _console().print(report.listing(rows), report.SIZES_LEGEND)
    return 0


def _run_on_many_cores(arguments: Namespace) -> int:
    _refuse_beside("cores", peers=arguments.peers, plot=arguments.plot, threads=arguments.threads)
    if max(arguments.cores) > MAX_THREADS:
        raise ValueError(f"--cores has {max(arguments.cores)}, but needs at most {MAX_THREADS}")
    was_busy = is_machine_busy()
    results = [
        result
        for request in _with_progress(choice.requests(arguments))
        for result in many_cores.measure(request, arguments.cores, *_rounds(arguments))
    ]
    if arguments.json:
        print(json.dumps(machine() | {"results": list(map(dataclasses.asdict, results))}, indent=2))
    else:
        console = _console()
        console.print(many_cores.table(results))
        console.print(many_cores.LEGEND, _caption(machine()), sep="\n", markup=False)
    warn_if_busy("bench", was_busy)
    return 0


def run(arguments: Namespace) -> int:
    if arguments.cores:
        _refuse_beside("cores", sweep=arguments.sweep, device=arguments.device != "cpu")
    if arguments.list:
        return _list(arguments)
    if arguments.cores:
        return _run_on_many_cores(arguments)
    workloads, libraries = choice.workloads(arguments), _libraries(arguments)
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
        console = _console()
        reshaped = [f"{w.name}: {w.shape}" for w in workloads if w not in WORKLOADS and not w.change]
        console.print(*report.tables(results))
        console.print(report.LEGEND, caption, *reshaped, "", *report.summary(results), sep="\n", markup=False)
    warn_if_busy("bench", was_busy)
    if arguments.plot:
        plot(results, caption)
    return 0 if all(result.correct for result in results) else 1
