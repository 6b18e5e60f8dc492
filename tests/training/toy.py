"""A pair of toy languages that translate word for word, and the commands, run in this process."""

import dataclasses
import random
from unittest import mock

import safetensors.torch
import torch
from typer.testing import CliRunner

from fusedformer.cli import app
from fusedformer.training.trainer.checkpoint import RunFolder
from fusedformer.training.trainer.recipe import PRESETS

WORDS = {
    "red": "rot",
    "green": "grün",
    "dog": "Hund",
    "bird": "Vögel",
    "runs": "läuft",
    "big": "groß",
    "café": "Café",
    "tree": "Baum",
    "door": "Tür",
    "old": "alt",
}
MICRO = dataclasses.replace(
    PRESETS["tiny"], d_model=32, num_heads=2, num_layers=1, d_ff=64, batch_tokens=100, warmup_steps=4, max_steps=6
)


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.sample(list(WORDS), generator.randint(1, 6))) for _ in range(count)]


def translated(lines):
    return [" ".join(WORDS[word] for word in line.split()) for line in lines]


def write(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def write_pair(stem, lines):
    return write(stem.with_suffix(".en"), lines), write(stem.with_suffix(".de"), translated(lines))


def command(*arguments, input=None, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def train_arguments(files, out, *flags, valid=None, **options):
    options = dict(zip(("source", "target"), files, strict=False), out=out) | options
    if valid:
        options |= {"valid_source": valid[0], "valid_target": valid[1]}
    return ["train", *flags, *(f"--{name.replace('_', '-')}={value}" for name, value in options.items())]


def train(files, out, *flags, status=0, **options):
    """Trains a model far smaller than the tiny preset, and returns what the command said."""
    with mock.patch.dict(PRESETS, tiny=MICRO):
        return command(*train_arguments(files, out, *flags, **options), status=status).stderr


def history(out, name="loss"):
    return [(record["step"], record[name]) for record in RunFolder(out).read_metrics() if name in record]


def checkpoint(out):
    return safetensors.torch.load(RunFolder(out).checkpoint.read_bytes())


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_run(out, expected):
    for name in ("loss", "bleu"):
        assert history(out, name) == history(expected, name)
    torch.testing.assert_close(checkpoint(out), checkpoint(expected), rtol=0, atol=0)
    assert files_in(out).keys() == files_in(expected).keys()
    for path in expected.glob("*/model.safetensors"):
        ours, theirs = (safetensors.torch.load_file(file) for file in (out / path.relative_to(expected), path))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
