"""What the commands share: their common options, and errors as one message."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch._dynamo.exc import TorchDynamoException

from gan.system.console import plain_console
from gan.system.errors import Interrupted, UserError
from gan.system.runtime import STANDARD_EXTRACTOR

RunArgument = Annotated[Path, typer.Argument(help="A run folder of gan.train.", show_default=False)]
Device = Annotated[str, typer.Option(help="auto (the GPU if there is one), cpu, cuda or cuda:N.")]
DataRoot = Annotated[
    Path | None,
    typer.Option(
        help="Where MNIST, CIFAR and STL-10 are, or are downloaded to.",
        show_default="the run's own, else ~/.cache/bures-ops",
    ),
]
Amp = Annotated[bool, typer.Option("--amp", help="Run the networks in bfloat16.")]
Compile = Annotated[bool, typer.Option("--compile", help="Run the networks through torch.compile.")]
Samples = Annotated[int | None, typer.Option(help="How many samples to score.", show_default="the preset's")]
ExtractorName = Annotated[
    str | None,
    typer.Option(
        help="The network that scores colour images: the standard Inception, whose scores are FID and IS, "
        "or a timm model such as timm/resnet18.a1_in1k.",
        show_default=f"the run's own, else {STANDARD_EXTRACTOR}",
    ),
]
ExtractorWeights = Annotated[
    Path | None,
    typer.Option(exists=True, dir_okay=False, help="The extractor's weights, in place of a download."),
]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def command(function: Callable[..., None]) -> typer.Typer:
    """A one-command app, in which a failure that the user can fix prints no traceback."""

    @functools.wraps(function)
    def guarded(**options: Any) -> None:
        try:
            function(**options)
        except (UserError, OSError, torch.OutOfMemoryError, TorchDynamoException) as error:
            message = str(error) if isinstance(error, Interrupted) else f"Error: {error}"
            plain_console(stderr=True).print(message, style="red", soft_wrap=True)
            raise typer.Exit(getattr(error, "exit_code", 1)) from None

    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command(context_settings={"help_option_names": ["-h", "--help"]})(guarded)
    return app
