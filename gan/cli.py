"""What the commands share: their common options, and errors as one message."""

import inspect
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Option

from gan.kinds.base import Kind
from gan.system.console import plain_console
from gan.system.errors import Interrupted, UserError
from gan.system.runtime import STANDARD_EXTRACTOR

NETWORK = "The package.module:Class of a run with its own network, to import; STORED=NEW if it has moved."

RunArgument = Annotated[
    Path,
    typer.Argument(help="A run folder of gan.train, or one of its checkpoint files.", show_default=False),
]
Device = Annotated[str, Option(help="auto (the GPU if there is one), cpu, cuda or cuda:N.")]
DataRoot = Annotated[
    Path | None,
    Option(
        help="Where MNIST, CIFAR and STL-10 are, or are downloaded to.",
        show_default="the run's own, else ~/.cache/bures-ops",
    ),
]
Amp = Annotated[bool, Option("--amp", help="Run the networks in bfloat16.")]
Compile = Annotated[bool, Option("--compile", help="Run the networks through torch.compile.")]
Samples = Annotated[int | None, Option(help="How many samples to score.", show_default="the preset's")]
ExtractorName = Annotated[
    str | None,
    Option(
        help="The network that scores images: the standard Inception, whose scores are FID and IS, "
        "or a timm model such as timm/resnet18.a1_in1k.",
        show_default=f"the run's own, else {STANDARD_EXTRACTOR}",
    ),
]
ExtractorWeights = Annotated[
    Path | None,
    Option(exists=True, dir_okay=False, help="The extractor's weights, in place of a download."),
]
Network = Annotated[str | None, Option(help=NETWORK)]
ArrayName = Annotated[
    str | None,
    Option(metavar="NAME", help="Which array of an .npz or .pt to take.", show_default="the plain one"),
]
PixelRange = Annotated[
    tuple[float, float] | None,
    Option(metavar="LOW HIGH", help="The values of black and white in your images.", show_default="by type"),
]
FourthChannel = Annotated[
    str | None,
    Option(metavar="alpha|drop", help="What to do with an array's fourth channel, unless it is opaque."),
]
Header = Annotated[
    bool | None, Option(help="Whether the first row of a .csv is names.", show_default="if it is text")
]


def given(**options: Any) -> dict[str, Any]:
    """The options that the user set."""
    return {name: value for name, value in options.items() if value is not None}


def require_extractor_applies(kind: Kind, extractor: str | None, weights: Path | None) -> None:
    if (extractor or weights) and not kind.takes_extractor:
        raise UserError(f"--extractor does not apply to {kind.config.data}, which is scored without one.")


def command(function: Callable[..., None], more: Sequence[inspect.Parameter] = ()) -> typer.Typer:
    """A one-command app, in which a failure that the user can fix prints no traceback.

    `more` are further options, which `function` takes as keywords.
    """

    def guarded(**options: Any) -> None:
        try:
            function(**options)
        except Exception as error:
            if (message := _explained(error, options)) is None:
                raise
            plain_console(stderr=True).print(message, style="red", soft_wrap=True)
            raise typer.Exit(getattr(error, "exit_code", 1)) from None

    named = [p for p in inspect.signature(function).parameters.values() if p.kind != p.VAR_KEYWORD]
    guarded.__signature__ = inspect.Signature([*named, *more])  # type: ignore[attr-defined]
    guarded.__name__, guarded.__doc__ = function.__name__, function.__doc__
    # Rich's help would cut the longer flags' names short on an 80-column terminal.
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(context_settings={"help_option_names": ["-h", "--help"]})(guarded)
    return app


def _explained(error: Exception, options: dict[str, Any]) -> str | None:
    if isinstance(error, Interrupted):
        return str(error)
    if isinstance(error, OSError) and error.filename and error.strerror:
        return f"Error: {error.filename}: {error.strerror}."
    if isinstance(error, UserError | OSError):
        return f"Error: {error}"
    # On a CPU, torch has no class of its own for this.
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(
        r"can't allocate memory|not enough memory|bad_alloc", str(error)
    ):
        advice = " Lower --batch-size, or an image run's --image-size." * (options.get("resume") is False)
        return f"Error: out of memory.{advice} ({str(error) or type(error).__name__})"
    if isinstance(error, RuntimeError) and options.get("compile"):
        return f"Error: {error}\nThis was with --compile. Try without it."
    return None
