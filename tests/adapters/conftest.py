import pytest

from fusedformer.adapters.gating import this_thread
from fusedformer.adapters.unpadding.layers import PackedLayer
from fusedformer.log import log_once


@pytest.fixture(autouse=True)
def nothing_logged_yet():
    log_once.cache_clear()


@pytest.fixture
def packed_layers(monkeypatch):
    """A list that gains the number of tokens of each layer that runs unpadded."""
    counts, run = [], PackedLayer.run

    def counting(self, module, x, arguments):
        turn = arguments.get("fusedformer_turn")
        if turn is not None and not this_thread.is_comparing:
            counts.append(len(turn.stack.packing.tokens.places))
        return run(self, module, x, arguments)

    monkeypatch.setattr(PackedLayer, "run", counting)
    return counts
