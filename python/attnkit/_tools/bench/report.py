"""The benchmark's tables. Their cells are text, as a library's message may look like markup."""

from collections.abc import Iterator

from rich import box
from rich.table import Table
from rich.text import Text

from attnkit._tools.bench.measure import Result

# A neighbour is marked if its share of the hardware's limit is under this fraction of its workload's.
_CLIFF = 2 / 3

LEGEND = """\
ratio: the baseline's time over ours. target: for that ratio or our time, set for two idle cores.
of floor: our share of the speed that memory and arithmetic allow. error: relative, against fp64.
docs/performance.md has the shapes and the method."""


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def _table(*headings: str) -> Table:
    """A heading that starts with > is that of a column of numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading.startswith(">") else "left")
    return table


def _times(results: list[Result]) -> Table:
    table = _table("workload", ">ours", ">of floor", "baseline", ">its time", ">ratio", ">target", ">error")
    shares = {r.name: r.floor_share for r in results if not r.change}
    for r in results:
        share = f"{r.floor_share:.0%}" if r.floor_share else ""
        if r.floor_share and r.floor_share < _CLIFF * (shares.get(r.name) or 0):
            share = f"[red]cliff[/] {share}"
        target = f"{r.target_ratio:g}x" if r.target_ratio else _duration(r.target_seconds)
        target += {True: " [green]met", False: " [red]missed", None: ""}[r.meets_target]
        error = f"{r.error:.0e}" + ("" if r.correct else " [red]WRONG")
        baseline = (r.baseline, _duration(r.baseline_seconds), _ratio(r.ratio))
        table.add_row(
            f"  {r.change}" if r.change else r.name, _duration(r.seconds), share, *baseline, target, error
        )
    return table


def _libraries(results: list[Result]) -> Table:
    table = _table("workload", "other baseline", "its fastest form", ">its time", ">ratio")
    for r in results:
        for index, other in enumerate(r.libraries):
            form = Text(other.form or f"did not run: {other.failure}")
            ratio = Text(_ratio(other.ratio), "red" if other.ratio and other.ratio < 1 else "")
            table.add_row("" if index else r.label, other.library, form, _duration(other.seconds), ratio)
    return table


def _memory(results: list[Result]) -> Table:
    table = _table("peak memory, with the inputs", ">ours", ">baseline")
    for r in results:
        if r.peak_bytes:
            sizes = (r.peak_bytes, r.baseline_peak_bytes)
            table.add_row(r.label, *(f"{size >> 20} MiB" if size else "" for size in sizes))
    return table


def verdict(results: list[Result]) -> str:
    wrong = [result.label for result in results if not result.correct]
    return f"Wrong results: {'; '.join(wrong)}." if wrong else "Every result is correct."


def tables(results: list[Result]) -> Iterator[Table]:
    return (table for make in (_times, _libraries, _memory) if (table := make(results)).row_count)
