"""`torch.nn.Transformer` between the same embedding and loss: the baseline of tests and benchmarks."""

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
            config.d_model, config.num_heads, batch_first=True,
            custom_encoder=nn.TransformerEncoder(layers[0], config.num_encoder_layers, norms[0], False),  # type: ignore[arg-type]
            custom_decoder=nn.TransformerDecoder(layers[1], config.num_decoder_layers, norms[1]),  # type: ignore[arg-type]
        )  # fmt: skip

    def forward(
        self, source: Tensor, decoder_input: Tensor, labels: Tensor | None = None, label_smoothing: float = 0.0
    ) -> Tensor:
        """Padding is on the right, where the causal mask alone hides it from the decoder."""
        padding, length = source == self.config.pad_id, decoder_input.shape[1]
        future = torch.ones(length, length, dtype=torch.bool, device=source.device).triu(1)
        hidden = self.transformer(
            self._embed(source), self._embed(decoder_input), tgt_mask=future, tgt_is_causal=True,
            src_key_padding_mask=padding, memory_key_padding_mask=padding,
        )  # fmt: skip
        logits = F.linear(hidden, self.embedding.weight)
        if labels is None:
            return logits
        return F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), ignore_index=self.config.pad_id, label_smoothing=label_smoothing
        )

    def _embed(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids) * self.config.d_model**0.5 + self.positions[: ids.shape[1]]
        return F.dropout(x, self.config.dropout, self.training)
