"""Times our call beside one library's fastest form."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from attnkit._tools.bench.timing import sampler, take_turns, time_of
from attnkit._tools.bench.workload import Rival

_SPINNING_SECONDS = 0.03
_HOPELESS = 2  # a form this many times slower than another gets no more calls


@dataclass(frozen=True)
class RivalResult:
    library: str
    form: str | None = None
    seconds: float | None = None
    ratio: float | None = None  # to our time in the same rounds
    failure: str | None = None  # why none of its forms ran


def _undisturbed(function: Callable[[], object]) -> Callable[[], float]:
    """Each library has threads of its own, which spin for a while after a call and sleep after that."""
    sample = sampler(function)
    is_short = sample() < 0.1

    def after_a_pause() -> float:
        time.sleep(_SPINNING_SECONDS)
        if is_short:
            sample()
        return sample()

    return after_a_pause


def _fastest_form(rival: Rival) -> tuple[str, Callable[[], float]]:
    best, failures = None, []
    for name, prepare in rival().items():
        try:
            run = prepare()
            if best is not None and time_of(run) > _HOPELESS * best[0] + _SPINNING_SECONDS:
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


def race(ours: Callable[[], object], library: str, rival: Rival, seconds: float, rounds: int) -> RivalResult:
    try:
        form, sample = _fastest_form(rival)
    except Exception as error:
        return RivalResult(library, failure=f"{type(error).__name__}: {' '.join(str(error).split())[:200]}")
    our_time, its_time = map(statistics.median, take_turns([_undisturbed(ours), sample], seconds, rounds))
    return RivalResult(library, form, its_time, its_time / our_time)
