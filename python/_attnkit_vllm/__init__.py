"""What vLLM calls as each of its processes starts.

It stands outside the ``attnkit`` package, so that a vLLM which has not asked for attnkit loads none of it.
"""

import importlib.metadata
import os

SETTING = "ATTNKIT_VLLM"
# vLLM's interface for back ends changes with every minor version.
SUPPORTED_VERSIONS = ("0.35", "0.36")


def register() -> None:
    setting = os.environ.get(SETTING, "")
    if setting in ("", "0"):
        return
    if setting != "1":
        raise ValueError(f"attnkit: {SETTING} is {setting!r}, but needs to be 1 for on, or 0 for off")
    version = importlib.metadata.version("vllm")
    if ".".join(version.split(".")[:2]) not in SUPPORTED_VERSIONS:
        raise RuntimeError(
            f"attnkit: vLLM is version {version}, but the back end needs {' or '.join(SUPPORTED_VERSIONS)}. "
            f"Install that, or unset {SETTING} to run vLLM's own kernels"
        )
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        raise RuntimeError(
            f"attnkit: vLLM's platform is {type(current_platform).__name__}, but the back end needs its CPU "
            f"build. Install that, or unset {SETTING}"
        )
    from attnkit._vllm.platform import install

    install()
