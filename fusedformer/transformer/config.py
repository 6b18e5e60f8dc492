"""Everything that describes a model."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NoReturn

from fusedformer.ops.ffn import ACTIVATIONS
from fusedformer.ops.support.checks import check_choice, check_integer, check_probability

_NAME = "TransformerConfig"
DROPOUTS = ("dropout", "attention_dropout", "activation_dropout")


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The defaults are the base model of "Attention Is All You Need"."""

    vocab_size: int
    d_model: int = 512
    num_heads: int = 8
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    d_ff: int = 2048
    dropout: float = 0.1  # on the embeddings and on each sublayer's output
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    pad_id: int = 0
    bos_id: int = 1
    eos_id: int = 2
    _: dataclasses.KW_ONLY
    num_kv_heads: int | None = None  # fewer than `num_heads` for grouped queries; 1 for multi-query
    norm: Literal["layer", "rms"] = "layer"
    norm_first: bool = False
    norm_eps: float = 1e-5
    activation: str = "relu"
    gated: bool = False
    positions: Literal["sinusoidal", "learned", "rotary"] = "sinusoidal"
    max_positions: int = 1024  # of learned positions; the others have no limit
    source_vocab_size: int | None = None  # gives the source an embedding of its own
    source_features: int | None = None  # the source is frames of this many features, not ids
    cross_attention_layers: Sequence[int] | None = None  # the encoder layer that each decoder layer attends to
    output_length: Literal["predicted", "fixed"] = "predicted"  # of the non-autoregressive model
    max_output_length: int = 256  # likewise
    checkpoint_activations: bool = False

    def __post_init__(self) -> None:
        self._check_each_field()
        self._check_heads()
        self._check_vocabularies()
        if self.cross_attention_layers is not None:
            layers = self.cross_attention_layers
            if not isinstance(layers, Sequence) or len(layers) != self.num_decoder_layers:
                _refuse(f"cross_attention_layers needs one entry for each of {self.num_decoder_layers} decoder layers")
            object.__setattr__(self, "cross_attention_layers", tuple(layers))
            layer_count = self.num_encoder_layers
            for index in self.cross_attention_layers:
                check_integer(_NAME, "each of cross_attention_layers", index, -layer_count, layer_count - 1)

    @property
    def head_size(self) -> int:
        return self.d_model // self.num_heads

    @property
    def kv_heads(self) -> int:
        return self.num_kv_heads or self.num_heads

    def attended_layers(self, layer_count: int) -> Sequence[int]:
        """Return the encoder layer that each of `layer_count` decoder layers attends to."""
        return self.cross_attention_layers or [-1] * layer_count

    def _check_each_field(self) -> None:
        for name in ("vocab_size", "d_model", "num_heads", "d_ff", "max_positions", "max_output_length"):
            check_integer(_NAME, name, getattr(self, name), 1)
        for name in ("num_kv_heads", "source_vocab_size", "source_features"):
            if getattr(self, name) is not None:
                check_integer(_NAME, name, getattr(self, name), 1)
        for name in ("num_encoder_layers", "num_decoder_layers"):
            check_integer(_NAME, name, getattr(self, name), 0)
        for name in (*DROPOUTS, "norm_eps"):
            if not isinstance(getattr(self, name), int | float):
                _refuse(f"{name} must be a number, not {getattr(self, name)!r}")
        for name in DROPOUTS:
            check_probability(_NAME, name, getattr(self, name))
        for name in ("norm_first", "gated", "checkpoint_activations"):
            check_choice(_NAME, name, getattr(self, name), (False, True))
        check_choice(_NAME, "norm", self.norm, ("layer", "rms"))
        check_choice(_NAME, "activation", self.activation, tuple(ACTIVATIONS))
        check_choice(_NAME, "positions", self.positions, ("sinusoidal", "learned", "rotary"))
        check_choice(_NAME, "output_length", self.output_length, ("predicted", "fixed"))
        if not self.norm_eps > 0:
            _refuse(f"norm_eps must be positive, not {self.norm_eps}")

    def _check_heads(self) -> None:
        if self.d_model % self.num_heads:
            _refuse(f"num_heads is {self.num_heads}, which does not divide d_model, {self.d_model}")
        if self.num_heads % self.kv_heads:
            _refuse(f"num_kv_heads is {self.kv_heads}, which does not divide num_heads, {self.num_heads}")
        if self.positions == "rotary" and self.head_size % 2:
            _refuse(f"rotary positions need an even head size, but d_model / num_heads is {self.head_size}")

    def _check_vocabularies(self) -> None:
        for name in ("pad_id", "bos_id", "eos_id"):
            check_integer(_NAME, name, getattr(self, name), 0, self.vocab_size - 1)
        if self.pad_id in (self.bos_id, self.eos_id):
            _refuse(f"pad_id is {self.pad_id}, like bos_id or eos_id, which would then be dropped as padding")
        if self.source_vocab_size is not None and self.pad_id >= self.source_vocab_size:
            _refuse(f"pad_id is {self.pad_id}, but source_vocab_size is only {self.source_vocab_size}")
        if self.source_vocab_size is not None and self.source_features is not None:
            _refuse("give source_vocab_size or source_features, not both")


def _refuse(problem: str) -> NoReturn:
    raise ValueError(f"{_NAME}: {problem}")
