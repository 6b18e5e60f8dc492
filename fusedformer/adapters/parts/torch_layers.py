"""The Transformer layers of torch.nn as the typed sublayers.

Their wiring is torch's documented one. Their norms, dropouts and MLP, which users replace, are observed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer._torch_compat import as_float_mask, is_causal_mask
from fusedformer.adapters.comparing import Example
from fusedformer.adapters.gating import should_fuse
from fusedformer.adapters.installing import Adapter, stock_class
from fusedformer.adapters.matching.layers import ChildPlan, LayerPlan, SublayerPlan
from fusedformer.adapters.matching.mlps import find_mlp
from fusedformer.adapters.matching.norms import norm_between
from fusedformer.adapters.matching.reader import Reader
from fusedformer.adapters.observing.graph import Observation
from fusedformer.adapters.observing.signatures import Arguments
from fusedformer.adapters.parts import torch_attention as attention
from fusedformer.adapters.parts.describing import Part
from fusedformer.adapters.parts.layer import Child, Layer, Sublayer, bind_layer, run_sublayers
from fusedformer.adapters.parts.torch_attention import Masks
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.blocks import AttentionBatch, AttentionSublayer, Projection
from fusedformer.ops.support.guard import is_patched, is_plain

LAYERS = nn.TransformerEncoderLayer, nn.TransformerDecoderLayer
_ATTENTIONS = "self_attn", "multihead_attn"


def _parts_of(layer: Any, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns what each norm makes of `x`; and what each attention's dropout does, and then the MLP."""
    count = 3 if isinstance(layer, nn.TransformerDecoderLayer) else 2
    dropped = [getattr(layer, f"dropout{number}")(x) for number in range(1, count)]
    return [getattr(layer, f"norm{number + 1}")(x) for number in range(count)], [*dropped, layer._ff_block(x)]


def _match(observation: Observation) -> LayerPlan:
    reader = Reader(observation)
    layer: Any = reader.root.module
    stock: Any = next(cls for cls in LAYERS if isinstance(layer, cls))
    blocks = [
        getattr(layer, name, layer.forward).__func__ for name in ("_sa_block", "_mha_block") if hasattr(stock, name)
    ]
    if any(is_patched(method, "torch.nn") for method in (stock.forward, *blocks)):
        raise Refusal("one of its methods is overridden or patched")
    steps = []
    for index, (normed, branch_output) in enumerate(zip(*reader.root.result, strict=True)):
        norm = norm_between(reader, reader.x, normed)
        value, dropout_p = reader.peel_dropout(branch_output)
        is_mlp = index == len(blocks)
        branch, source = find_mlp(reader, value) if is_mlp else (ChildPlan(_ATTENTIONS[index], (), 0), value)
        if source is not reader.x or (norm.dtype != reader.x.dtype and not layer.norm_first):
            raise Refusal("a dropout or a norm does something unusual")
        pre_norm, post_norm = (norm, None) if layer.norm_first else (None, norm)
        steps.append(SublayerPlan(branch, True, pre_norm, post_norm, dropout_p))
    reader.finish()
    return LayerPlan(tuple(steps), None)


class _Description(NamedTuple):
    layer: Layer  # which calls each attention module
    self_attention: AttentionSublayer | None  # cross-attention holds views of its weights, so each call builds its own


def _bind(module: nn.Module, plan: LayerPlan) -> _Description:
    layer = bind_layer(module, plan)
    first: Any = layer.sublayers[0]
    is_stacked = _is_readable(first.module) and first.module._qkv_same_embed_dim
    return _Description(layer, _as_sublayer(first, is_cross=False) if is_stacked else None)


def _is_readable(module: nn.Module) -> bool:
    """Whether a layer may do this attention module's work without calling it."""
    if stock_class(module) is not nn.MultiheadAttention or is_patched(nn.MultiheadAttention.forward, "torch.nn"):
        return False
    return is_plain(module)


def _as_sublayer(child: Any, is_cross: bool) -> AttentionSublayer:
    module = child.module
    return AttentionSublayer(
        attention.projections(module, self_attention=not is_cross),
        Projection(module.out_proj.weight, module.out_proj.bias),
        module.num_heads,
        module.num_heads,
        child.residual,
        attention_dropout_p=float(module.dropout) if module.training else 0.0,
    )


@dataclasses.dataclass(frozen=True)
class TorchLayer(Part):
    match = staticmethod(_match)
    bind = staticmethod(_bind)

    @staticmethod
    def code(module: nn.Module) -> Callable[..., Any]:
        return _parts_of

    @staticmethod
    def observed(arguments: Arguments) -> Arguments:
        return {0: arguments[0]}

    @staticmethod
    def example(arguments: Arguments) -> Example:
        """The whole batch, which may lie on either axis."""
        return Example(arguments)

    def takes(self, module: nn.Module, x: Any) -> bool:
        return should_fuse("swap", x, at_any_size=module.training) and x.dim() in (2, 3)

    def apply(self, module: Any, description: _Description, arguments: Arguments) -> Tensor | None:
        x = arguments[0]
        if isinstance(module, nn.TransformerDecoderLayer):
            if arguments.get("memory") is None:
                return None
            calls = [
                (None, _masks(arguments, "tgt", "tgt_")),
                (arguments["memory"], _masks(arguments, "memory", "memory_")),
            ]
        else:
            masks = _masks(arguments, "src", "")
            if description.self_attention is None:  # a user's code expects floats
                masks = Masks(as_float_mask(masks.padding, x), as_float_mask(masks.pairs, x), masks.is_causal)
            calls = [(None, masks)]

        layout = module.self_attn
        sublayers: list[Sublayer] = list(description.layer.sublayers)
        inputs: list[Any] = [None] * len(sublayers)
        for index, (memory, masks) in enumerate(calls):
            child: Any = sublayers[index]
            source = x if memory is None else memory
            is_alike = _is_readable(child.module) and child.module.batch_first == layout.batch_first
            if is_alike and attention.fits(child.module, x, source, source, masks):
                known = description.self_attention if memory is None else None
                sublayers[index] = known or _as_sublayer(child, is_cross=memory is not None)
                memory = None if memory is None else attention.batch_first(layout, memory)
                inputs[index] = AttentionBatch(memory=memory, **attention.mask_options(masks, child.module.num_heads))
            else:
                inputs[index] = functools.partial(_call_attention, child, layout, x, memory, masks)
        return attention.in_layout_of(layout, run_sublayers(sublayers, attention.batch_first(layout, x), inputs), x)


def _masks(arguments: Arguments, side: str, causal_prefix: str) -> Masks:
    padding = arguments.get(f"{side}_key_padding_mask")
    return Masks(padding, arguments.get(f"{side}_mask"), arguments.get(f"{causal_prefix}is_causal"))


def _call_attention(child: Child, layout: Any, like: Tensor, memory: Tensor | None, masks: Masks, x: Tensor) -> Tensor:
    """`x` and the result have the batch first."""
    x = attention.in_layout_of(layout, x, like)
    source = x if memory is None else memory
    options = {"attn_mask": masks.pairs, "key_padding_mask": masks.padding, "is_causal": bool(masks.is_causal)}
    return attention.batch_first(layout, child.module(x, source, source, need_weights=False, **options)[0])


@dataclasses.dataclass(frozen=True)
class TorchEncoder(Adapter):
    """Hands its layers boolean masks as they are. Torch's would turn them into float biases, which cost more."""

    def takes(self, module: nn.Module, x: Any) -> bool:
        return should_fuse("swap", x, at_any_size=module.training)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        layers = module.layers
        if (
            is_patched(nn.TransformerEncoder.forward, "torch.nn")
            or is_patched(nn.TransformerEncoderLayer.forward, "torch.nn")
            or (module.use_nested_tensor and not layers[0].training)  # torch may drop the padding, and return zeros
            or not all(stock_class(layer) is nn.TransformerEncoderLayer and is_plain(layer) for layer in layers)
        ):
            return None
        mask = arguments.get("mask")
        padding = arguments.get("src_key_padding_mask")
        causal = arguments.get("is_causal")
        if causal is None and mask is not None:
            causal = is_causal_mask(mask, x, layers[0].self_attn.batch_first)
        for layer in layers:
            x = layer(x, src_mask=mask, is_causal=bool(causal), src_key_padding_mask=padding)
        return x if module.norm is None else module.norm(x)
