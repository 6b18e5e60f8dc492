"""One new token through a decoder's layers on the CPU.

For a few sentences, calling the modules and checking attention's arguments would take longer than their arithmetic. A
GPU skips that by replaying a CUDA graph, and this is the CPU's way. It reads the layers' sublayer values, and works out
once, for all layers, which slots of the KV cache are read.
"""

import typing
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from fusedformer.ops.attn import Options
from fusedformer.ops.blocks import AttentionSublayer, ProjectionLike, Residual, project, read_norm
from fusedformer.ops.norm import normalise
from fusedformer.ops.rotary import rope
from fusedformer.ops.support.precision import cast
from fusedformer.ops.torch_path.attention.decode import CacheReader, reader_for
from fusedformer.transformer.sublayers import Sublayers

if TYPE_CHECKING:
    from fusedformer.transformer.model import Layer, Stack

KeysAndValues = tuple[Tensor, Tensor]  # of one layer, each [rows, Hkv, slots, D]


class CpuDecoder:
    """A decoder that runs no code of the user's, with its weights in the dtype of the matmuls."""

    def __init__(self, decoder: "Stack", embedding: Tensor) -> None:
        self.embedding = embedding  # to be scaled by sqrt(d_model)
        self.input_norm = read_norm(decoder.input_norm)  # a pre-norm decoder's
        self.layers = [_sublayers_of(layer) for layer in decoder.layers]
        self.heads = decoder.config.num_heads

    def project_source(self, index: int, memory: Tensor, head_size: int) -> Sequence[Tensor]:
        """Return the [T, Hkv, D] keys and values of a layer's cross-attention."""
        return (
            project(_projection(self.layers[index].cross_attention, 1), memory)
            .unflatten(1, (-1, head_size))
            .chunk(2, 1)
        )


def _sublayers_of(layer: nn.Module) -> Sublayers:
    sublayers = typing.cast("Layer", layer).sublayers(dropout=False)
    assert sublayers is not None
    return sublayers


def _projection(sublayer: AttentionSublayer | None, index: int) -> ProjectionLike:
    assert sublayer is not None
    projection = sublayer.qkv[index]
    assert projection is not None
    return projection


def _add_and_norm(around: Residual, branch: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """Return the next sublayer's input, and its residual."""
    result = around.add(branch, residual, dtype=branch.dtype)
    return result if isinstance(result, tuple) else (result, result)


class CpuStep:
    """Steps on one KV cache, whose `lengths` and `ancestors` the caller changes in place, as in `decode_attention`.

    Each row of `source` serves as many neighbouring rows of `past`: a sentence's beams.
    """

    def __init__(
        self,
        decoder: CpuDecoder,
        past: Sequence[KeysAndValues],
        lengths: Tensor,
        ancestors: Tensor | None,
        source: Sequence[KeysAndValues],
        source_lengths: Tensor,
    ) -> None:
        self._decoder = decoder
        self._past = past
        self._lengths = lengths
        self._ancestors = ancestors
        self._source = source
        self._beams = len(lengths) // len(source_lengths)
        keys, _ = past[0]
        self._options = Options(keys.shape[3] ** -0.5, keys.shape[1])
        self._source_reader = None
        if decoder.layers[0].cross_attention is not None:
            self._source_reader = reader_for(
                decoder.heads, self._beams, *source[0], source_lengths, None, self._options, appends=False
            )

    def __call__(
        self,
        tokens: Tensor,
        positions: Tensor,
        position_table: Tensor | None,
        cos_and_sin: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        """Return the last layer's output, for one token and position in each row."""
        decoder = self._decoder
        keys, values = self._past[0]
        reader = reader_for(decoder.heads, 1, keys, values, self._lengths, self._ancestors, self._options, appends=True)
        residual = decoder.embedding.index_select(0, tokens).mul_(decoder.embedding.shape[1] ** 0.5)
        if position_table is not None:
            residual.add_(position_table.index_select(0, positions))
        if decoder.input_norm is None:
            residual = cast(residual, keys.dtype)
            x = residual
        else:
            x = normalise("generate", decoder.input_norm, residual, keys.dtype)

        for layer, past, source in zip(decoder.layers, self._past, self._source, strict=True):
            own = layer.self_attention
            cross = layer.cross_attention
            feed_forward = layer.feed_forward
            attended = self._attend_self(project(_projection(own, 0), x), cos_and_sin, reader, *past)
            x, residual = _add_and_norm(own.residual, project(own.out, attended), residual)
            if cross is not None:
                attended = self._attend_source(project(_projection(cross, 0), x), *source)
                x, residual = _add_and_norm(cross.residual, project(cross.out, attended), residual)
            x, residual = _add_and_norm(feed_forward.residual, feed_forward.mlp.compose(x), residual)
        return x

    def _attend_self(
        self, qkv: Tensor, cos_and_sin: tuple[Tensor, Tensor] | None, reader: CacheReader, keys: Tensor, values: Tensor
    ) -> Tensor:
        rows, kv_heads, _, size = keys.shape
        q, k, v = qkv.view(rows, -1, 1, size).split_with_sizes([self._decoder.heads, kv_heads, kv_heads], 1)
        if cos_and_sin is not None:
            cos, sin = cos_and_sin
            q, k = rope(q, k, cos.unsqueeze(1), sin.unsqueeze(1))
        reader.slots.append(keys, k)
        reader.slots.append(values, v)
        return reader.attend(q, keys, values).reshape(rows, -1)

    def _attend_source(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        assert self._source_reader is not None
        queries = q.view(-1, self._beams, self._decoder.heads, keys.shape[3]).transpose(1, 2)
        return self._source_reader.attend(queries, keys, values).transpose(1, 2).reshape(q.shape)
