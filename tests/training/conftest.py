import pytest

from tests.training import toy


@pytest.fixture
def files(tmp_path):
    """An epoch of these takes about three steps."""
    return toy.write_pair(tmp_path / "train", toy.sentences(50))


@pytest.fixture
def valid(tmp_path):
    return toy.write_pair(tmp_path / "valid", toy.sentences(5, seed=1))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing would be most of a short run's time."""
    monkeypatch.setattr("fusedformer.training.trainer.loop.plot_metrics", lambda records, path: None)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A run that has learnt the toy languages."""
    folder = tmp_path_factory.mktemp("trained")
    files = toy.write_pair(folder / "train", toy.sentences(2000))
    valid = toy.write_pair(folder / "valid", toy.sentences(50, seed=1))
    settings = {"batch_tokens": 300, "dropout": 0, "warmup_steps": 50, "learning_rate": 0.01, "precision": "fp32"}
    toy.train(files, folder / "run", valid=valid, max_steps=600, save_every=200, **settings)
    return folder / "run"
