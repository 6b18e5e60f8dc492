"""Why a part keeps its stock code. The report and the log print the same reason."""

import contextlib
from collections.abc import Iterator

from torch import nn

from fusedformer.log import log_once
from fusedformer.ops.support.library import run_at_trace_time


class Refusal(Exception):
    """Its one argument is the reason, such as "its code uses clamp"."""


@contextlib.contextmanager
def refusing_surprises() -> Iterator[None]:
    """Around the reading of other people's code. What that did not foresee must not end their run."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"we could not read its code ({type(error).__name__}: {error})") from None


def log_refusal(module: nn.Module, reason: str) -> None:
    """Say, once for each class and reason, that something which the report called fused is running its stock code."""
    _log(type(module).__name__, reason)


@run_at_trace_time
def _log(name: str, reason: str) -> None:
    log_once(f"swap: {name} falls back to its stock code, because {reason}")
