"""`attnkit serve`: transformers' server, with attnkit enabled on each model that it loads.

That server accepts only attention that it knows, and has no hook for a loaded model. So two of its classes
are replaced while it runs.
"""

import argparse
import importlib.util
from typing import Any
from unittest import mock

import typer
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import EngineClient, ModelLoader
from transformers.utils import logging

import attnkit.hf

# The server imports these late, some only when it loads a model.
_NEEDED = ("accelerate", "fastapi", "openai", "pydantic", "uvicorn")
_LOGGER = logging.get_logger("transformers.cli.attnkit")  # so that --log-level applies


class RefusedModelError(ValueError):
    """`attnkit.hf.enable` does not take a model."""


class EnablingLoader(ModelLoader):
    """It is pickled into each model's own process, which thereby imports attnkit."""

    def __init__(self, device: str = "auto", attn_implementation: str | None = None, **others: Any) -> None:
        if attn_implementation is not None:
            raise ValueError(
                f"--attn-implementation is {attn_implementation}, but this command always uses attnkit: "
                "leave it out, or run `transformers serve`"
            )
        if device not in ("auto", "cpu"):
            raise ValueError(f"--device is {device}, but needs to be cpu")
        super().__init__(device="cpu", **others)

    def _load_model(self, model_id: str, *args: Any, **kwargs: Any) -> Any:
        model = super()._load_model(model_id, *args, **kwargs)
        try:
            attnkit.hf.enable(model)
        except ValueError as error:
            raise RefusedModelError(f"{model_id} cannot run on attnkit: {error}") from None
        _LOGGER.info(f"{model_id} runs on attnkit {attnkit.__version__} ({attnkit.isa()})")
        return model


class RefusalReportingClient(EngineClient):
    """An error leaves a model's process as a RuntimeError, of which a client learns only the status 500.

    A ValueError reaches it with its message.
    """

    @staticmethod
    def start_process(*args: Any, **kwargs: Any) -> Any:
        try:
            return EngineClient.start_process(*args, **kwargs)
        except RuntimeError as error:
            kind, _, message = str(error).partition(": ")
            if kind == RefusedModelError.__name__:
                raise RefusedModelError(message) from None
            raise


def run(arguments: argparse.Namespace) -> int:
    for name in _NEEDED:
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(name=name)
    # transformers' own entry point would first contact PyPI and the hub, even for a model in a folder.
    command = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    command.command(context_settings={"help_option_names": ["-h", "--help"]})(Serve)
    with mock.patch.multiple(model_manager, ModelLoader=EnablingLoader, EngineClient=RefusalReportingClient):
        command(arguments.server_arguments, prog_name="attnkit serve")
    return 0
