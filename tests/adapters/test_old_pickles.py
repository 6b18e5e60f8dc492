"""Whole models that version 0.2.0 swapped and pickled still load. Between them they name each of its classes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusedformer as ff
from tests.helpers import DEVICE

FIXTURE = Path(__file__).parent / "swapped_by_0.2.0.pt"


@pytest.fixture(scope="module")
def models():
    """By name: the model, its inputs, and the first of its outputs."""
    return torch.load(FIXTURE, DEVICE, weights_only=False)


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "torch.nn", "ff.nn", "split layer"])
def test_it_gives_its_result_and_can_be_swapped_and_restored(name, models):
    model, inputs, expected = models[name]
    if name == "llama":  # its stock attention gains attributes from one release of transformers to the next
        loaded, model = model, type(model)(model.config).to(DEVICE).eval()
        model.load_state_dict(loaded.state_dict())
    for change in (lambda model: None, ff.swap, ff.restore):
        change(model)
        output = model(**inputs)
        torch.testing.assert_close(output if torch.is_tensor(output) else output[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_it_loads_in_a_process_that_has_not_imported_the_package():
    script = "import sys, torch; torch.load(sys.argv[1], weights_only=False)"
    subprocess.run([sys.executable, "-c", script, FIXTURE], check=True)
