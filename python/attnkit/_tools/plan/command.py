"""Plans a call for this CPU or an Ascend chip, and prints the plan."""

import itertools
import json
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import attnkit
from attnkit import _core, ascend
from attnkit._ops.planning import native_plan
from attnkit._tools.plan.operators import OPERATORS

_BAR_WIDTH = 40
_LIMITS = {"batch": 1 << 20, "length": 2**31 - 1}
_MOST_PAGES = 1 << 28  # a plan for the CPU checks each page, so more would take too long


def _cpu_plan(s: Namespace) -> dict[str, Any]:
    if "page_size" in s and s.batch * s.length // s.page_size > _MOST_PAGES:
        raise ValueError(f"these sequences have more than {_MOST_PAGES} pages")
    if (s.threads or 0) > _core.MAX_THREADS:
        raise ValueError(f"--threads is {s.threads}, but needs to be at most {_core.MAX_THREADS}")
    try:
        function, arguments = OPERATORS[s.operator].call(s)
        plan = native_plan(function, (), arguments, s.threads or _core.threads(0))
    except (MemoryError, RuntimeError):
        raise ValueError("the results would not fit this machine's memory") from None
    phases: dict[str, dict[str, int]] = {}
    for name, items in plan.phases():
        counts = phases.setdefault(name, {"phases": 0, "items": 0})
        counts["phases"] += 1
        counts["items"] += items
    costs = plan.cost_of_threads()
    total = sum(costs) or 1
    return {
        "platform": {"isa": attnkit.isa(), "threads": len(costs)},
        "workspace": plan.workspace_bytes(),
        "fields": phases,
        "work": [round(100 * cost / total, 2) for cost in costs],
        "work_unit": "percent, as the planner estimates it",
        "inferred": [],
    }


def _chip(text: str) -> dict[str, int]:
    if text in ascend.PLATFORMS:
        return dict(ascend.PLATFORMS[text])
    try:
        return dict(zip(ascend.PLATFORMS["910B"], map(int, text.split(",")), strict=True))
    except ValueError:
        raise ValueError(
            f"--platform is {text!r}, but needs to be cpu, {', '.join(ascend.PLATFORMS)} "
            "or VECTOR,CUBE,UB_BYTES"
        ) from None


def _ascend_plan(s: Namespace) -> dict[str, Any]:
    chip, inputs = _chip(s.platform), OPERATORS[s.operator].cann_inputs
    if inputs is None:
        raise ValueError(f"ATB's tiling of {s.operator} is not part of its contract; --platform cpu has ours")
    if s.threads:
        raise ValueError("--threads is given, but needs --platform cpu")
    plan = ascend.tiling(s.operator, chip, *inputs(s))
    # The tiling key is text, because a reader of JSON may round a number this large.
    return {"platform": chip} | plan | {"tiling_key": plan["tiling_key"] and str(plan["tiling_key"])}


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in values.items())


def _field_rows(fields: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, Mapping):
            yield from _field_rows(value, f"{name}.")
        else:
            yield prefix + name, " ".join(map(str, value)) if isinstance(value, list) else value


def _bars(work: list[float]) -> Iterator[tuple[str, str]]:
    """A bar for each core's work. Consecutive cores with the same work share a line."""
    first, most = 0, max(work) or 1
    for amount, run in itertools.groupby(work):
        last = first + len(list(run)) - 1
        bar = "#" * max(round(_BAR_WIDTH * amount / most), amount > 0)
        yield f"core {first}" if first == last else f"cores {first}-{last}", f"{bar:.<{_BAR_WIDTH}} {amount}"
        first = last + 1


def _print(plan: dict[str, Any]) -> None:
    summary = {
        "operator": plan["operator"],
        "shape": _listed(plan["shape"]),
        "platform": _listed(plan["platform"]),
    }
    summary |= {name: plan[name] or "none" for name in ("tiling_key", "block_count") if name in plan}
    summary["workspace"] = f"{plan['workspace']:,} bytes"
    summary["idle_cores"] = f"{plan['idle_cores']} of {len(plan['work'])}"
    summary["work"] = f"in {plan['work_unit']}"
    head = [
        (name.replace("_", " "), f"{value}{' (inferred)' * (name in plan['inferred'])}")
        for name, value in summary.items()
    ]
    sections = [[*head, *_bars(plan["work"])], list(_field_rows(plan["fields"] | plan.get("requests", {})))]
    width = max(len(name) for rows in sections for name, _ in rows)
    print("\n\n".join("\n".join(f"{name:{width}}  {value}" for name, value in rows) for rows in sections))


def run(arguments: Namespace) -> int:
    shape = {name: getattr(arguments, name) for name in OPERATORS[arguments.operator].sizes}
    for name, size in shape.items():
        if size > (most := _LIMITS.get(name, 1 << 24)):
            raise ValueError(f"--{name.replace('_', '-')} is {size}, but needs to be at most {most}")
    shape |= {name: getattr(arguments, name) for name in ("layout", "dtype") if name in arguments}
    plan = {"operator": arguments.operator, "shape": shape}
    plan |= _cpu_plan(arguments) if arguments.platform == "cpu" else _ascend_plan(arguments)
    plan["idle_cores"] = plan["work"].count(0)
    if arguments.json:
        print(json.dumps(plan, indent=2))
    else:
        _print(plan)
    return 0
