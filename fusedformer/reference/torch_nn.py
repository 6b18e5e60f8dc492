"""`torch.nn.Transformer` between the same embedding and loss: the baseline of tests and benchmarks."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.reference.layers import sinusoids


class TorchTransformer(nn.Module):
    """Of a config's options it follows the sizes, the three dropouts, the activation and `norm_first`."""

    def __init__(self, config: Any, max_length: int = 512) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embedding.weight, std=config.d_model**-0.5)
        self.positions = nn.Buffer(sinusoids(torch.arange(max_length), config.d_model).float(), persistent=False)

        sizes = config.d_model, config.num_heads, config.d_ff, config.dropout, config.activation, config.norm_eps
        layers = [
            kind(*sizes, batch_first=True, norm_first=config.norm_first)
            for kind in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)
        ]
        for layer in layers:
            layer.dropout.p = config.activation_dropout
            for module in layer.modules():
                if isinstance(module, nn.MultiheadAttention):
                    module.dropout = config.attention_dropout
        norms = [nn.LayerNorm(config.d_model, config.norm_eps) if config.norm_first else None for _ in layers]
        self.transformer = nn.Transformer(
            config.d_model,
            config.num_heads,
            batch_first=True,
            custom_encoder=nn.TransformerEncoder(layers[0], config.num_encoder_layers, norms[0], False),  # type: ignore[arg-type]
            custom_decoder=nn.TransformerDecoder(layers[1], config.num_decoder_layers, norms[1]),  # type: ignore[arg-type]
        )

    def forward(
        self, source: Tensor, decoder_input: Tensor, labels: Tensor | None = None, label_smoothing: float = 0.0
    ) -> Tensor:
        logits = F.linear(self.hidden_states(source, decoder_input), self.embedding.weight)
        if labels is None:
            return logits
        return F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), ignore_index=self.config.pad_id, label_smoothing=label_smoothing
        )

    def hidden_states(self, source: Tensor, decoder_input: Tensor) -> Tensor:
        """Padding is on the right, where the causal mask alone hides it from the decoder."""
        padding, length = source == self.config.pad_id, decoder_input.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=source.device).triu(1)
        return self.transformer(
            self._embed(source),
            self._embed(decoder_input),
            tgt_mask=future,
            tgt_is_causal=True,
            src_key_padding_mask=padding,
            memory_key_padding_mask=padding,
        )

    def _embed(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) * self.config.d_model**0.5 + self.positions[: ids.shape[1]]
        return F.dropout(x, self.config.dropout, self.training)

    def renamed(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """`ff.Transformer`'s weights, or their gradients, under this model's keys."""
        renamed = {"embedding.weight": tensors["embedding.weight"]}
        for stack, depth in (("encoder", self.config.num_encoder_layers), ("decoder", self.config.num_decoder_layers)):
            for prefix, parts in _sources(stack == "decoder", depth, self.config.norm_first).items():
                for kind in ("weight", "bias"):
                    pieces = [tensors[f"{stack}.{part}.{kind}"] for part in parts]
                    renamed[f"transformer.{stack}.{prefix}{kind}"] = torch.cat(pieces)
        return renamed


def _sources(decoder: bool, depth: int, norm_first: bool) -> dict[str, list[str]]:
    """For each of torch's modules in a stack, the modules of ours that make it up."""
    sublayers = ["self_attention", *["cross_attention"] * decoder, "feed_forward"]
    products = {
        "self_attn.in_proj_": ["self_attention.qkv"],
        "self_attn.out_proj.": ["self_attention.out"],
        "linear1.": ["feed_forward.up"],
        "linear2.": ["feed_forward.down"],
    }
    if decoder:
        products["multihead_attn.in_proj_"] = ["cross_attention.q", "cross_attention.kv"]
        products["multihead_attn.out_proj."] = ["cross_attention.out"]
    layers = [f"layers.{index}." for index in range(depth)]
    our_norms = [f"{layer}{sublayer}_norm" for layer in layers for sublayer in sublayers]
    norms = [f"{layer}norm{index + 1}." for layer in layers for index in range(len(sublayers))]
    if norm_first:
        our_norms, norms = ["input_norm", *our_norms], [*norms, "norm."]
    return {theirs: [ours] for theirs, ours in zip(norms, our_norms, strict=True)} | {
        layer + theirs: [layer + part for part in parts] for layer in layers for theirs, parts in products.items()
    }
