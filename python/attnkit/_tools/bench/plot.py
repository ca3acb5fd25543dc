"""`attnkit bench --plot`: a bar for each workload, against the fastest of its baselines."""

import pathlib
from collections.abc import Callable

import matplotlib
from matplotlib.figure import Figure

from attnkit._tools.bench.measure import Result


def _closest_baseline(result: Result) -> tuple[float, str]:
    libraries = [(other.ratio, other.library) for other in result.libraries if other.ratio]
    return min([(result.ratio or 0, result.baseline), *libraries])


def _draw(path: pathlib.Path, results: list[Result], caption: str) -> None:
    results = [result for result in results if result.ratio]
    closest = [_closest_baseline(result) for result in results]
    ratios = [ratio for ratio, _ in closest]
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(results)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2b6cb0" if ratio >= 1 else "#c05621" for ratio in ratios]
    bars = axes.barh(range(len(results)), ratios, 0.65, color=colours, tick_label=[r.label for r in results])
    axes.bar_label(bars, [f"{ratio:.1f}x  {baseline}" for ratio, baseline in closest], padding=4)
    axes.axvline(1, color="#1a202c", linewidth=0.8, linestyle="--")
    axes.set_xlim(0, 1.4 * max([1, *ratios]))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("attnkit's speed over the fastest baseline's", loc="left")
    figure.supxlabel(caption, fontsize="small", parse_math=False, wrap=True)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text stays text
        figure.savefig(path)


def plotter(path: pathlib.Path) -> Callable[[list[Result], str], None]:
    """Refuses a bad path now, and not after minutes of timing."""
    if path.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"--plot is {path}, but needs to end in .svg, .png or .pdf")
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"--plot is {path}, but needs to be a file in a folder that exists")
    return lambda results, caption: _draw(path, results, caption)
