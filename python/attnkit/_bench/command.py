"""`attnkit bench`: chooses the workloads, runs them and reports."""

import dataclasses
import json
from argparse import Namespace

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from attnkit import _core
from attnkit._bench.catalog import WORKLOADS
from attnkit._bench.measure import Result, machine, measure
from attnkit._bench.workload import Shape, Workload

_CPU_ONLY = ("ascend-", "deepseek-")


def _choose(arguments: Namespace) -> list[Workload]:
    fields = (field.name for field in dataclasses.fields(Shape))
    changes = {name: value for name in fields if (value := getattr(arguments, name)) is not None}
    words = arguments.filter or (["decode-gqa"] if changes.keys() - {"dtype"} else [])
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
    if arguments.device == "cpu":
        return chosen
    if not (_core.has_cuda() and torch.cuda.is_available()):
        raise ValueError("--device cuda needs a GPU, and builds of attnkit and PyTorch that have CUDA")
    # The targets are the CPU's.
    return [_without_target(w) for w in chosen if not w.name.startswith(_CPU_ONLY)]


def _reshaped(workload: Workload, shape: Shape) -> Workload:
    if shape.heads % shape.kv_heads:
        raise ValueError(f"--heads is {shape.heads}, but needs to be a multiple of {shape.kv_heads} KV heads")
    if shape.queries > shape.length:
        raise ValueError(f"--queries is {shape.queries}, but needs to be at most the length, {shape.length}")
    if shape == workload.shape:
        return workload
    return _without_target(dataclasses.replace(workload, shape=shape))


def _without_target(workload: Workload) -> Workload:
    return dataclasses.replace(workload, target_ratio=None, target_seconds=None)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _table(results: list[Result], caption: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False)
    for heading in "workload", "ours", "floor", "peer", "its time", "ratio", "target", "error":
        table.add_column(heading, justify="left" if heading in ("workload", "peer") else "right")
    for r in results:
        target = f"{r.target_ratio:g}x" if r.target_ratio else _duration(r.target_seconds)
        verdict = {True: " [green]met", False: " [red]missed", None: ""}[r.meets_target]
        times = (_duration(r.seconds), _duration(r.floor_seconds), r.peer, _duration(r.peer_seconds))
        error = f"{r.error:.0e}" + ("" if r.correct else " [red]WRONG")
        table.add_row(r.name, *times, f"{r.ratio:.2f}x" if r.ratio else "", target + verdict, error)
    return table


def _memory_table(results: list[Result]) -> Table:
    table = Table("peak memory, with the inputs", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in "ours", "peer":
        table.add_column(heading, justify="right")
    for r in results:
        table.add_row(
            r.name, *(f"{size >> 20} MiB" if size else "" for size in (r.peak_bytes, r.peer_peak_bytes))
        )
    return table


def run(arguments: Namespace) -> int:
    workloads = _choose(arguments)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    seconds, least_rounds = (0.3, 1) if arguments.quick else (3, 5)
    memory = torch.ones(512 << 20, dtype=torch.int8, device=arguments.device)
    results = []
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(workloads))
        for done, workload in enumerate(workloads):
            # Refreshed only here: a drawing thread would take a core from the timing.
            progress.update(task, description=workload.name, completed=done, refresh=True)
            results.append(measure(workload, seconds, least_rounds, memory))

    if arguments.json:
        print(
            json.dumps(
                {**machine(arguments.device), "results": [dataclasses.asdict(result) for result in results]},
                indent=2,
            )
        )
    else:
        caption = ", ".join(f"{name} {value}" for name, value in machine(arguments.device).items())
        changed = [f"\n{w.name}: {w.shape}" for w in workloads if w not in WORKLOADS]
        console = Console(width=115, highlight=False)
        console.print(_table(results, caption + "".join(changed)))
        if with_memory := [result for result in results if result.peak_bytes]:
            console.print(_memory_table(with_memory))
    return 0 if all(result.correct for result in results) else 1
