"""Fused subclasses of torch.nn's Transformer classes. They hold no state of their own."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.transformer import _detect_is_causal_mask, _get_seq_len

from fusedformer.adapters.adapter import STOCK_CLASSES, Fusions
from fusedformer.adapters.conditions import engages, is_bare
from fusedformer.adapters.mlp import Mlp
from fusedformer.adapters.norms import NormAdapter
from fusedformer.adapters.residual import Sublayer, block_fusions, run_block
from fusedformer.adapters.torch_nn import attention as torch_attention

Class = TypeVar("Class", bound=type[nn.Module])

FUSED_CLASSES: dict[type, Any] = {}


def _stands_in(cls: Class) -> Class:
    """Register a fused class, and have its constructor, which is torch's, end by fusing the submodules."""
    stock: Any = cls.__bases__[-1]
    FUSED_CLASSES[stock], STOCK_CLASSES[cls] = cls, stock

    @functools.wraps(stock.__init__)
    def construct(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        for module in self.modules():
            if type(module) in FUSED_CLASSES:
                module.__class__ = FUSED_CLASSES[type(module)]

    cls.__init__ = construct  # type: ignore[method-assign]
    return cls


_NORM = NormAdapter(saves_host_time=False)


@_stands_in
class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm` on the norm kernel."""

    def fusions(self) -> Fusions:
        return _NORM.fusions(self)

    def forward(self, input: Tensor) -> Tensor:
        out = _NORM.run(self, input, {}) if engages("LayerNorm", input) else None
        return nn.LayerNorm.forward(self, input) if out is None else out


@_stands_in
class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm` on the norm kernel."""

    def fusions(self) -> Fusions:
        return _NORM.fusions(self)

    def forward(self, x: Tensor) -> Tensor:
        out = _NORM.run(self, x, {}) if engages("RMSNorm", x) else None
        return nn.RMSNorm.forward(self, x) if out is None else out


@_stands_in
class MultiheadAttention(nn.MultiheadAttention):
    """`torch.nn.MultiheadAttention`, fused when called with `need_weights=False`, as the layers call it."""

    def fusions(self) -> Fusions:
        return {"attention, if need_weights=False": torch_attention.module_obstacle(self)}

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        call = self, query, key, value, key_padding_mask, attn_mask
        if (
            not need_weights
            and engages(torch_attention.OP, query)
            and torch_attention.module_obstacle(self) is None
            and not (is_causal and attn_mask is None)
            and torch_attention.fits(*call)
        ):
            return torch_attention.multi_head_attention(*call, is_causal), None
        return nn.MultiheadAttention.forward(
            self, query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
        )


def _attending(
    attention: nn.Module, memory: Tensor | None, mask: Tensor | None, padding: Tensor | None, is_causal: bool
) -> Callable[[Tensor], Tensor]:
    def branch(x: Tensor) -> Tensor:
        keys = x if memory is None else memory
        return attention(
            x, keys, keys, attn_mask=mask, key_padding_mask=padding, need_weights=False, is_causal=is_causal
        )[0]

    return branch


def _as_bias(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """A mask as torch's encoder passes it on: 0 or -inf in place of a boolean."""
    return F._canonical_mask(mask, "mask", None, "", x.dtype, check_other=False)


def _mlp(layer: nn.TransformerEncoderLayer | nn.TransformerDecoderLayer) -> Mlp:
    return Mlp(layer.linear1, layer.activation, layer.linear2, layer.dropout)


def _keeps_torch_sublayers(layer: nn.Module, names: tuple[str, ...]) -> bool:
    """Whether these methods, which the fused `forward` does not call, are overridden by neither class nor instance."""
    stock = nn.TransformerEncoderLayer if isinstance(layer, nn.TransformerEncoderLayer) else nn.TransformerDecoderLayer
    return all(name not in layer.__dict__ and getattr(type(layer), name) is getattr(stock, name) for name in names)


@_stands_in
class TransformerEncoderLayer(nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` with fused attention, feed-forward, and dropout + add + norm."""

    def fusions(self) -> Fusions:
        return block_fusions([self.norm1, self.norm2]) | _mlp(self).fusions()

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        if not (engages("TransformerEncoderLayer", src) and _keeps_torch_sublayers(self, ("_sa_block", "_ff_block"))):
            return nn.TransformerEncoderLayer.forward(self, src, src_mask, src_key_padding_mask, is_causal)
        if not (type(self.self_attn) is MultiheadAttention and is_bare(self.self_attn)):  # a user's code expects floats
            src_mask, src_key_padding_mask = _as_bias(src_mask, src), _as_bias(src_key_padding_mask, src)
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        sublayers = Sublayer(attend, self.dropout1, self.norm1), Sublayer(_mlp(self).run, self.dropout2, self.norm2)
        return run_block(src, sublayers, self.norm_first)


@_stands_in
class TransformerDecoderLayer(nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` with fused attention, feed-forward, and dropout + add + norm."""

    def fusions(self) -> Fusions:
        return block_fusions([self.norm1, self.norm2, self.norm3]) | _mlp(self).fusions()

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if not (
            engages("TransformerDecoderLayer", tgt)
            and _keeps_torch_sublayers(self, ("_sa_block", "_mha_block", "_ff_block"))
        ):
            masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
            return nn.TransformerDecoderLayer.forward(self, tgt, memory, *masks, tgt_is_causal, memory_is_causal)
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        cross = _attending(self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal)
        sublayers = (
            Sublayer(attend, self.dropout1, self.norm1),
            Sublayer(cross, self.dropout2, self.norm2),
            Sublayer(_mlp(self).run, self.dropout3, self.norm3),
        )
        return run_block(tgt, sublayers, self.norm_first)


@_stands_in
class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` of fused layers. Boolean padding reaches them as such, not as a float bias."""

    def fusions(self) -> Fusions:
        return {}

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        first: Any = self.layers[0]
        if (
            not engages("TransformerEncoder", src)
            or (self.use_nested_tensor and not first.training)  # torch may drop the padding, and return zeros there
            or not all(type(layer) is TransformerEncoderLayer and is_bare(layer) for layer in self.layers)
        ):
            return nn.TransformerEncoder.forward(self, src, mask, src_key_padding_mask, is_causal)
        if is_causal is None and mask is not None:
            is_causal = _detect_is_causal_mask(
                _as_bias(mask, src), None, _get_seq_len(src, first.self_attn.batch_first)
            )
        for layer in self.layers:
            src = layer(src, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
        return src if self.norm is None else self.norm(src)


@_stands_in
class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` of fused layers."""

    def fusions(self) -> Fusions:
        return {}


@_stands_in
class Transformer(nn.Transformer):
    """`torch.nn.Transformer` of fused layers."""

    def fusions(self) -> Fusions:
        return {}
