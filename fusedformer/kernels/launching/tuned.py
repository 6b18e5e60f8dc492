"""What `fusedformer tune` measured: one JSON file per card and Triton version."""

import ast
import functools
import hashlib
import importlib
import json
import logging
import os
import re
from pathlib import Path

from fusedformer.files import replacing
from fusedformer.kernels.launching import runtime
from fusedformer.kernels.launching.runtime import Gpu, Tile


def path_for(gpu: Gpu) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folder = Path(os.environ.get("FUSEDFORMER_TUNING_DIR") or cache / "fusedformer")
    name = f"{gpu.name} {gpu.arch} triton {importlib.import_module('triton').__version__}"
    return folder / (re.sub(r"[^\w.]+", "-", name) + ".json")


@functools.cache
def load(gpu: Gpu) -> dict[str, Tile]:
    """Returns the card's tiles by slot, which is a kernel's name and a shape class. Empty with no usable file."""
    path = path_for(gpu)
    try:
        return _parse(path.read_text())
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        logging.getLogger("fusedformer").warning(f"ignoring {path} ({error!r}); `fusedformer tune` writes a new one")
    return {}


def save(gpu: Gpu, tiles: dict[str, Tile]) -> None:
    path = path_for(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    fields = {slot: tile._asdict() for slot, tile in tiles.items()}
    with replacing(path) as draft:
        draft.write_text(json.dumps({"kernels": _source_digest(), "tiles": fields}, indent=1) + "\n")
    load.cache_clear()
    runtime.tile_generation += 1


def _parse(text: str) -> dict[str, Tile]:
    stored = json.loads(text)
    if stored["kernels"] != _source_digest():
        raise ValueError("it was measured on another version of the kernels")
    tiles = {slot: Tile(**fields) for slot, fields in stored["tiles"].items()}
    for slot, tile in tiles.items():
        sizes = tile.rows, tile.cols, tile.warps, tile.block_k or 1
        if any(size < 1 or size.bit_count() != 1 for size in sizes) or tile.stages not in range(1, 9):
            raise ValueError(f"{slot} has an impossible tile")
    return tiles


@functools.cache
def _source_digest() -> str:
    """Returns a digest of the kernels' code, whatever its comments and layout."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    code = "".join(ast.unparse(ast.parse(source.read_bytes())) for source in sources)
    return hashlib.sha256(code.encode()).hexdigest()[:16]
