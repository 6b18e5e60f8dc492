"""The `fusedformer` command."""

import functools
import os
import signal
from collections.abc import Callable

import typer

from fusedformer.cli.check import check
from fusedformer.cli.demo import demo
from fusedformer.cli.export import export
from fusedformer.cli.train import train
from fusedformer.cli.translate import translate
from fusedformer.cli.tryout import try_swap
from fusedformer.cli.tune import tune

app = typer.Typer(
    help="Fused Transformer kernels for PyTorch.",
    epilog="Set FUSEDFORMER_TRACEBACK=1 to see where an error came from.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_EXTRAS = dict.fromkeys(["matplotlib", "regex", "sacrebleu", "sentencepiece", "sentencex"], "train")
_EXTRAS |= {"transformers": "hf", "ctranslate2": "ctranslate2"}


def _register(command: Callable[..., None], name: str | None = None) -> None:
    """Bad input, a file that cannot be used or a missing extra ends a command with one line, not a traceback."""

    @functools.wraps(command)
    def run(**options: object) -> None:
        try:
            command(**options)
        except BrokenPipeError:  # the reader has all that it wants, as under `| head`
            raise typer.Exit(128 + signal.SIGPIPE) from None
        except (ValueError, OSError, ImportError, MemoryError) as error:
            if os.environ.get("FUSEDFORMER_TRACEBACK"):
                raise
            typer.echo(f"error: {_describe(error)}", err=True)
            raise typer.Exit(1) from None

    app.command(name)(run)


def _describe(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and (package := str(error.name).partition(".")[0]) in _EXTRAS:
        return f"this needs {package}: in fusedformer's folder, pip install '.[{_EXTRAS[package]}]'"
    if isinstance(error, ModuleNotFoundError) and error.name == "peft":
        return "this needs peft: pip install peft"
    return str(error) or type(error).__name__


_register(try_swap, "try")
_register(demo)
_register(check)
_register(tune)
_register(train)
_register(translate)
_register(export)
