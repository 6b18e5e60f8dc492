"""A model as a folder: `config.json`, which names a safetensors file. Nothing is pickled."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from fusedformer.files import locked, replacing
from fusedformer.transformer.config import DROPOUTS, TransformerConfig

Model = TypeVar("Model", bound="Pretrained")

FORMAT_VERSION = 1
_CONFIG = "config.json"
# Two files cannot be replaced at once. So under a new config the weights take the name that the old one does not use.
_WEIGHTS = ("model.safetensors", "model.1.safetensors")
_TRAINING_FIELDS = (*DROPOUTS, "checkpoint_activations")


class Pretrained(nn.Module):
    """A model that its config describes, and that can so be saved and loaded."""

    embedding: nn.Embedding  # of the tokens, and also the output layer
    unused_fields: ClassVar[tuple[str, ...]] = ()  # of the config: they are for other models

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(config, TransformerConfig):
            raise TypeError(f"{name}: config must be a TransformerConfig, not {type(config).__name__}")
        for field in self.unused_fields:
            if getattr(config, field) != getattr(TransformerConfig, field):
                raise ValueError(f"{name}: config sets {field}={getattr(config, field)!r}, which only other models use")
        self.config = config

    def save_pretrained(self, folder: str | os.PathLike[str], state_dict: dict[str, Tensor] | None = None) -> None:
        """Write the config and the weights. If that is interrupted, an earlier save in `folder` stays whole."""
        folder = Path(folder)
        state = _checked_state(self, state_dict)
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            _save(folder, _kind(type(self)), self.config, state)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], **changes: Any) -> Self:
        """Return the saved model, on the CPU and in eval mode. `changes` may set dropouts and checkpointing."""
        folder = Path(folder)
        if not (folder / _CONFIG).is_file():
            raise FileNotFoundError(f"from_pretrained: {folder} holds no saved model: there is no {_CONFIG}")
        if fixed := changes.keys() - _TRAINING_FIELDS:
            raise TypeError(f"from_pretrained: {min(fixed)} cannot be changed; only {', '.join(_TRAINING_FIELDS)} can")
        return _load(folder, cls, changes)


def _kind(model_class: type) -> str:
    """A subclass saves and loads as the model of ours that it derives from."""
    return next(parent.__name__ for parent in model_class.__mro__ if parent.__module__.startswith("fusedformer."))


def _checked_state(model: nn.Module, state: Mapping[str, Tensor] | None) -> Mapping[str, Tensor]:
    own = model.state_dict()
    state = own if state is None else state
    for name in sorted(own.keys() | state.keys()):
        if name not in own or name not in state or own[name].shape != state[name].shape:
            raise ValueError(f"save_pretrained: state_dict is not this model's: {name} is missing, extra or misshapen")
    return state


def _save(folder: Path, kind: str, config: TransformerConfig, state: Mapping[str, Tensor]) -> None:
    fields = json.dumps(dataclasses.asdict(config))
    description = {
        "format_version": FORMAT_VERSION,
        "model": kind,
        "weights": _WEIGHTS[0],
        "config": json.loads(fields),
    }
    previous = _previous_description(folder)
    if previous is not None:
        description["weights"] = previous["weights"]
        if description != previous:
            description["weights"] = next(name for name in _WEIGHTS if name != previous["weights"])

    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    with replacing(folder / str(description["weights"])) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"format": "pt", "config": fields}))
    with replacing(folder / _CONFIG) as partial:
        partial.write_text(json.dumps(description, indent=2) + "\n")
    if previous is not None and previous["weights"] != description["weights"]:
        (folder / previous["weights"]).unlink(missing_ok=True)


def _previous_description(folder: Path) -> dict[str, Any] | None:
    if not (folder / _CONFIG).exists():
        return None
    try:
        return _read_description(folder)
    except ValueError as error:
        raise FileExistsError(f"save_pretrained: will not overwrite what it cannot read: {error}") from None


def _read_description(folder: Path) -> dict[str, Any]:
    path = folder / _CONFIG
    try:
        description = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON ({error})") from None
    if not isinstance(description, dict) or not isinstance(description.get("format_version"), int):
        raise ValueError(f"{path} has no format_version, so it does not describe a fusedformer model")
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {description['format_version']}, newer than this release's {FORMAT_VERSION}; "
            "upgrade fusedformer"
        )
    if not {"model", "config"} <= description.keys() or description.get("weights") not in _WEIGHTS:
        raise ValueError(f"{path} must have the keys model, config and weights, the last {' or '.join(_WEIGHTS)}")
    return description


def _load(folder: Path, model_class: type[Model], changes: Mapping[str, Any]) -> Model:
    description = _read_description(folder)
    if description["model"] != _kind(model_class):
        raise ValueError(f"{folder} holds a {description['model']}, not a {model_class.__name__}")
    try:
        config = TransformerConfig(**description["config"])
    except (TypeError, ValueError) as error:
        raise ValueError(f"{folder / _CONFIG} is not a valid config: {error}") from None

    path = folder / description["weights"]
    state = _read_weights(path, config)
    defaults = {field: getattr(TransformerConfig, field) for field in model_class.unused_fields}  # a file may set them
    with torch.device("meta"):
        model = model_class(dataclasses.replace(config, **defaults, **changes))
    try:
        model.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ValueError(f"{path} does not match {_CONFIG}: {error}") from None
    return model.eval()


def _read_weights(path: Path, config: TransformerConfig) -> dict[str, Tensor]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            saved_fields = json.loads((file.metadata() or {}).get("config", "{}"))
            state = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file ({error})") from None
    # Shapes alone would not show another head count or norm placement.
    fields = json.loads(json.dumps(dataclasses.asdict(config)))
    for name, saved in saved_fields.items():
        if name not in _TRAINING_FIELDS and fields.get(name) != saved:
            raise ValueError(
                f"{path} does not match {_CONFIG}: it was saved with {name}={saved}, not {fields.get(name)}"
            )
    return state
