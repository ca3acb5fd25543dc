"""Every command line that the release accepted is still accepted, and its JSON keeps its keys."""

import argparse
import json
import pathlib

import pytest
from commands import broken_flags, describe_flags, json_keys, names_offered, the_parser

RELEASED = json.loads(pathlib.Path(__file__).with_name("commands.json").read_text())


def test_the_released_flags_keep_their_choices_and_defaults():
    assert broken_flags(RELEASED["flags"], dict(describe_flags(the_parser()))) == []


@pytest.mark.parametrize("command", RELEASED["names"])
def test_workloads_and_baselines_keep_their_names(command):
    assert {*RELEASED["names"][command]} <= {*names_offered(command)}


@pytest.mark.parametrize("command", RELEASED["json"])
def test_the_json_keeps_its_keys(command):
    assert {*RELEASED["json"][command]} <= {*json_keys(command)}


DTYPE = {"choices": ["float16", "float32"], "default": "float32"}


def flags_of(**flags):
    parser = argparse.ArgumentParser()
    bench = parser.add_subparsers().add_parser("bench")
    for name, traits in flags.items():
        bench.add_argument(f"--{name}", **traits)
    return dict(describe_flags(parser))


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ({"type": DTYPE}, "--dtype is gone"),
        ({"dtype": DTYPE | {"default": "float16"}}, "--dtype has changed its default"),
        ({"dtype": DTYPE | {"nargs": 2}}, "--dtype has changed its values"),
        ({"dtype": DTYPE | {"choices": ["float32"]}}, "--dtype has lost a choice"),
        ({"dtype": DTYPE, "device": {"required": True}}, "--device is now required"),
        ({"dtype": DTYPE | {"choices": ["float8", *DTYPE["choices"]]}, "device": {}}, None),
    ],
)
def test_a_changed_flag_is_rejected_and_an_addition_passes(flags, finding):
    wanted = [f"attnkit bench {finding}"] if finding else []
    assert broken_flags(flags_of(dtype=DTYPE), flags_of(**flags)) == wanted
