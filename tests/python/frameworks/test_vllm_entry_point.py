"""What happens before vLLM is imported. The back end's own tests are in tests/vllm."""

import importlib.metadata
import sys
from types import SimpleNamespace

import fresh_process
import pytest


def register():
    (entry_point,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="attnkit")
    entry_point.load()()


def register_and_list_modules():
    register()
    print(*sys.modules)


@pytest.mark.parametrize("setting", ["", "0"])
def test_nothing_is_loaded_until_it_is_turned_on(setting):
    modules = fresh_process.run(register_and_list_modules, ATTNKIT_VLLM=setting).split()
    assert "_attnkit_vllm" in modules
    assert not {"attnkit", "vllm"} & {*modules}


def test_a_mistyped_setting_is_refused(monkeypatch):
    monkeypatch.setenv("ATTNKIT_VLLM", "yes")
    with pytest.raises(ValueError, match="ATTNKIT_VLLM is 'yes', but needs to be 1"):
        register()


@pytest.mark.parametrize(
    ("version", "message"),
    [("0.3.5", r"version 0\.3\.5, but the back end needs 0\.35"), ("0.35.1+cpu", "needs its CPU build")],
)
def test_another_version_or_platform_is_refused(monkeypatch, version, message):
    monkeypatch.setenv("ATTNKIT_VLLM", "1")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    gpu = SimpleNamespace(is_cpu=lambda: False)
    monkeypatch.setitem(sys.modules, "vllm.platforms", SimpleNamespace(current_platform=gpu))
    with pytest.raises(RuntimeError, match=message):
        register()
