"""Times our call beside one library's fastest form."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from attnkit._tools.bench.timing import sample_in_alternation, sampler, time_of
from attnkit._tools.bench.workload import LibraryBaseline

_SPINNING_SECONDS = 0.03
_GIVE_UP_FACTOR = 2  # a form this many times slower than another gets no more calls


@dataclass(frozen=True)
class LibraryResult:
    library: str
    form: str | None = None
    seconds: float | None = None
    ratio: float | None = None  # its time over attnkit's, in the same rounds
    failure: str | None = None  # why none of its forms ran


def _undisturbed(function: Callable[[], object]) -> Callable[[], float]:
    """A sampler that pauses first, as the last library's threads keep spinning for a while after its call."""
    sample = sampler(function)
    is_short = sample() < 0.1

    def after_a_pause() -> float:
        time.sleep(_SPINNING_SECONDS)
        if is_short:
            sample()
        return sample()

    return after_a_pause


def _fastest_form(baseline: LibraryBaseline) -> tuple[str, Callable[[], float]]:
    best, failures = None, []
    for name, prepare in baseline().items():
        try:
            run = prepare()
            if best is not None and time_of(run) > _GIVE_UP_FACTOR * best[0] + _SPINNING_SECONDS:
                continue
            sample = _undisturbed(run)
        except Exception as error:  # a library may refuse a shape or a dtype in any way
            failures.append(error)
            continue
        seconds = min(sample(), sample())
        if best is None or seconds < best[0]:
            best = seconds, name, sample
    if best is None:
        raise failures[-1]
    return best[1:]


def compare(
    ours: Callable[[], object], library: str, baseline: LibraryBaseline, seconds: float, rounds: int
) -> LibraryResult:
    try:
        form, sample = _fastest_form(baseline)
    except Exception as error:
        return LibraryResult(library, failure=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    our_time, its_time = map(
        statistics.median, sample_in_alternation([_undisturbed(ours), sample], seconds, rounds)
    )
    return LibraryResult(library, form, its_time, its_time / our_time)
