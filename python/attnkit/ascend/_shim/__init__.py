"""Stands in for torch_npu. Importing this changes nothing; :func:`emulate_npu` does."""

import importlib.util
import sys

from attnkit.ascend._contracts import set_strict

_is_installed = False


def emulate_npu() -> bool:
    """Makes ``import torch_npu``, ``.npu()``, ``device="npu"`` and ``torch.npu`` work, on the CPU.

    It lasts for the process, and sets ``set_strict(True)``. Call it before the program's own imports.

    Returns:
        False, having changed nothing, if a real torch_npu is installed.
    """
    global _is_installed
    if not _is_installed:
        if sys.modules.get("torch_npu") is not None or importlib.util.find_spec("torch_npu") is not None:
            return False
        from attnkit.ascend._shim import modules, tensors

        tensors.install()
        modules.install()
        set_strict(True)
        _is_installed = True
    return True
