"""``torch.npu``: one device, on which each call has finished when it returns."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

from attnkit.ascend._contracts import get_profile

_NAMES = {"910B": "Ascend910B1", "310P": "Ascend310P3", "910A": "Ascend910A", "any": "Ascend910B1"}


def is_available() -> bool:
    return True


def device_count() -> int:
    return 1


def current_device() -> int:
    return 0


def set_device(device: Any) -> None:
    index = device if isinstance(device, int) else torch.device(device).index or 0
    if index > 0:
        raise ValueError(f"attnkit: there is one emulated NPU, so there is no device {index}")


@contextlib.contextmanager
def device(device: Any) -> Iterator[None]:
    if device is not None:
        set_device(device)
    yield


def get_device_name(device: Any = None) -> str:
    return _NAMES[get_profile()]


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """The host's free and total bytes."""
    page = os.sysconf("SC_PAGE_SIZE")
    return os.sysconf("SC_AVPHYS_PAGES") * page, os.sysconf("SC_PHYS_PAGES") * page


def get_device_properties(device: Any = None) -> SimpleNamespace:
    return SimpleNamespace(name=get_device_name(), total_memory=mem_get_info()[1])


def is_bf16_supported() -> bool:
    return get_profile() in ("910B", "any")


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    torch.set_rng_state(new_state)


def _nothing_to_do(*arguments: Any, **options: Any) -> None:
    """For what waits on the device, or tunes its compiler or its allocator."""


def _never(*arguments: Any) -> bool:
    return False


def _no_bytes(device: Any = None) -> int:
    """The device has no memory of its own."""
    return 0


class Event:
    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._seconds is None or end_event._seconds is None:
            raise RuntimeError("attnkit: both events need to be recorded before their time apart is read")
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    wait = synchronize = _nothing_to_do


class Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        super().__init__(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    wait_event = wait_stream = synchronize = _nothing_to_do


_STREAM = Stream()


def current_stream(device: Any = None) -> Stream:
    return _STREAM


def stream(stream: Stream | None) -> Stream:
    return stream or _STREAM


default_stream, manual_seed_all, is_initialized = current_stream, manual_seed, is_available
init = synchronize = empty_cache = set_stream = set_compile_mode = set_option = _nothing_to_do
reset_peak_memory_stats = reset_max_memory_allocated = _nothing_to_do
memory_allocated = max_memory_allocated = memory_reserved = max_memory_reserved = _no_bytes
is_current_stream_capturing = _is_in_bad_fork = _never
config = SimpleNamespace(allow_internal_format=False)
amp = SimpleNamespace(
    autocast=lambda enabled=True, dtype=torch.float16, cache_enabled=True: torch.autocast(
        "cpu", dtype, enabled, cache_enabled
    ),
    GradScaler=functools.partial(torch.amp.GradScaler, "cpu"),
)
