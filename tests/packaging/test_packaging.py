"""Installs the last commit as users do, and uses it outside the checkout."""

import os
import pathlib
import shutil
import subprocess
import sys
import sysconfig

import pytest

import cmake

ROOT = pathlib.Path(__file__).parents[2]
# With this build folder and these tools, ccache finds what `make install` compiled.
AS_IN_THE_CHECKOUT = "--config-settings=build-dir=build/dev"
SAME_TOOLS = {"CMAKE_EXECUTABLE": os.path.join(cmake.CMAKE_BIN_DIR, "cmake"), "CXX": "g++"}


@pytest.fixture
def run(tmp_path):
    def run(*command, check=True):
        environment = SAME_TOOLS | os.environ | {"TMPDIR": str(tmp_path), "CCACHE_BASEDIR": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def wheel_from_sdist(run, folder):
    run("git", "clone", ROOT, "clone")
    run(
        sys.executable,
        "-m",
        "build",
        AS_IN_THE_CHECKOUT.replace("settings", "setting"),
        "-o",
        "dist",
        "clone",
    )
    return next(folder.glob("dist/*.whl"))


def git_address(run, folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_address])
def test_the_python_package(run, tmp_path, source):
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", AS_IN_THE_CHECKOUT, source(run, tmp_path))
    (package,) = tmp_path.glob("env/lib/*/site-packages/attnkit")
    job = shutil.copy(ROOT / "tests/packaging/main_job.py", tmp_path)
    run("env/bin/python", job, "numpy")
    assert "torch: not installed" in run("env/bin/attnkit", "info")
    assert "phases" in run("env/bin/attnkit", "plan", "fused_floyd_attention_grad", "--json")

    (core,) = package.glob("_core*.so")
    assert run("nm", "--dynamic", "--defined-only", "--format=just-symbols", core).split() == ["PyInit__core"]
    assert (package / "_core.pyi").exists()
    (tmp_path / "typed.py").write_text("import attnkit\nname: int = attnkit.isa()\n")
    report = run(sys.executable, "-m", "mypy", "--python-executable=env/bin/python", "typed.py", check=False)
    assert 'expression has type "str"' in report
    assert "Found 1 error" in report

    # PyTorch comes from this environment, which spares a download of gigabytes.
    (package.parent / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run("env/bin/python", job, "torch")


def test_the_cmake_package(run, tmp_path):
    run("git", "clone", ROOT, "clone")
    run("cmake", "-S", "clone", "-B", "clone/build/dev", "-G", "Ninja")
    run("cmake", "--build", "clone/build/dev")
    run("cmake", "--install", "clone/build/dev", "--prefix", tmp_path / "prefix")
    shutil.move(tmp_path / "clone/examples", tmp_path / "program")
    shutil.rmtree(tmp_path / "clone")
    run("cmake", "-S", "program", "-B", "built", f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}")
    run("cmake", "--build", "built")
    assert run("built/decode") == "after 50 tokens: 24.5\nafter 100 tokens: 49.5\n"
