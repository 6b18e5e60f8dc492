"""The model's size and the training settings."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fusedformer.training.text.vocabulary import BOS_ID, EOS_ID, PAD_ID
from fusedformer.transformer.config import TransformerConfig

_SIZES = ("d_model", "num_heads", "num_layers", "d_ff", "vocab_size")
# These decide the weights' shapes, the token ids or the order of the data.
_FIXED_FOR_A_RUN = ("preset", *_SIZES, "max_length", "batch_tokens", "seed")
_COUNTS = (*_SIZES, "batch_tokens", "warmup_steps", "max_steps", "save_every", "max_length")
SETTINGS = (
    "preset",
    *_COUNTS,
    "learning_rate",
    "dropout",
    "label_smoothing",
    "seed",
    "source_language",
    "bleu_tokenizer",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """Checkpoints store these fields by name: a new one needs a default that means what older runs did."""

    preset: str
    d_model: int
    num_heads: int
    num_layers: int
    d_ff: int
    vocab_size: int
    batch_tokens: int
    learning_rate: float
    warmup_steps: int
    dropout: float
    max_steps: int
    save_every: int
    label_smoothing: float = 0.1
    max_length: int = 256
    seed: int = 0
    source_language: str | None = None
    bleu_tokenizer: str | None = None
    validation: Sequence[str] = ()  # absolute paths: a source and a target, or a TSV
    group_by_length: bool = False
    raw_text: bool = True  # see `ParallelText.raw`

    def __post_init__(self) -> None:
        for name in (*_COUNTS, "seed"):
            if not isinstance(getattr(self, name), int):
                raise ValueError(f"{_option(name)} must be an int, not {getattr(self, name)!r}")
        for name in (*_COUNTS, "learning_rate"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{_option(name)} must be positive and finite, not {getattr(self, name)}")
        for name, bound in (("dropout", 1), ("label_smoothing", 1), ("seed", 2**32)):
            if not 0 <= getattr(self, name) < bound:
                raise ValueError(f"{_option(name)} must be at least 0 and below {bound}, not {getattr(self, name)}")
        if self.d_model % self.num_heads:
            raise ValueError(f"--num-heads is {self.num_heads}, which does not divide --d-model, {self.d_model}")

    @staticmethod
    def new(choices: Mapping[str, Any]) -> "Recipe":
        preset = choices.get("preset", "tiny")
        if preset not in PRESETS:
            raise ValueError(f"--preset must be one of {', '.join(PRESETS)}, not {preset!r}")
        return dataclasses.replace(PRESETS[preset], raw_text=False, **choices)

    def resumed(self, choices: Mapping[str, Any]) -> "Recipe":
        for name in _FIXED_FOR_A_RUN:
            if name in choices and choices[name] != getattr(self, name):
                raise ValueError(
                    f"the run began with {_option(name)} {getattr(self, name)}, so cannot resume with {choices[name]}"
                )
        return dataclasses.replace(self, **choices)

    def restarted(self, choices: Mapping[str, Any]) -> "Recipe":
        """Returns the recipe for a run that has saved no step yet, in which anything can change."""
        if choices.get("preset", self.preset) != self.preset:
            return Recipe.new({"validation": self.validation, **choices})
        return dataclasses.replace(self, raw_text=False, **choices)

    def config(self, vocab_size: int) -> TransformerConfig:
        return TransformerConfig(
            vocab_size,
            self.d_model,
            self.num_heads,
            self.num_layers,
            self.num_layers,
            self.d_ff,
            self.dropout,
            pad_id=PAD_ID,
            bos_id=BOS_ID,
            eos_id=EOS_ID,
            norm_first=True,
        )

    def rate_at(self, step: int) -> float:
        """Returns a rate that rises to the peak, then falls as 1 / sqrt(step), wherever the run will stop."""
        return self.learning_rate * min(step / self.warmup_steps, math.sqrt(self.warmup_steps / step))


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


PRESETS = {
    "tiny": Recipe(
        preset="tiny",
        d_model=128,
        num_heads=4,
        num_layers=4,
        d_ff=256,
        vocab_size=8_000,
        dropout=0.2,
        batch_tokens=3_072,
        learning_rate=5e-3,
        warmup_steps=1_000,
        max_steps=20_000,
        save_every=500,
    ),
    "base": Recipe(
        preset="base",
        d_model=512,
        num_heads=8,
        num_layers=6,
        d_ff=2048,
        vocab_size=32_000,
        dropout=0.1,
        batch_tokens=25_000,
        learning_rate=7e-4,
        warmup_steps=4_000,
        max_steps=100_000,
        save_every=2_000,
    ),
    "big": Recipe(
        preset="big",
        d_model=1024,
        num_heads=16,
        num_layers=6,
        d_ff=4096,
        vocab_size=32_000,
        dropout=0.3,
        batch_tokens=25_000,
        learning_rate=5e-4,
        warmup_steps=4_000,
        max_steps=300_000,
        save_every=2_000,
    ),
}
