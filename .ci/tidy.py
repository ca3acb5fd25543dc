"""Runs clang-tidy on the project's files in a build folder's compilation database.

A file that passed is not checked again until it, a header of the project, its command or clang-tidy changes.
"""

import hashlib
import json
import os
import pathlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

ROOT = pathlib.Path.cwd()
FOLDERS = [ROOT / name for name in ("examples", "include", "python", "src", "tests")]
# The commands are GCC's.
FLAGS = ["-Wno-unknown-warning-option", "-Wno-unused-command-line-argument"]
# The analyser's own limit is 225000, at which it takes longer than all the other checks together.
NODES = os.environ.get("ATTNKIT_ANALYSER_NODES", "15000")
FLAGS += ["-Xclang", "-analyzer-config", "-Xclang", f"max-nodes={NODES}"]


def entries_to_check(build: pathlib.Path) -> list[dict[str, str]]:
    database = json.loads((build / "compile_commands.json").read_text())
    own = [e for e in database if any(pathlib.Path(e["file"]).is_relative_to(folder) for folder in FOLDERS)]
    # A kernel is checked once, as built for its last instruction set, which has the most code. One of
    # them is checked for every set and stand-in, to cover each one's own header.
    own = [
        e for e in own if "amx_stand_in.dir" not in e["command"] or e["file"].endswith("/formats/rows.cpp")
    ]
    return [
        *{e["command"] if e["file"].endswith("/formats/rows.cpp") else e["file"]: e for e in own}.values()
    ]


def shared_inputs() -> bytes:
    """What every file's result may depend on."""
    files = [
        path for folder in FOLDERS for name in ("*.h", "*.cu", ".clang-tidy") for path in folder.rglob(name)
    ]
    texts = [(str(path), path.read_text()) for path in sorted([ROOT / ".clang-tidy", *files])]
    return repr((subprocess.check_output(["clang-tidy", "--version"]), FLAGS, texts)).encode()


def main() -> int:
    build = pathlib.Path(sys.argv[1])
    entries, shared, passed = entries_to_check(build), shared_inputs(), build / "tidy-passed"
    passed.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "compile_commands.json").write_text(json.dumps(entries))
        command = ["clang-tidy", "--quiet", "-p", folder, *(f"--extra-arg={flag}" for flag in FLAGS)]

        def passes(file: str) -> bool:
            own = [pathlib.Path(file).read_text(), *(e["command"] for e in entries if e["file"] == file)]
            stamp = passed / hashlib.sha256(shared + repr(own).encode()).hexdigest()
            if stamp.exists():
                return True
            done = subprocess.run([*command, file], capture_output=True, text=True)
            if done.returncode:
                print(done.stdout + done.stderr, end="", flush=True)
                return False
            stamp.touch()
            return True

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(passes, sorted({entry["file"] for entry in entries})))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
