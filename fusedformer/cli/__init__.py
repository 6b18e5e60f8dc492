"""The `fusedformer` command."""

import functools
from collections.abc import Callable
from typing import Any

import typer

from fusedformer.cli.check import check
from fusedformer.cli.demo import demo
from fusedformer.cli.export import export
from fusedformer.cli.train import train
from fusedformer.cli.translate import translate
from fusedformer.cli.tune import tune

app = typer.Typer(
    help="Fused Transformer kernels for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _register(command: Callable[..., None]) -> None:
    """Bad input, a file that cannot be used or a missing extra ends a command with one line, not a traceback."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except (ValueError, OSError, ImportError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from None

    app.command()(run)


_register(demo)
_register(check)
_register(tune)
_register(train)
_register(translate)
_register(export)
