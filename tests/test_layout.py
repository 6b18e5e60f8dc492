import ast
import subprocess
import sys
from pathlib import Path

import pytest

import fusedformer as ff

PACKAGE = Path(ff.__file__).parent
OPS = {"ops", "kernels"}
PLUMBING = {"files", "graphs", "log", "timing", "_torch_compat"}  # for every part; they import no part
MAY_IMPORT = {
    "files": set(),
    "graphs": set(),
    "timing": set(),
    "log": set(),
    "kernels": set(),
    "reference": set(),
    "ops": {"kernels"},
    "optim": OPS,
    "testing": OPS,
    "adapters": {"ops", "load_swapped_module"},  # pickles name that function, so it lies where it will never move
    "transformer": {"ops"},
    "nn": {"adapters"},
    "hf": {"adapters", "optim"},
    "training": {"ops", "transformer", "optim"},
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way(part):
    files = [*PACKAGE.glob(f"{part}/**/*.py"), *PACKAGE.glob(f"{part}.py")]
    assert files
    for path in files:
        ours = {(name + ".").split(".")[1] for name in imported_by(path) if name.split(".")[0] == "fusedformer"}
        assert ours <= MAY_IMPORT[part] | PLUMBING | {part}, path


def test_the_export_does_not_import_the_translator():
    for path in PACKAGE.glob("training/export/*.py"):
        assert not any(name.startswith("fusedformer.training.translator") for name in imported_by(path)), path


def test_importing_the_package_loads_nothing_heavy():
    script = """
import sys, torch
before = set(sys.modules)
import fusedformer
heavy = {"triton", "transformers", "torch._dynamo", "sympy", "rich", "typer", "sentencepiece", "matplotlib"}
assert not heavy & (sys.modules.keys() - before), heavy & sys.modules.keys()
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


def test_every_public_name_exists():
    assert all(getattr(ff, name) for name in ff.__all__)
