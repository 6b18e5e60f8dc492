"""The few shapes that Hugging Face modules come in. `hf_families` fills in each family's attribute names.

An adapter takes over one method. It gets the call's input, and the other arguments by name so that it can pass
them on whatever this version of transformers calls them. Where it returns None, the stock method runs.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.adapters.adapter import Adapter, Fusions
from fusedformer.adapters.conditions import class_path, is_bare
from fusedformer.adapters.mlp import Mlp
from fusedformer.adapters.norms import Dropout, add_and_norm, drop
from fusedformer.adapters.residual import Sublayer, block_fusions, run_block


def follow(module: nn.Module, path: str) -> Any:
    for name in path.split("."):
        module = getattr(module, name)
    return module


def is_stock(owner: nn.Module, child: nn.Module) -> bool:
    """Whether `child` comes from the model's own file, and is not a user's replacement."""
    fused = next(cls for cls in type(owner).__mro__ if "fused_by" in vars(cls))  # FSDP derives a class of its own
    return type(child).__module__ == fused.__module__


def can_skip(owner: nn.Module, paths: tuple[str, ...]) -> bool:
    """Whether `owner` may do the work of these children itself."""
    return all(is_stock(owner, follow(owner, path)) and is_bare(follow(owner, path)) for path in paths)


def _can_call_by_keyword(owner: nn.Module, attention: nn.Module) -> bool:
    """A hook or a subclass may count on getting each argument just as the stock block passes it."""
    return is_stock(owner, attention) and not (attention._forward_pre_hooks or attention._forward_hooks_with_kwargs)


def _dropout(owner: nn.Module, path: str | None) -> Dropout:
    dropout = 0.0 if path is None else follow(owner, path)
    return dropout if isinstance(dropout, nn.Module) or owner.training else 0.0


@dataclass(frozen=True)
class FeedForward(Adapter):
    up: str
    activation: str
    down: str
    gate: str | None = None
    hidden_dropout: str | None = None
    output_dropout: str | None = None
    method: str = "forward"

    def of(self, module: nn.Module) -> Mlp:
        up, activation, down = follow(module, self.up), follow(module, self.activation), follow(module, self.down)
        gate = None if self.gate is None else follow(module, self.gate)
        return Mlp(up, activation, down, _dropout(module, self.hidden_dropout), gate)

    def fusions(self, module: Any) -> Fusions:
        return self.of(module).fusions()

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        return drop(_dropout(module, self.output_dropout), self.of(module).run(x))


@dataclass(frozen=True)
class BertOutput(Adapter):
    """A projection, then dropout + add + norm with the residual that the caller hands in."""

    def fusions(self, module: Any) -> Fusions:
        return block_fusions([module.LayerNorm])

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        return add_and_norm(module.LayerNorm, module.dense(x), arguments["input_tensor"], module.dropout)


@dataclass(frozen=True)
class BertFeedForward(Adapter):
    """The feed-forward sublayer, which BERT spreads over two modules."""

    method = "feed_forward_chunk"
    mlp = FeedForward("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense")

    def covers(self, module: Any) -> tuple[str, ...]:
        return ("intermediate",)

    def fusions(self, module: Any) -> Fusions:
        if not can_skip(module, ("intermediate", "output")):
            return {"feed-forward": "intermediate or output is replaced or has hooks"}
        return self.mlp.fusions(module)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        if not can_skip(module, ("intermediate", "output")):
            return None
        return add_and_norm(module.output.LayerNorm, self.mlp.of(module).run(x), x, module.output.dropout)


_FOREIGN_ATTENTION: Fusions = {"add + norm": "a sublayer is replaced or has hooks"}


@dataclass(frozen=True)
class Block(Adapter):
    """Self-attention, perhaps cross-attention, and a feed-forward: each with its norm, as (branch, norm)."""

    norm_first: bool
    attention: tuple[str, str]
    mlp: tuple[str | FeedForward, str]
    cross_attention: tuple[str, str] | None = None
    dropout: str | None = None
    clamps_fp16: bool = False

    def _is_stock(self, module: nn.Module) -> bool:
        pairs = [self.attention] if self.cross_attention is None else [self.attention, self.cross_attention]
        return all(_can_call_by_keyword(module, follow(module, path)) for path, _ in pairs)

    def fusions(self, module: Any) -> Fusions:
        if not self._is_stock(module):
            return _FOREIGN_ATTENTION
        norms = [follow(module, pair[1]) for pair in (self.attention, self.cross_attention, self.mlp) if pair]
        return block_fusions(norms) | ({} if isinstance(self.mlp[0], str) else self.mlp[0].fusions(module))

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        memory = arguments.pop("encoder_hidden_states", None)
        memory_mask = arguments.pop("encoder_attention_mask", None)
        if not self._is_stock(module) or (memory is not None and self.cross_attention is None):
            return None
        dropout = _dropout(module, self.dropout)

        def attending(pair: tuple[str, str], keywords: dict[str, Any]) -> Sublayer:
            attention = follow(module, pair[0])
            return Sublayer(lambda hidden: attention(hidden, **keywords)[0], dropout, follow(module, pair[1]))

        sublayers = [attending(self.attention, arguments)]
        if memory is not None and self.cross_attention is not None:
            keywords = {**arguments, "key_value_states": memory, "attention_mask": memory_mask}
            sublayers.append(attending(self.cross_attention, keywords))
        mlp, norm = self.mlp
        branch = follow(module, mlp) if isinstance(mlp, str) else mlp.of(module).run
        out = run_block(x, [*sublayers, Sublayer(branch, dropout, follow(module, norm))], self.norm_first)
        if self.clamps_fp16 and out.dtype == torch.float16:
            limit = torch.finfo(torch.float16).max - 1000
            clamped = out.clamp(-limit, limit)
            # Whisper always clamps; the post-norm families do so only once a value is not finite.
            return clamped if self.norm_first else torch.where(out.isfinite().all(), out, clamped)
        return out


@dataclass(frozen=True)
class T5Block(Adapter):
    """Each of T5's sublayers is a module that starts with its norm and ends with its add, so fusing spans them."""

    def _is_stock(self, module: Any) -> bool:
        if not can_skip(module, tuple(f"layer.{index}" for index in range(len(module.layer)))):
            return False
        return _can_call_by_keyword(module, module.layer[0].SelfAttention) and (
            not module.is_decoder or _can_call_by_keyword(module, module.layer[1].EncDecAttention)
        )

    def fusions(self, module: Any) -> Fusions:
        if not self._is_stock(module):
            return _FOREIGN_ATTENTION
        return block_fusions(layer.layer_norm for layer in module.layer)

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        if x.dtype == torch.float16 or not self._is_stock(module):  # in fp16, a clamp parts each add from its norm
            return None
        mask, bias = arguments.pop("attention_mask", None), arguments.pop("position_bias", None)
        memory = arguments.pop("encoder_hidden_states", None)
        memory_mask = arguments.pop("encoder_attention_mask", None)
        memory_bias = arguments.pop("encoder_decoder_position_bias", None)
        biases = [None, None]

        def attending(index: int, attention: nn.Module, **keywords: Any) -> Sublayer:
            def branch(hidden: Tensor) -> Tensor:
                out, biases[index], _ = attention(hidden, **keywords, **arguments)
                return out

            return Sublayer(branch, module.layer[index].dropout, module.layer[index].layer_norm)

        sublayers = [attending(0, module.layer[0].SelfAttention, mask=mask, position_bias=bias)]
        if module.is_decoder and memory is not None:
            cross = module.layer[1].EncDecAttention
            sublayers.append(attending(1, cross, mask=memory_mask, key_value_states=memory, position_bias=memory_bias))
        last = module.layer[-1]
        out = run_block(x, [*sublayers, Sublayer(last.DenseReluDense, last.dropout, last.layer_norm)], norm_first=True)
        return out, *biases


def recognise(module: nn.Module) -> Adapter | None:
    """The adapter of a whole layer, if `module` is one that we know."""
    from fusedformer.adapters.hf.families import ADAPTERS

    return ADAPTERS.get(class_path(type(module)))
