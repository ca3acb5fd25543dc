"""The `attnkit` command."""

import argparse
import functools
import importlib
import pathlib
from collections.abc import Sequence
from typing import Any

import attnkit
from attnkit import _core
from attnkit._arrays import HAVE_TORCH
from attnkit._kv_formats import KV_FORMATS
from attnkit._tools.plan import command as plan_command
from attnkit._tools.plan.operators import OPERATORS

_DTYPES = ["bfloat16", "float16", "float32"]
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def counts(text: str) -> list[int]:
    return list(map(count, text.split(",")))


def _info(arguments: argparse.Namespace) -> int:
    threads, torch_version = 0, "not installed"
    if HAVE_TORCH:
        import torch

        threads, torch_version = torch.get_num_threads(), torch.__version__
    print(f"version: {attnkit.__version__}")
    print(f"instruction set: {attnkit.isa()} (this CPU has {', '.join(_core.supported_isas())})")
    print(f"threads: {_core.threads(threads)}")
    print(f"back ends: cpu{', cuda' if _core.has_cuda() else ''}")
    print(f"torch: {torch_version}")
    return 0


def _run_with_extra(module: str, extra: str, arguments: argparse.Namespace) -> int:
    try:
        return int(importlib.import_module(f"attnkit._tools.{module}").run(arguments))
    except ModuleNotFoundError as error:
        raise ValueError(f"it needs {error.name}: pip install 'attnkit[{extra}]'") from None


def _add_bench(bench: argparse.ArgumentParser) -> None:
    bench.set_defaults(run=functools.partial(_run_with_extra, "bench.command", "bench"))
    bench.add_argument(
        "filter",
        nargs="*",
        help="workloads, by name or part of one (default: all but those that take minutes)",
    )
    bench.add_argument("--list", action="store_true", help="name the workloads and their sizes, and run none")
    bench.add_argument("--quick", action="store_true", help="fewer rounds, and none of the slow workloads")
    bench.add_argument(
        "--sweep", action="store_true", help="also neighbouring shapes and dtypes, to find cliffs"
    )
    bench.add_argument(
        "--peers",
        metavar="A,B",
        help="none, or some of onnxruntime,openvino,zentorch,torch.compile, "
        "or on a GPU of torch.flash,torch.cudnn,torch.compile "
        "(default: those installed, but none with --quick or --sweep)",
    )
    bench.add_argument(
        "--cores",
        type=counts,
        metavar="N,N",
        help="instead, show how well single requests use this many cores, such as 16,64: "
        "an estimate on any machine, and a measurement where it has them",
    )
    bench.add_argument(
        "--plot", type=pathlib.Path, metavar="FILE", help="also draw a chart: .svg, .png or .pdf"
    )
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    bench.add_argument("--threads", type=count, help="default: PyTorch's")
    bench.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    shape = bench.add_argument_group(
        "your own shape",
        "Changes the chosen workloads, by default decode-gqa. A size that none of them has is refused.",
    )
    shape.add_argument("--dtype", choices=_DTYPES)
    for name in "batch", "heads", "kv-heads", "head-size", "length", "queries", "page-size":
        shape.add_argument(f"--{name}", type=count, metavar="N")


def _add_bench_model(bench: argparse.ArgumentParser) -> None:
    bench.set_defaults(run=functools.partial(_run_with_extra, "bench.model", "hf"))
    bench.add_argument("model", nargs="?", default=_MODEL, help=f"a hub name or a folder (default: {_MODEL})")
    sizes: dict[str, Any] = {"type": count, "metavar": "N"}
    bench.add_argument(
        "--lengths", nargs="+", **sizes, help="of the prompts (default: 512 to the model's limit)"
    )
    bench.add_argument("--batches", nargs="+", **sizes, default=[1, 4, 16], help="default: 1 4 16")
    bench.add_argument("--new-tokens", **sizes, default=32, help="default: 32")
    bench.add_argument("--dtype", choices=_DTYPES, default="float32", help="default: float32")
    cache = bench.add_mutually_exclusive_group()
    cache.add_argument(
        "--kv-dtype",
        nargs="+",
        choices=list(KV_FORMATS),
        metavar="FORMAT",
        help=f"of attnkit's cache, or of its keys and then its values: {', '.join(KV_FORMATS)}",
    )
    cache.add_argument("--int8-cache", action="store_true", help="the same as --kv-dtype int8")
    bench.add_argument(
        "--continuous", action="store_true", help="time generate_batch, on prompts of up to each length"
    )
    bench.add_argument("--json", action="store_true", help="print JSON in place of the table")
    bench.add_argument("--threads", **sizes, help="default: PyTorch's")


def _add_plan(plan: argparse.ArgumentParser) -> None:
    plan.set_defaults(run=plan_command.run)
    operators = plan.add_subparsers(dest="operator", required=True)
    for name, operator in OPERATORS.items():
        flags = operators.add_parser(name, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
        flags.add_argument("--platform", default="cpu", help="cpu, 910B, 950, or VECTOR,CUBE,UB_BYTES")
        flags.add_argument("--threads", type=count, help="for the CPU, in place of its own number")
        flags.add_argument("--json", action="store_true", help="print JSON in place of the table")
        flags.add_argument("--dtype", choices=_DTYPES, default="float16", help="of the activations")
        if operator.layouts:
            flags.add_argument("--layout", choices=operator.layouts, default=operator.layouts[0], help=" ")
        for size, default in operator.sizes.items():
            flags.add_argument(
                f"--{size.replace('_', '-')}", type=count, default=default, metavar="N", help=" "
            )


def _add_serve(serve: argparse.ArgumentParser) -> None:
    serve.set_defaults(run=functools.partial(_run_with_extra, "serve", "serve"))
    serve.add_argument("server_arguments", nargs=argparse.REMAINDER)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="attnkit", description=attnkit.__doc__)
    parser.add_argument("--version", action="version", version=attnkit.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="version, instruction set, threads, back ends").set_defaults(run=_info)
    _add_bench(commands.add_parser("bench", help="check and time the operators beside other libraries"))
    _add_bench_model(commands.add_parser("bench-model", help="time a transformers model, stock and enabled"))
    _add_plan(commands.add_parser("plan", help="show how this CPU or an Ascend chip splits a call"))
    # No argument starts with NUL, so every flag, --help too, is left to transformers.
    passing_on: dict[str, Any] = {"prefix_chars": "\0", "add_help": False}
    _add_serve(commands.add_parser("serve", help="run `transformers serve` on attnkit", **passing_on))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (ModuleNotFoundError, ValueError) as error:
        parser.exit(2, f"attnkit {arguments.command}: {error}\n")
