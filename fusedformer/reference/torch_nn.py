"""`torch.nn.Transformer` between the same embedding and loss: the baseline of tests and benchmarks."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.reference.arguments import Config
from fusedformer.reference.layers import sinusoids


class TorchTransformer(nn.Module):
    """Of a config's options it follows the sizes, the three dropouts, the activation and `norm_first`."""

    def __init__(self, config: Config, max_length: int = 512) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        nn.init.normal_(self.embedding.weight, std=config.d_model**-0.5)
        self.positions = nn.Buffer(sinusoids(torch.arange(max_length), config.d_model).float(), persistent=False)

        sizes = config.d_model, config.num_heads, config.d_ff, config.dropout, config.activation, config.norm_eps
        encoder_layer = nn.TransformerEncoderLayer(*sizes, batch_first=True, norm_first=config.norm_first)
        decoder_layer = nn.TransformerDecoderLayer(*sizes, batch_first=True, norm_first=config.norm_first)
        for layer in encoder_layer, decoder_layer:
            layer.dropout.p = config.activation_dropout
            for module in layer.modules():
                if isinstance(module, nn.MultiheadAttention):
                    module.dropout = config.attention_dropout

        def final_norm() -> nn.LayerNorm | None:
            return nn.LayerNorm(config.d_model, config.norm_eps) if config.norm_first else None

        self.transformer = nn.Transformer(
            config.d_model,
            config.num_heads,
            batch_first=True,
            custom_encoder=nn.TransformerEncoder(
                encoder_layer, config.num_encoder_layers, final_norm(), enable_nested_tensor=False
            ),
            custom_decoder=nn.TransformerDecoder(decoder_layer, config.num_decoder_layers, final_norm()),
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
        padding = source == self.config.pad_id
        length = decoder_input.shape[1]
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
        """Returns `ff.Transformer`'s weights, or their gradients, under this model's keys."""
        renamed = {"embedding.weight": tensors["embedding.weight"]}
        layer_counts = {"encoder": self.config.num_encoder_layers, "decoder": self.config.num_decoder_layers}
        for stack, layer_count in layer_counts.items():
            for prefix, parts in _sources(stack == "decoder", layer_count, self.config.norm_first).items():
                for kind in ("weight", "bias"):
                    pieces = [tensors[f"{stack}.{part}.{kind}"] for part in parts]
                    renamed[f"transformer.{stack}.{prefix}{kind}"] = torch.cat(pieces)
        return renamed


def _sources(is_decoder: bool, layer_count: int, norm_first: bool) -> dict[str, list[str]]:
    """Returns, for each of torch's modules in a stack, the modules of ours that make it up."""
    sublayers = ["self_attention", "feed_forward"]
    projections = {
        "self_attn.in_proj_": ["self_attention.qkv"],
        "self_attn.out_proj.": ["self_attention.out"],
        "linear1.": ["feed_forward.up"],
        "linear2.": ["feed_forward.down"],
    }
    if is_decoder:
        sublayers.insert(1, "cross_attention")
        projections["multihead_attn.in_proj_"] = ["cross_attention.q", "cross_attention.kv"]
        projections["multihead_attn.out_proj."] = ["cross_attention.out"]
    layers = [f"layers.{index}." for index in range(layer_count)]
    our_norms = [f"{layer}{sublayer}_norm" for layer in layers for sublayer in sublayers]
    their_norms = [f"{layer}norm{index + 1}." for layer in layers for index in range(len(sublayers))]
    if norm_first:
        our_norms.insert(0, "input_norm")
        their_norms.append("norm.")
    sources = {theirs: [ours] for theirs, ours in zip(their_norms, our_norms, strict=True)}
    for layer in layers:
        for theirs, parts in projections.items():
            sources[layer + theirs] = [layer + part for part in parts]
    return sources
