"""``python -m attnkit.ascend script.py``: runs a program that was written for an NPU on this CPU."""

import argparse
import os
import runpy
import sys

from attnkit import ascend


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m attnkit.ascend", description="Runs an NPU program on the CPU."
    )
    parser.add_argument("--profile", choices=["910B", "310P", "910A", "any"], default="910B", help="the chip")
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")
    options = parser.parse_args()
    if not options.is_module and not os.path.exists(options.program):
        parser.error(f"there is no file {options.program}")
    ascend.set_profile(options.profile)
    if not ascend.emulate_npu():
        print("attnkit: torch_npu is installed, so the program uses that, and not attnkit", file=sys.stderr)
    sys.argv = [options.program, *options.arguments]
    if options.is_module:
        runpy.run_module(options.program, run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(options.program))
        runpy.run_path(options.program, run_name="__main__")


if __name__ == "__main__":
    main()
