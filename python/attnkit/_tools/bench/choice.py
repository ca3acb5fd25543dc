"""Chooses the workloads, and their shapes, that a command line asks for."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from attnkit import _core
from attnkit._tools.bench.catalog import WORKLOADS
from attnkit._tools.bench.many_cores import REQUESTS, Request
from attnkit._tools.bench.workload import Shape, Workload

_CPU_ONLY = ("ascend-", "deepseek-")
_SWEPT = [workload.name for workload in WORKLOADS if workload.neighbours]


def _changes(arguments: Namespace) -> dict[str, Any]:
    sizes = (field.name for field in dataclasses.fields(Shape) if field.name != "lacks")
    return {size: value for size in sizes if (value := getattr(arguments, size)) is not None}


def _matching(words: Collection[str], names: Collection[str]) -> set[str]:
    wanted = set()
    for word in words:
        matches = [word] if word in names else [name for name in names if word in name]
        if not matches:
            raise ValueError(f"no workload has {word!r} in its name; there are {', '.join(names)}")
        wanted.update(matches)
    return wanted


def _check_sizes_apply(sizes: Collection[str], shapes: Mapping[str, Shape]) -> None:
    """Refuses a size that would change nothing, and warns of one that changes only some of the workloads."""
    for size in sizes:
        lacking = [name for name, shape in shapes.items() if size in shape.lacks]
        message = f"--{size.replace('_', '-')} does not apply to {', '.join(lacking)}"
        if len(lacking) == len(shapes):
            raise ValueError(f"{message}; --list shows the sizes of each workload")
        if lacking:
            print(f"attnkit bench: {message}", file=sys.stderr)


def _checked(
    shape: Shape, has_room_for_queries: Callable[[Shape], bool] = lambda s: s.queries <= s.length
) -> Shape:
    if not shape.has_whole_groups:
        raise ValueError(f"--heads is {shape.heads}, but needs to be a multiple of {shape.kv_heads} KV heads")
    if not has_room_for_queries(shape):
        raise ValueError(f"--queries is {shape.queries}, but needs to be at most the length, {shape.length}")
    return shape


def _without_target(workload: Workload) -> Workload:
    return dataclasses.replace(workload, target_ratio=None, target_seconds=None, target_floor_share=None)


def _reshaped(workload: Workload, shape: Shape) -> Workload:
    _checked(shape, workload.has_room_for_queries)
    if shape == workload.shape:
        return workload
    return _without_target(dataclasses.replace(workload, shape=shape))


def _sweep(workload: Workload) -> list[Workload]:
    """The workload, and those of its neighbours that are valid and differ from it."""
    swept = [workload]
    for change in workload.neighbours:
        shape = workload.shape.changed(change)
        if shape.has_whole_groups and workload.has_room_for_queries(shape) and shape != workload.shape:
            text = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in change.items())
            swept.append(dataclasses.replace(_reshaped(workload, shape), change=text))
    return swept


def _default_names(arguments: Namespace, changes: Mapping[str, Any]) -> list[str]:
    if changes.keys() - {"dtype"}:
        return ["decode-gqa"]
    if arguments.sweep:
        return _SWEPT
    usual = [w for w in WORKLOADS if arguments.list or not w.only_by_name]
    return [
        w.name for w in usual if not ((arguments.quick and w.slow) or (changes and w.name.endswith("-fp32")))
    ]


def workloads(arguments: Namespace) -> list[Workload]:
    changes = _changes(arguments)
    wanted = _matching(arguments.filter or _default_names(arguments, changes), [w.name for w in WORKLOADS])
    chosen = [workload for workload in WORKLOADS if workload.name in wanted]
    _check_sizes_apply(changes, {workload.name: workload.shape for workload in chosen})
    chosen = [_reshaped(workload, workload.shape.changed(changes)) for workload in chosen]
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


def requests(arguments: Namespace) -> list[Request]:
    """The single requests that --cores times."""
    changes, names = _changes(arguments), [request.name for request in REQUESTS]
    wanted = _matching(arguments.filter or names, names)
    chosen = [request for request in REQUESTS if request.name in wanted]
    _check_sizes_apply(changes, {request.name: request.shape for request in chosen})
    shapes = [_checked(request.shape.changed(changes)) for request in chosen]
    return [
        request if shape == request.shape else dataclasses.replace(request, shape=shape, targets={})
        for request, shape in zip(chosen, shapes, strict=True)
    ]
