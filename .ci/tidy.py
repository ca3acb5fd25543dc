"""Runs clang-tidy on the project's files in a build folder's compilation database."""

import json
import os
import pathlib
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

# The commands are GCC's.
FLAGS = ["-Wno-unknown-warning-option", "-Wno-unused-command-line-argument"]
# The analyser's own limit is 225000, at which it takes longer than all the other checks together.
NODES = os.environ.get("ATTNKIT_ANALYSER_NODES", "15000")
FLAGS += ["-Xclang", "-analyzer-config", "-Xclang", f"max-nodes={NODES}"]


def main() -> int:
    root = pathlib.Path.cwd()
    folders = [root / name for name in ("examples", "python", "src", "tests")]
    database = json.loads(pathlib.Path(sys.argv[1], "compile_commands.json").read_text())
    own = [e for e in database if any(pathlib.Path(e["file"]).is_relative_to(folder) for folder in folders)]
    # A kernel is checked once, as built for its last instruction set, which has the most code. One of
    # them is checked for every set and stand-in, to cover each one's own header.
    own = [
        e for e in own if "amx_stand_in.dir" not in e["command"] or e["file"].endswith("/formats/rows.cpp")
    ]
    entries = {
        e["command"] if e["file"].endswith("/formats/rows.cpp") else e["file"]: e for e in own
    }.values()
    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "compile_commands.json").write_text(json.dumps(list(entries)))
        command = ["clang-tidy", "--quiet", "-p", folder, *(f"--extra-arg={flag}" for flag in FLAGS)]

        def passes(file: str) -> bool:
            done = subprocess.run([*command, file], capture_output=True, text=True)
            print(done.stdout + done.stderr if done.returncode else "", end="")
            return done.returncode == 0

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            results = list(pool.map(passes, sorted({entry["file"] for entry in entries})))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
