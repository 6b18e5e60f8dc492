"""The model's weights, as libraries that keep a norm with each sublayer want them."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.model import Transformer
from fusedformer.transformer.positions import sinusoids

# Every target takes any value of these, or they change nothing in a trained encoder-decoder.
_ALWAYS_EXPRESSIBLE = {
    "vocab_size",
    "d_model",
    "num_heads",
    "num_encoder_layers",
    "num_decoder_layers",
    "d_ff",
    "max_positions",
    "pad_id",
    "bos_id",
    "eos_id",
    "dropout",
    "attention_dropout",
    "activation_dropout",
    "checkpoint_activations",
}


def refuse_options(config: TransformerConfig, target: str, expressible: Mapping[str, Collection[object]]) -> None:
    """Any option that `expressible` does not list must have its default."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        allowed = expressible.get(field.name, [field.default])
        if field.name not in _ALWAYS_EXPRESSIBLE and value not in allowed:
            raise ValueError(
                f"cannot export to {target}: the model has {field.name}={value!r}, "
                f"and it takes only {' or '.join(map(repr, allowed))}"
            )


class Affine(NamedTuple):
    """A linear layer or a norm."""

    weight: Tensor
    bias: Tensor | None


class Weights:
    """A model's weights by module name, in fp32 on the CPU."""

    def __init__(self, model: Transformer) -> None:
        self._config = model.config
        self._state = {name: tensor.float().cpu() for name, tensor in model.state_dict().items()}
        self.embedding = self._state["embedding.weight"]

    def __getitem__(self, module: str) -> Affine:
        return Affine(self._state[f"{module}.weight"], self._state.get(f"{module}.bias"))

    def norms(self, stack: str) -> Iterator[Affine]:
        """Yields the norms of the "encoder" or "decoder", in the order in which they run.

        We store each norm with the sublayer that it follows, since it is fused with that sublayer's residual add.
        Other libraries store a pre-norm with the sublayer that it precedes. The order is the same.
        """
        config = self._config
        if config.norm_first:
            yield self[f"{stack}.input_norm"]
        attentions = ["self_attention"] if stack == "encoder" else ["self_attention", "cross_attention"]
        for index in range(getattr(config, f"num_{stack}_layers")):
            for sublayer in (*attentions, "feed_forward"):
                yield self[f"{stack}.layers.{index}.{sublayer}_norm"]

    def position_table(self, stack: str, length: int) -> Tensor:
        """Returns what is added to the embeddings, for at least `length` positions, or as many as were learned."""
        if self._config.positions == "learned":
            return self[f"{stack}.positions"].weight
        positions = torch.arange(max(length, self._config.max_positions), device="cpu")
        return sinusoids(positions, self._config.d_model, torch.float32)
