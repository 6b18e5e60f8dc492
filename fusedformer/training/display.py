"""Progress, on standard error."""

import contextlib

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


class _Console(Console):
    def on_broken_pipe(self) -> None:
        self.quiet = True


class Display(Progress):
    """Lines that stay and, on a terminal, a bar below them. Work goes on, and is saved, if nobody is left to watch."""

    def __init__(self, quiet: bool = False, bar: bool = True) -> None:
        console = _Console(stderr=True, quiet=quiet)
        super().__init__(
            BarColumn(None),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
            disable=not (bar and console.is_terminal),
        )
        self._bar = self.add_task("", total=1)

    def say(self, line: str) -> None:
        with contextlib.suppress(OSError):
            self.console.out(line, highlight=False)

    def show(self, fraction_done: float, status: str) -> None:
        self.update(self._bar, completed=fraction_done, description=status)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self.live.stop()
