"""One new token through a decoder's layers on the CPU, with weights that have been read and checked already.

For a few sentences, the blocks' checks would take longer than their arithmetic. A GPU skips them by replaying a CUDA
graph, and this is the CPU's way. It also works out once, for all layers, which slots of the KV cache are read.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fusedformer.kernels.attn.interface import Options
from fusedformer.kernels.calls import Linear, Norm, NormOptions
from fusedformer.ops.ffn import FeedForwardOptions, run_feed_forward
from fusedformer.ops.norm import torch_add_norm
from fusedformer.ops.rotary import rope
from fusedformer.ops.support.precision import cast
from fusedformer.ops.torch_path.attention.decode import CacheReader
from fusedformer.ops.torch_path.linear import linear

KeysAndValues = Sequence[Tensor]  # of one layer, each [rows, Hkv, slots, D]


class Attention(NamedTuple):
    inputs: Linear  # Q, K and V or, for cross-attention, Q
    out: Linear
    norm: Norm
    kv: Linear | None = None  # cross-attention's


class FeedForward(NamedTuple):
    up: Linear
    gate: Linear | None
    down: Linear
    norm: Norm


class Layer(NamedTuple):
    self_attention: Attention
    cross_attention: Attention | None
    feed_forward: FeedForward

    def project_source(self, memory: Tensor, head_size: int) -> tuple[Tensor, ...]:
        """Cross-attention's [T, Hkv, D] keys and values."""
        assert self.cross_attention is not None
        assert self.cross_attention.kv is not None
        return linear(memory, *self.cross_attention.kv).unflatten(1, (-1, head_size)).chunk(2, 1)


class Decoder(NamedTuple):
    embedding: Tensor  # to be scaled by sqrt(d_model)
    input_norm: Norm | None  # a pre-norm decoder's
    layers: list[Layer]
    heads: int
    activation: str


class DecodingStep:
    """Steps on one KV cache, whose `lengths` and `ancestors` the caller changes in place, as in `decode_attention`.

    Each row of `source` serves as many neighbouring rows of `past`: a sentence's beams.
    """

    def __init__(
        self,
        decoder: Decoder,
        past: Sequence[KeysAndValues],
        lengths: Tensor,
        ancestors: Tensor | None,
        source: Sequence[KeysAndValues],
        source_lengths: Tensor,
    ) -> None:
        self._decoder, self._past, self._source = decoder, past, source
        self._lengths, self._ancestors = lengths, ancestors
        _, kv_heads, _, size = past[0][0].shape
        self._options, self._feed_forward = Options(size**-0.5, kv_heads), FeedForwardOptions(decoder.activation, 0.0)
        self._beams = len(lengths) // len(source_lengths)
        if decoder.layers[0].cross_attention is not None:
            keys, values = source[0]
            self._source_reader = CacheReader(
                decoder.heads, self._beams, keys, values, source_lengths, None, self._options, appends=False
            )

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        position_table: Tensor | None,
        cos_and_sin: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """The last layer's output, for one token and position in each row."""
        decoder, (keys, values) = self._decoder, self._past[0]
        reader = CacheReader(
            decoder.heads, 1, keys, values, self._lengths, self._ancestors, self._options, appends=True
        )
        x = decoder.embedding.index_select(0, tokens).mul_(decoder.embedding.shape[1] ** 0.5)
        residual = x if position_table is None else x.add_(position_table.index_select(0, positions))
        options = NormOptions(0.0, keys.dtype, decoder.input_norm is not None)
        if decoder.input_norm is None:
            x = residual = cast(x, keys.dtype)
        else:
            x = torch_add_norm(x, None, decoder.input_norm, options._replace(keep_sum=False))

        def add_and_norm(branch: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
            result = torch_add_norm(branch, residual, norm, options)
            return result if options.keep_sum else (result, result)

        for (own, cross, mlp), past, source in zip(decoder.layers, self._past, self._source, strict=True):
            attended = self._attend_self(linear(x, *own.inputs), cos_and_sin, reader, *past)
            x, residual = add_and_norm(linear(attended, *own.out), residual, own.norm)
            if cross is not None:
                attended = self._attend_source(linear(x, *cross.inputs), *source)
                x, residual = add_and_norm(linear(attended, *cross.out), residual, cross.norm)
            branch = run_feed_forward(x, mlp.up, mlp.down, mlp.gate, self._feed_forward)
            x, residual = add_and_norm(branch, residual, mlp.norm)
        return x

    def _attend_self(
        self, qkv: Tensor, cos_and_sin: tuple[Tensor, Tensor] | None, reader: CacheReader, keys: Tensor, values: Tensor
    ) -> Tensor:
        rows, kv_heads, _, size = keys.shape
        q, k, v = qkv.view(rows, -1, 1, size).split_with_sizes([self._decoder.heads, kv_heads, kv_heads], 1)
        if cos_and_sin is not None:
            q, k = rope(q, k, *(table.unsqueeze(1) for table in cos_and_sin))
        reader.append(keys, k)
        reader.append(values, v)
        return reader.attend(q, keys, values).reshape(rows, -1)

    def _attend_source(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = q.view(-1, self._beams, self._decoder.heads, keys.shape[3]).transpose(1, 2)
        return self._source_reader.attend(queries, keys, values).transpose(1, 2).reshape(q.shape)
