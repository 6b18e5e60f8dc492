"""Stacks of layers that drop their padding.

The stack's own `forward` still runs, so embeddings, positions, checkpointing and recorded outputs are the stock
ones. It is given a 4-D mask, which transformers passes on unread, and a `Packing` for its layers. The first layer
packs the real tokens, all run the fused blocks on them, and the last restores the shape.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.utils import is_tracing

from fusedformer._torch_compat import allows_graph_breaks, descendants, in_functorch_transform
from fusedformer.adapters.adapter import Adapter, Fusions, adapters_of
from fusedformer.adapters.conditions import is_bare
from fusedformer.adapters.hf.heads import READS, Reads
from fusedformer.adapters.hf.known_stacks import Stack
from fusedformer.adapters.hf.layers import WholeLayer, follow
from fusedformer.adapters.hf.packing import PACKING, Packing, Tokens
from fusedformer.adapters.hf.rope import RotaryTables
from fusedformer.adapters.sublayers import Called
from fusedformer.ops.support.backends import log_once
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.torch_path.linear import outruns_torch

# Arguments that packing leaves as they are. Any other that is set may change what attention sees.
_HARMLESS = {
    *("token_type_ids", "position_ids", "inputs_embeds", "output_hidden_states", "tie_last_hidden_states"),
    *("use_cache", "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "labels"),
    *("attention_mask", "encoder_hidden_states", "encoder_attention_mask"),
}
_CACHES = ("cache", "past_key_values")
_FEWEST_TOKENS_WORTH_THE_BLOCKS = 256
# What these packages put in a known layer treats each token alone. A class of the user's may need the batch's shape.
_TOKENWISE = ("torch.nn.", "transformers.", "peft.", "fusedformer.")


@dataclass(frozen=True)
class PackedLayer(Adapter):
    """Runs a layer on packed tokens if its stack says so, on any device and at any size."""

    whole: WholeLayer

    def fusions(self, module: Any) -> Fusions:
        return {}

    def takes(self, module: Any, x: Any) -> bool:
        return True

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        packing = arguments.pop(PACKING, None)
        if packing is None:
            return None
        parts = self.whole.parts(module)
        out = None if isinstance(parts, str) else self.whole.run_blocks(module, parts, x, arguments, packing)
        if out is None:  # the stock code must never run with the stand-in for the mask
            raise RuntimeError(f"swap: {type(module).__name__} changed in the middle of an unpadded call")
        return out


class _Masks(NamedTuple):
    """On the host, True for a real token."""

    tokens: Tensor
    memory: Tensor | None
    read: Tensor | None  # the positions that the head reads


@dataclass(frozen=True)
class Unpadded(Adapter):
    """Decides on each call whether the stack drops its padding."""

    stack: Stack
    feeds_decoder: bool  # it is the encoder of a sequence-to-sequence model

    def fusions(self, module: Any) -> Fusions:
        return {}

    def takes(self, module: Any, x: Any) -> bool:
        return True

    def run(self, module: Any, x: Any, arguments: dict[str, Any]) -> Any:
        reads = arguments.pop(READS, None)
        if torch.compiler.is_dynamo_compiling() and not _allows_graph_breaks():
            _log_padded(type(module).__name__, "one whole graph cannot read the mask; compile without fullgraph")
            return self.proceed(module, x, **arguments)
        unpadded = self._unpadded_arguments(module, x, arguments, None if self.feeds_decoder else reads)
        if unpadded is None:
            return self.proceed(module, x, **arguments)
        as_dict = unpadded.pop("return_dict", module.config.return_dict)
        output = self.proceed(module, x, **unpadded, return_dict=True)
        last = output.last_hidden_state
        if last.dim() == 2:  # LayerDrop has skipped the last layer
            masked = unpadded[PACKING].tokens.unpack(last)
        else:  # a last LayerNorm turns zeros into its bias
            masked = torch.where(unpadded["attention_mask"][:, 0].mT, last, 0)
        output["last_hidden_state"] = masked
        if output.get("hidden_states"):
            output["hidden_states"] = tuple(masked if state is last else state for state in output.hidden_states)
        return output.to_tuple() if as_dict is False else output

    @torch.compiler.disable
    def _unpadded_arguments(self, module: Any, ids: Any, arguments: dict[str, Any], reads: Reads | None) -> Any:
        """The arguments with which the stock `forward` runs unpadded, or None if it should run as it was called."""
        if reads is None:
            reads = Reads(None)
            reads.wants_cache = bool(arguments.get("use_cache"))
        x = arguments.get("inputs_embeds") if ids is None else ids
        if not isinstance(x, Tensor) or not self._may_have_padding(module, arguments, reads):
            return None
        shape = x.shape[:-1] if ids is None else x.shape
        if (problem := _call_obstacle(module, x, shape, arguments, reads)) is not None:
            return _log_padded(type(module).__name__, problem)
        problem = self.obstacle(module)  # before the wait, while the GPU is still busy
        masks = self._read_masks(module, shape, arguments, reads)
        is_full = all(mask is None or mask.all() for mask in (masks.tokens, masks.memory))
        if not masks.tokens.any() or (is_full and not _gains_without_padding(module, shape)):
            return None
        if (problem := problem or self._batch_obstacle(module, masks)) is not None:
            return None if is_full else _log_padded(type(module).__name__, problem)

        layers = self.stack.layers_of(module)
        records = arguments.get("output_hidden_states", module.config.output_hidden_states)
        is_watched = records or not all(map(is_bare, layers))
        tokens = Tokens(masks.tokens, x.device)
        memory = None if masks.memory is None else Tokens(masks.memory, x.device)
        changes: dict[str, Any] = {
            PACKING: Packing(tokens, memory, None if is_watched else layers[-1]),
            "attention_mask": tokens.mask[:, None, None],
        }
        if memory is not None:
            changes["encoder_attention_mask"] = memory.mask[:, None, None]
            if not is_watched:
                changes["encoder_hidden_states"] = memory.pack(arguments["encoder_hidden_states"])
        if reads.has_labels and module.training and self.stack.is_causal(module):
            changes["use_cache"] = False  # nobody asked for it, and filling it would split the attention block
        return arguments | changes

    def _may_have_padding(self, module: Any, arguments: dict[str, Any], reads: Reads) -> bool:
        """Generation, which passes or asks for a KV cache, runs padded."""
        if reads.wants_cache or any(arguments.get(name) is not None for name in _CACHES):
            return False
        if arguments.get("attention_mask") is not None:
            return True
        if arguments.get("position_ids") is not None:  # without a mask, they mark packed documents
            return False
        return arguments.get("encoder_attention_mask") is not None or reads.tokens is not None

    def _read_masks(self, module: Any, shape: torch.Size, arguments: dict[str, Any], reads: Reads) -> _Masks:
        mask, memory = arguments.get("attention_mask"), arguments.get("encoder_hidden_states")
        marks = reads.tokens if mask is None and self.stack.is_causal(module) else None
        mask, memory_mask, read, marks = _on_host(mask, arguments.get("encoder_attention_mask"), reads.positions, marks)
        if reads.has_labels and read is not None:
            reads.count = int(read.sum())
        if mask is None:
            mask = _all_real(shape) if marks is None else _through_last(marks | read)
        if memory is None:
            return _Masks(mask, None, read)
        return _Masks(mask, _all_real(memory.shape[:2]) if memory_mask is None else memory_mask, read)

    def obstacle(self, module: Any) -> str | None:
        """Why this stack, as it is now, cannot run on packed tokens."""
        stack = self.stack
        if not stack.code.matches(module):
            return "its code is patched"
        if stack.loop is not None:
            name = stack.layers.partition(".")[0]
            if not (is_bare(follow(module, name)) and stack.loop.matches(follow(module, name))):
                return f"{name} is replaced or has hooks"
        if getattr(module.config, "is_causal", None) is not None:
            return "the config sets is_causal"
        if hasattr(module, "rotary_emb") and not (is_bare(module.rotary_emb) and RotaryTables.fits(module.rotary_emb)):
            return "rotary_emb is unknown or has hooks"
        causal = stack.is_causal(module)
        for layer, window in zip(stack.layers_of(module), stack.window_of_each_layer(module), strict=False):
            if (problem := _layer_obstacle(layer, causal, window)) is not None:
                return f"in {type(layer).__name__}, {problem}"
        return None

    def _batch_obstacle(self, module: Any, masks: _Masks) -> str | None:
        """Why dropping this batch's padding would change a result."""
        mask, layer = masks.tokens, whole_layer(self.stack.layers_of(module)[0]).layer
        if masks.memory is not None and layer.cross_attention is None:
            return "its cross-attention is not one that we know"
        if masks.read is not None and (masks.read & ~mask).any():
            return "the head reads a padded position: a label lies on one, or the text is padded on the left"
        if getattr(module, "pooler", None) is not None and not mask[:, 0].all():
            return "the pooler reads a first token that is padding"
        source = mask if self.feeds_decoder else masks.memory
        if source is not None and not source.any(1).all():
            return "a source is empty, so stock cross-attention would read its padding"
        has_window = any(window and window < mask.shape[1] for window in self.stack.window_of_each_layer(module))
        if (has_window or layer.relative_bias) and (_through_last(mask) & (mask.cumsum(1) > 0) & ~mask).any():
            return "the mask has holes, which a window or a relative position bias counts as distance"
        return None


def _gains_without_padding(module: nn.Module, shape: torch.Size) -> bool:
    """On a CPU only packed layers reach the blocks, whose matmuls may repay the packing by themselves."""
    return shape.numel() >= _FEWEST_TOKENS_WORTH_THE_BLOCKS and outruns_torch(next(module.parameters()))


def _call_obstacle(module: Any, x: Tensor, shape: torch.Size, arguments: dict[str, Any], reads: Reads) -> str | None:
    for name, value in arguments.items():
        if not (value is None or name in _HARMLESS or (value is False and name == "output_attentions")):
            return f"it was given {name}"
    if module.config.output_attentions and arguments.get("output_attentions") is None:
        return "the config asks for attention weights"
    memory = arguments.get("encoder_hidden_states")
    if not _is_padding_mask(arguments.get("attention_mask"), shape) or not _is_padding_mask(
        arguments.get("encoder_attention_mask"), shape if memory is None else memory.shape[:-1]
    ):
        return "its mask is not [batch, length]"
    if any(
        marks is not None and marks.shape not in (shape, shape[1:], (1,)) for marks in (reads.positions, reads.tokens)
    ):
        return "its labels do not have the shape of its input"
    if is_tracing(x) or in_functorch_transform() or x.is_meta:
        return "its mask cannot be read during a trace or a CUDA graph's capture"
    return None


def _layer_obstacle(layer: nn.Module, causal: bool, window: int | None) -> str | None:
    whole = whole_layer(layer)
    if whole is None or "forward" in vars(layer):
        return "the code is not code that we know"
    parts = whole.parts(layer)
    if isinstance(parts, str):
        return parts
    if isinstance(parts.feed_forward, Called):
        return "the MLP is unknown or has hooks"
    attention = parts.attention
    if attention.module.is_causal != causal or attention.row.window_of(attention.module) != window:
        return "attention and the masks disagree on what a token sees"
    for child in descendants(layer):
        if not (is_bare(child) and (type(child).__module__.startswith(_TOKENWISE) or isinstance(child, nn.Linear))):
            return f"{type(child).__name__} has hooks, or may need the batch's shape"
    return None


def whole_layer(layer: nn.Module) -> Any:
    return next((adapter for adapter in adapters_of(layer) if isinstance(adapter, WholeLayer)), None)


def _is_padding_mask(mask: Any, shape: torch.Size) -> bool:
    return len(shape) == 2 and (mask is None or (type(mask) is Tensor and mask.shape == shape))


def _all_real(shape: torch.Size) -> Tensor:
    return torch.ones(shape, dtype=torch.bool, device="cpu")


def _on_host(*masks: Tensor | None) -> list[Any]:
    """The masks as booleans on the host, at the cost of one wait for the device."""
    given = [mask for mask in masks if mask is not None]
    device = next((mask.device for mask in given if not mask.is_cpu), given[0].device)
    joined = torch.cat([mask.flatten().to(device, torch.bool, non_blocking=mask.is_cpu) for mask in given])
    pieces = iter(joined.cpu().split([mask.numel() for mask in given]))
    return [None if mask is None else next(pieces).view(mask.shape) for mask in masks]


def _through_last(marks: Tensor) -> Tensor:
    """True from the start of each row to its last True."""
    return marks.flip(1).cumsum(1).flip(1) > 0


@run_at_trace_time
def _allows_graph_breaks() -> bool:
    return allows_graph_breaks()


@run_at_trace_time
def _log_padded(name: str, reason: str) -> None:
    log_once(f"swap: {name} computes its padding in some calls, because {reason}")
