"""The benchmark's tables. Their cells are text, as a library's message may look like markup."""

import statistics
from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from attnkit._tools.bench.measure import Result
from attnkit._tools.bench.workload import is_ours

# A neighbour is marked if its share of the hardware's limit is under this fraction of its workload's.
_CLIFF = 2 / 3

LEGEND = """\
ratio: the baseline's time over ours. target: for that ratio or our time, set for two idle cores.
of floor: our share of the speed that memory and arithmetic allow, with any target in brackets.
error: relative, against fp64. A baseline is "in fp32" where PyTorch is faster so than in 16 bits.
docs/performance.md has the shapes and the method."""

SIZES_LEGEND = """\
B: --batch. heads: --heads/--kv-heads. D: --head-size. L: --length, the keys of a sequence.
Q: --queries, its new tokens. pages of: --page-size. A workload takes only the sizes that it shows."""


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def table(*headings: str) -> Table:
    """A heading that starts with > is that of a column of numbers."""
    rows = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        rows.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left")
    return rows


def _times(results: list[Result]) -> Table:
    rows = table("workload", ">ours", ">of floor", "baseline", ">its time", ">ratio", ">target", ">error")
    shares = {r.name: r.floor_share for r in results if not r.change}
    for r in results:
        share = f"{r.floor_share:.0%}" if r.floor_share else ""
        if r.floor_share and r.floor_share < _CLIFF * (shares.get(r.name) or 0):
            share = f"[red]cliff[/] {share}"
        if r.target_floor_share:
            share += f" ({r.target_floor_share:.0%})"
        target = f"{r.target_ratio:g}x" if r.target_ratio else duration(r.target_seconds)
        target += {True: " [green]met", False: " [red]missed", None: ""}[r.meets_target]
        error = f"{r.error:.0e}" + ("" if r.correct else " [red]WRONG")
        baseline = (r.baseline, duration(r.baseline_seconds), _ratio(r.ratio))
        rows.add_row(
            f"  {r.change}" if r.change else r.name, duration(r.seconds), share, *baseline, target, error
        )
    return rows


def _libraries(results: list[Result]) -> Table:
    rows = table("workload", "other baseline", "its fastest form", ">its time", ">ratio")
    for r in results:
        for index, other in enumerate(r.libraries):
            form = Text(other.form or f"did not run: {other.failure}")
            ratio = Text(_ratio(other.ratio), "red" if other.ratio and other.ratio < 1 else "")
            rows.add_row("" if index else r.label, other.library, form, duration(other.seconds), ratio)
    return rows


def _memory(results: list[Result]) -> Table:
    rows = table("peak memory, with the inputs", ">ours", ">baseline")
    for r in results:
        if r.peak_bytes:
            sizes = (r.peak_bytes, r.baseline_peak_bytes)
            rows.add_row(r.label, *(f"{size >> 20} MiB" if size else "" for size in sizes))
    return rows


def listing(workloads: list[dict[str, str]]) -> Table:
    rows = table(*workloads[0])
    for workload in workloads:
        rows.add_row(*workload.values())
    return rows


def summary(results: list[Result]) -> Iterator[str]:
    """The outcome in a few sentences, for a reader who skips the tables."""
    wrong = [result.label for result in results if not result.correct]
    yield f"Wrong results: {'; '.join(wrong)}." if wrong else "Every result is correct."
    ratios = {r.label: r.ratio for r in results if r.correct and r.ratio and not is_ours(r.baseline)}
    if len(ratios) < 2:
        return
    least, most = (pick(ratios, key=ratios.__getitem__) for pick in (min, max))
    faster = sum(ratio > 1 for ratio in ratios.values())
    yield f"attnkit was faster than PyTorch in {faster} of {len(ratios)} workloads."
    yield (
        f"Its speed was {statistics.median(ratios.values()):.1f}x PyTorch's at the median, "
        f"from {ratios[least]:.1f}x ({least}) to {ratios[most]:.1f}x ({most})."
    )
    yield "That is the operator alone: a whole model gains as far as these operators take its time."


def tables(results: list[Result]) -> Iterator[Table]:
    return (rows for make in (_times, _libraries, _memory) if (rows := make(results)).row_count)
