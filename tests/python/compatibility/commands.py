"""Describes the `attnkit` command as `python -m attnkit` shows it, and finds what it no longer offers.

At a release, `python commands.py > commands.json` records what it offers.
"""

import argparse
import contextlib
import io
import json
import re
import runpy
import sys
from unittest import mock

SMALL_BENCH = "bench decode-gqa --quick --batch 1 --length 16 --peers none --json"


def run(command):
    """Gives the exit status, the output and the error output."""
    with (
        mock.patch.object(sys, "argv", ["attnkit", *command.split()]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(io.StringIO()) as errors,
    ):
        try:
            runpy.run_module("attnkit", run_name="__main__")
        except SystemExit as stop:
            return stop.code, output.getvalue(), errors.getvalue()
    raise AssertionError("the command gave no exit status")


def the_parser():
    with mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    ) as parse:
        run("")
    return parse.call_args.args[0]


def describe_flags(parser, command="attnkit"):
    """Yields each sub-command, flag and positional argument, with what a command line can rely on."""
    yield command, {}
    positions = 0
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for name, child in action.choices.items():
                yield from describe_flags(child, f"{command} {name}")
            continue
        traits = {"values": 1 if action.nargs is None else action.nargs, "default": action.default}
        if action.choices:
            traits["choices"] = list(action.choices)
        # Some versions of argparse call a positional that takes any number of values required.
        if action.required and action.nargs != "*":
            traits["required"] = True
        positions += not action.option_strings
        for flag in action.option_strings or [f"<argument {positions}>"]:
            if action.dest != "help":
                yield f"{command} {flag}", traits


def broken_flags(released, current):
    found = []
    for flag, was in released.items():
        if (now := current.get(flag)) is None:
            found.append(f"{flag} is gone")
            continue
        found += [f"{flag} has changed its {n}" for n in ("values", "default") if was.get(n) != now.get(n)]
        if "choices" in now and not ("choices" in was and {*was["choices"]} <= {*now["choices"]}):
            found.append(f"{flag} has lost a choice")
    for flag, now in current.items():
        is_in_a_released_command = re.sub(r" (-|<).*", "", flag) in released
        if is_in_a_released_command and "required" in now and "required" not in released.get(flag, {}):
            found.append(f"{flag} is now required")
    return found


def names_offered(command):
    """The list of valid names with which the command refuses an unknown one."""
    status, _, errors = run(command)
    assert status == 2, errors
    return re.split(", ?", max(re.findall(r"[\w.-]+(?:, ?[\w.-]+)+", errors), key=len))


def json_keys(command):
    """Of the output and of the objects in it. A plan's `fields` are its planner's own, and may change."""
    status, output, errors = run(command)
    assert status == 0, errors
    keys = []
    for key, value in json.loads(output).items():
        inner = value[0] if isinstance(value, list) and value else value
        keys += [f"{key}.{name}" for name in inner] if isinstance(inner, dict) and key != "fields" else [key]
    return keys


def describe_command():
    flags = dict(describe_flags(the_parser()))
    plans = [name.removeprefix("attnkit ") for name in flags if re.fullmatch(r"attnkit plan \w+", name)]
    printing_json = [SMALL_BENCH, *(f"{plan} --json" for plan in plans)]
    printing_json += [f"{plan} --json --platform 910B" for plan in plans]
    return {
        "flags": flags,
        "names": {command: names_offered(command) for command in ("bench ?", "bench --peers ?")},
        "json": {command: json_keys(command) for command in printing_json if run(command)[0] == 0},
    }


if __name__ == "__main__":
    sections = (
        f' "{section}": {{\n' + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in entries.items()) + "\n }"
        for section, entries in describe_command().items()
    )
    print("{\n" + ",\n".join(sections) + "\n}")
