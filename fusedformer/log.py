"""The package's log lines."""

import functools
import logging


@functools.cache
def log_once(message: str) -> None:
    logging.getLogger("fusedformer").warning(message)
