"""The Transformer layers of torch.nn as calls of the two fused blocks."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from fusedformer._torch_compat import as_float_mask, is_causal_mask
from fusedformer.adapters.adapter import Adapter, Fusions, fall_back, stock_class
from fusedformer.adapters.conditions import is_bare
from fusedformer.adapters.known_code import is_own_code
from fusedformer.adapters.mlp import Mlp
from fusedformer.adapters.norms import dropout_rate, norm_obstacle
from fusedformer.adapters.sublayers import Block, Called, Sublayer, bind_feed_forward, run_sublayers
from fusedformer.adapters.torch_nn import attention
from fusedformer.adapters.torch_nn.attention import Attention, Masks, is_patched
from fusedformer.ops.blocks import attention_block
from fusedformer.ops.support.modules import Linear


@dataclass(frozen=True)
class EncoderLayer(Adapter):
    def fusions(self, module: Any) -> Fusions:
        return _fusions(module, nn.TransformerEncoderLayer)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        if _is_overridden(module, nn.TransformerEncoderLayer, ("_sa_block", "_ff_block")):
            return fall_back(module, _OVERRIDDEN)
        masks = Masks(arguments.get("src_key_padding_mask"), arguments.get("src_mask"), arguments.get("is_causal"))
        if not _is_readable(module.self_attn):  # a user's code expects floats
            masks = Masks(as_float_mask(masks.padding, x), as_float_mask(masks.pairs, x), masks.is_causal)
        attend = _attending(module.self_attn, x, None, masks, module.dropout1)
        sublayers = [(attend, module.norm1), (_feed_forward(module, module.dropout2), module.norm2)]
        return run_sublayers(x, sublayers, module.norm_first)


@dataclass(frozen=True)
class DecoderLayer(Adapter):
    def fusions(self, module: Any) -> Fusions:
        return _fusions(module, nn.TransformerDecoderLayer)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        if _is_overridden(module, nn.TransformerDecoderLayer, ("_sa_block", "_mha_block", "_ff_block")):
            return fall_back(module, _OVERRIDDEN)
        memory = arguments.get("memory")
        if memory is None:
            return None
        masks, memory_masks = (
            Masks(*(arguments.get(f"{side}_{name}") for name in ("key_padding_mask", "mask", "is_causal")))
            for side in ("tgt", "memory")
        )
        sublayers: list[Sublayer] = [
            (_attending(module.self_attn, x, None, masks, module.dropout1), module.norm1),
            (_attending(module.multihead_attn, x, memory, memory_masks, module.dropout2), module.norm2),
            (_feed_forward(module, module.dropout3), module.norm3),
        ]
        return run_sublayers(x, sublayers, module.norm_first)


@dataclass(frozen=True)
class Encoder(Adapter):
    """Hands its layers boolean masks as they are. Torch's would turn them into float biases, which cost more."""

    def fusions(self, module: Any) -> Fusions:
        return {}

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        layers = module.layers
        if (
            is_patched(nn.TransformerEncoder)
            or is_patched(nn.TransformerEncoderLayer)
            or (module.use_nested_tensor and not layers[0].training)  # torch may drop the padding, and return zeros
            or not all(stock_class(layer) is nn.TransformerEncoderLayer and is_bare(layer) for layer in layers)
        ):
            return None
        mask, padding, causal = arguments.get("mask"), arguments.get("src_key_padding_mask"), arguments.get("is_causal")
        if causal is None and mask is not None:
            causal = is_causal_mask(mask, x, layers[0].self_attn.batch_first)
        for layer in layers:
            x = layer(x, src_mask=mask, is_causal=bool(causal), src_key_padding_mask=padding)
        return x if module.norm is None else module.norm(x)


ADAPTERS: dict[type, Adapter] = {
    nn.MultiheadAttention: Attention(),
    nn.TransformerEncoderLayer: EncoderLayer(),
    nn.TransformerDecoderLayer: DecoderLayer(),
    nn.TransformerEncoder: Encoder(),
}
_OVERRIDDEN = "one of its methods is overridden or patched"


def _is_overridden(layer: nn.Module, stock: type[nn.Module], skipped: tuple[str, ...]) -> bool:
    """Whether a subclass, an instance or a patch has changed a method whose work the blocks would do."""
    own = (name not in layer.__dict__ and is_own_code(getattr(type(layer), name), "torch.nn.") for name in skipped)
    return is_patched(stock) or not all(own)


def _fusions(layer: Any, stock: type[nn.Module]) -> Fusions:
    norms = [norm for name, norm in layer.named_children() if name in ("norm1", "norm2", "norm3")]
    rows = {"add + norm": next(filter(None, map(norm_obstacle, norms)), None)} | _mlp(layer).fusions()
    return dict.fromkeys(rows, _OVERRIDDEN) if is_patched(stock) else rows


def _mlp(layer: Any) -> Mlp:
    return Mlp(layer.linear1, layer.activation, layer.linear2, layer.dropout)


def _feed_forward(layer: Any, dropout: nn.Module) -> Block | Called:
    mlp = _mlp(layer)
    block = bind_feed_forward(mlp, dropout)
    return Called(mlp.run, dropout) if block is None else block


def _is_readable(module: nn.Module) -> bool:
    """Whether a layer may do this attention module's work without calling it."""
    return stock_class(module) is nn.MultiheadAttention and is_bare(module) and not is_patched(nn.MultiheadAttention)


def _attending(module: Any, x: Tensor, memory: Tensor | None, masks: Masks, dropout: nn.Module) -> Block | Called:
    source, rate = x if memory is None else memory, dropout_rate(dropout)
    if rate is None or not (_is_readable(module) and attention.fits(module, x, source, source, masks)):
        return Called(partial(_call_attention, module, memory, masks), dropout)
    qkv = attention.projections(module, self_attention=memory is None)
    block = partial(
        attention_block,
        qkv=qkv if len(qkv) > 1 else qkv[0],
        out=Linear(module.out_proj.weight, module.out_proj.bias),
        num_heads=module.num_heads,
        memory=None if memory is None else attention.batch_first(module, memory),
        attention_dropout_p=float(module.dropout) if module.training else 0.0,
        dropout_p=rate,
        **attention.mask_options(masks, module.num_heads),
    )
    return block if module.batch_first and x.dim() == 3 else partial(_in_other_layout, block, module)


def _call_attention(module: nn.Module, memory: Tensor | None, masks: Masks, x: Tensor) -> Tensor:
    source = x if memory is None else memory
    options = {"attn_mask": masks.pairs, "key_padding_mask": masks.padding, "is_causal": bool(masks.is_causal)}
    return module(x, source, source, need_weights=False, **options)[0]


def _in_other_layout(block: Block, module: Any, x: Tensor, residual: Tensor | None, **norms: Any) -> Any:
    """`block` on [L, B, d] or [L, d]."""
    residual = None if residual is None else attention.batch_first(module, residual)
    result = block(attention.batch_first(module, x), residual=residual, **norms)
    if isinstance(result, Tensor):
        return attention.in_layout_of(module, result, x)
    return tuple(attention.in_layout_of(module, part, x) for part in result)
