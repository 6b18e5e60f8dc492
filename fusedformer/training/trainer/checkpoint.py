"""A run's folder, and the state that it resumes from: one safetensors file with a JSON description in its header."""

import contextlib
import copy
import dataclasses
import fcntl
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.files import replacing
from fusedformer.optim import AdamW
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.training.trainer.data import Position
from fusedformer.training.trainer.recipe import Recipe
from fusedformer.transformer.model import Transformer

Record = dict[str, float]  # a line of metrics.jsonl

FORMAT_VERSION = 2
_MOMENTS = ("exp_avg", "exp_avg_sq")
_AVERAGE_POWER = 15  # step t counts as t ** 15, which puts four fifths of the weight on the last tenth of a run


class State:
    """All that a run resumes from. The random state is not stored: each step seeds itself from its number."""

    def __init__(self, recipe: Recipe, vocabulary: Vocabulary, device: torch.device) -> None:
        self.recipe = recipe
        self.vocabulary = vocabulary
        self.step = 0
        self.position = Position()
        self.best_bleu: float | None = None
        self.corpus_fingerprint: str | None = None
        torch.manual_seed(recipe.seed)
        self.model = Transformer(recipe.config(len(vocabulary))).to(device)
        self.average = copy.deepcopy(self.model).requires_grad_(False).eval()
        self.optimizer = AdamW(self.model.parameters(), betas=(0.9, 0.98), weight_decay=0.01, max_grad_norm=1.0)
        self._weights: list[Tensor] = [weight.detach() for weight in self.model.parameters()]
        self._averages: list[Tensor] = list(self.average.parameters())

    def update_average(self) -> None:
        """Like the mean of the last checkpoints, but with one copy, and right wherever the run stops."""
        _torch_compat.lerp_each(self._averages, self._weights, (_AVERAGE_POWER + 1) / (_AVERAGE_POWER + self.step))

    def is_finite(self) -> bool:
        return all(tensor.isfinite().all() for tensor in self._tensors().values())

    def _tensors(self) -> dict[str, Tensor]:
        """Returns all that is saved, by its name in the file. It shares memory with the models and the optimiser."""
        tensors = self.model.state_dict(prefix="model/") | self.average.state_dict(prefix="average/")
        for name, weight in self.model.named_parameters():
            if moments := self.optimizer.state.get(weight):
                tensors |= {f"{moment}/{name}": moments[moment] for moment in _MOMENTS}
        return tensors

    def save(self, path: Path) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "recipe": dataclasses.asdict(self.recipe),
            "step": self.step,
            "position": self.position._asdict(),
            "best_bleu": self.best_bleu,
            "corpus_fingerprint": self.corpus_fingerprint,
        }
        tensors = {name: tensor.cpu() for name, tensor in self._tensors().items()}
        tensors["vocabulary"] = torch.tensor(np.frombuffer(self.vocabulary.serialized, np.uint8))
        with replacing(path) as partial:
            partial.write_bytes(safetensors.torch.save(tensors, {"training": json.dumps(description)}))

    @classmethod
    def load(cls, path: Path, recipe: Recipe, device: torch.device) -> "State":
        """`recipe` is the stored one, with the user's changes."""
        with _opened(path) as (file, description):
            state = cls(recipe, Vocabulary(file.get_tensor("vocabulary").numpy().tobytes()), device)
            state.step = description["step"]
            state.position = Position(**description["position"])
            state.best_bleu = description["best_bleu"]
            state.corpus_fingerprint = description["corpus_fingerprint"]
            if state.step:
                state._make_room_for_moments()
            for name, tensor in state._tensors().items():
                tensor.copy_(file.get_tensor(name))
        return state

    def _make_room_for_moments(self) -> None:
        for weight in self.model.parameters():
            moments = {moment: torch.empty_like(weight) for moment in _MOMENTS}
            self.optimizer.state[weight] = moments | {"step": weight.new_full((), self.step)}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[safetensors.safe_open, dict[str, Any]]]:
    """Yields a checkpoint's tensors and its description."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["training"])
            if description["format_version"] > FORMAT_VERSION:
                raise ValueError(
                    f"{path} has format version {description['format_version']}, newer than this release's "
                    f"{FORMAT_VERSION}; upgrade fusedformer"
                )
            yield file, description
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is truncated or is not a training checkpoint ({error})") from None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.metrics = path / "metrics.jsonl"
        self.plot = path / "loss.png"
        self.best = path / "best"
        self.average = path / "average"
        self.last = path / "last"
        self._models = self.best, self.average, self.last

    @contextlib.contextmanager
    def claimed(self, resume: bool) -> Iterator[bool]:
        """Keeps other runs out, and yields whether there is training to go on from. The lock ends with the process."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / ".lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FileExistsError(f"another run is training in {self.path} now; choose another --out") from None
            trained = self._holds_training()
            if trained and not resume:
                raise FileExistsError(
                    f"{self.path} holds another run; continue it with --resume, or choose another --out"
                )
            for folder in (self.path, *self._models):  # with the lock, these can only be a killed run's
                for partial in filter(Path.is_file, folder.glob(".*.partial")):  # a folder is an export's
                    partial.unlink()
            yield trained

    def _holds_training(self) -> bool:
        """A run that died before its first save has left nothing to lose."""
        if self.checkpoint.exists():
            with _opened(self.checkpoint) as (_, description):
                return description["step"] > 0 or any(path.exists() for path in self._models)
        for path in (self.metrics, self.plot, *self._models):
            if path.exists():
                raise FileExistsError(
                    f"{self.path} holds {path.name}, but no checkpoint to resume; choose another --out"
                )
        return False

    def read_recipe(self) -> Recipe:
        with _opened(self.checkpoint) as (_, description):
            return Recipe(**description["recipe"])

    def append_metrics(self, records: Iterable[Record]) -> None:
        with self.metrics.open("a") as file:
            file.write(_as_lines(records))

    def read_metrics(self) -> list[Record]:
        """It is only a log, so a line that a crash or an editor has spoilt is passed over."""
        records = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with contextlib.suppress(ValueError, AttributeError):
                record = json.loads(line)
                if all(isinstance(value, int | float) for value in (record.get("step"), *record.values())):
                    records.append(record)
        return records

    def forget_metrics_after(self, step: int) -> None:
        kept = [record for record in self.read_metrics() if record["step"] <= step]
        with replacing(self.metrics) as partial:
            partial.write_text(_as_lines(kept))


def _as_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
