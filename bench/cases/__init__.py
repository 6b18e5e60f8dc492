"""One module per topic. Each has `cases(setting)`, which yields its cases and allocates nothing large."""

import importlib
import pkgutil
from collections.abc import Iterator

from bench.case import Case, Setting


def all_cases(setting: Setting) -> Iterator[Case]:
    for topic in pkgutil.iter_modules(__path__):
        yield from importlib.import_module(f"{__name__}.{topic.name}").cases(setting)
