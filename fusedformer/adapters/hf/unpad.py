"""Stacks of layers that drop their padding.

The stack's own `forward` still runs, so embeddings, positions, checkpointing and recorded outputs are the stock
ones. It is given a 4-D mask, which transformers passes on unread, and a `Packing` for its layers. The first layer
packs the real tokens, all run the fused blocks on them, and the last restores the shape.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import is_tracing

from fusedformer._torch_compat import allows_graph_breaks, in_functorch_transform
from fusedformer.adapters.adapter import Adapter, Fusions, install, stock_class
from fusedformer.adapters.conditions import is_bare
from fusedformer.adapters.hf.heads import READS, Reads, recognise_head
from fusedformer.adapters.hf.known_stacks import STACKS, Stack
from fusedformer.adapters.hf.layers import WholeLayer, follow
from fusedformer.adapters.hf.packing import PACKING, Packing, Tokens
from fusedformer.adapters.known_code import undecorated
from fusedformer.adapters.report import Entry
from fusedformer.adapters.sublayers import Called
from fusedformer.ops.backends import log_once
from fusedformer.ops.library import run_at_trace_time

_PART = "unpadding"
# Arguments that packing leaves as they are. Any other that is set may change what attention sees.
_HARMLESS = {
    *("token_type_ids", "position_ids", "inputs_embeds", "output_hidden_states", "tie_last_hidden_states"),
    *("use_cache", "return_dict", "num_items_in_batch", "shift_labels", "ignore_index", "labels"),
    *("attention_mask", "encoder_hidden_states", "encoder_attention_mask"),
}
_CACHES = ("cache", "past_key_values")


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
        if isinstance(parts, str):  # the stock code must never see packed tokens
            raise RuntimeError(f"swap: {type(module).__name__} changed during an unpadded call: {parts}")
        return self.whole.run_blocks(module, parts, packing.tokens.pack(x), arguments, packing)


@dataclass(frozen=True)
class Unpadded(Adapter):
    stack: Stack
    feeds_decoder: bool  # it is the encoder of a sequence-to-sequence model

    def fusions(self, module: Any) -> Fusions:
        return {_PART: self.obstacle(module)}

    def takes(self, module: Any, x: Any) -> bool:
        return True

    def run(self, module: Any, x: Any, arguments: dict[str, Any]) -> Any:
        reads = arguments.pop(READS, None)
        if torch.compiler.is_dynamo_compiling() and not _allows_graph_breaks():
            _log_padded(type(module).__name__, "one whole graph cannot read the mask; compile without fullgraph")
            return self.proceed(module, x, **arguments)
        unpadded = self._unpadded(module, x, arguments, None if self.feeds_decoder else reads)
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

    def obstacle(self, module: Any) -> str | None:
        """Why this stack, as it is now, cannot run on packed tokens."""
        holder = self.stack.layers.rpartition(".")[0]
        if not self.stack.code.matches(module):
            return "its code is patched"
        if self.stack.loop is not None and not (
            is_bare(follow(module, holder)) and self.stack.loop.matches(follow(module, holder))
        ):
            return f"{holder} is replaced or has hooks"
        if getattr(module.config, "is_causal", None) is not None:
            return "the config sets is_causal"
        rotary = getattr(module, "rotary_emb", None)
        if rotary is not None and not (is_bare(rotary) and type(rotary).__module__.startswith("transformers.")):
            return "rotary_emb is replaced or has hooks"
        causal = self.stack.is_causal(module)
        for layer, window in zip(
            follow(module, self.stack.layers), self.stack.window_of_each_layer(module), strict=False
        ):
            whole = _whole_layer(layer)
            if whole is None or "forward" in vars(layer):
                return f"{type(layer).__name__} is no layer that we know, or its forward is replaced"
            parts = whole.parts(layer)
            if isinstance(parts, str):
                return f"in {type(layer).__name__}, {parts}"
            if isinstance(parts.feed_forward, Called):
                return f"the MLP of {type(layer).__name__} is unknown or has hooks"
            attention = parts.attention
            if attention.module.is_causal != causal or attention.row.window_of(attention.module) != window:
                return "its attention and its masks disagree on what a token sees"
            for child in _descendants(layer):
                if not _treats_tokens_alone(child):
                    return f"{type(child).__name__} has hooks, or may need the batch's shape"
        return None

    @torch.compiler.disable
    def _unpadded(self, module: Any, ids: Any, arguments: dict[str, Any], reads: Reads | None) -> dict[str, Any] | None:
        """The arguments with which the stock `forward` runs unpadded, or None if this call must or may as well not."""
        if arguments.get("use_cache") if reads is None else reads.wants_cache:
            return None
        plan = self._plan(module, ids, arguments, reads or Reads(None))
        if isinstance(plan, str):
            return _log_padded(type(module).__name__, plan)
        return plan

    def _plan(self, module: Any, ids: Any, arguments: dict[str, Any], reads: Reads) -> dict[str, Any] | str | None:
        """A string says why padding stays, where that may surprise."""
        x = arguments.get("inputs_embeds") if ids is None else ids
        mask, memory = arguments.get("attention_mask"), arguments.get("encoder_hidden_states")
        memory_mask = None if memory is None else arguments.get("encoder_attention_mask")
        guess = reads.tokens if mask is None and self.stack.is_causal(module) else None
        if not isinstance(x, Tensor) or (mask is None and memory_mask is None and guess is None):
            return None
        if any(arguments.get(name) is not None for name in _CACHES):
            return None
        if mask is None and arguments.get("position_ids") is not None:  # they may mark packed documents
            return None
        for name, value in arguments.items():
            if not (value is None or name in _HARMLESS or (value is False and name == "output_attentions")):
                return f"it was given {name}"
        if module.config.output_attentions and arguments.get("output_attentions") is None:
            return "the config asks for attention weights"
        shape = x.shape[: 2 if ids is None else None]
        if not _is_padding_mask(mask, shape) or (
            memory is not None and not _is_padding_mask(memory_mask, memory.shape[:2])
        ):
            return "its mask is not [batch, length]"
        if not _can_wait_for(x):
            return "its mask cannot be read during a trace or a CUDA graph's capture"
        if any(not _broadcasts(marks, shape) for marks in (reads.positions, guess)):
            return "its labels do not have the shape of its input"

        mask, memory_mask, read, guess = _on_host(mask, memory_mask, reads.positions, guess)
        if reads.has_labels and read is not None:
            reads.count = int(read.sum())
        if guess is not None:
            mask = _through_last(guess | read)
        mask = torch.ones(shape, dtype=torch.bool, device="cpu") if mask is None else mask
        if memory is not None and memory_mask is None:
            memory_mask = torch.ones(memory.shape[:2], dtype=torch.bool, device="cpu")
        if not mask.any() or (mask.all() and (memory_mask is None or memory_mask.all())):
            return None
        problem = self.obstacle(module) or self._batch_obstacle(module, mask, memory_mask, read)
        if problem is not None:
            return problem

        layers = follow(module, self.stack.layers)
        records = arguments.get("output_hidden_states", module.config.output_hidden_states)
        is_private = not records and all(map(is_bare, layers))
        memory_tokens = None if memory_mask is None else Tokens(memory_mask, x.device)
        changes: dict[str, Any] = {
            PACKING: Packing(Tokens(mask, x.device), memory_tokens, layers[-1] if is_private else None),
            "attention_mask": mask[:, None, None].to(x.device, non_blocking=True),
        }
        if memory_tokens is not None:
            changes["encoder_attention_mask"] = memory_mask[:, None, None].to(x.device, non_blocking=True)
            changes["encoder_hidden_states"] = memory_tokens.pack(memory) if is_private else memory
        if reads.has_labels and module.training and self.stack.is_causal(module):
            changes["use_cache"] = False  # nobody asked for it, and filling it would split the attention block
        return arguments | changes

    def _batch_obstacle(self, module: Any, mask: Tensor, memory_mask: Tensor | None, read: Tensor | None) -> str | None:
        """Why dropping this batch's padding would change a result."""
        if read is not None and (read & ~mask).any():
            return "the head reads a padded position: a label lies on one, or the text is padded on the left"
        if getattr(module, "pooler", None) is not None and not mask[:, 0].all():
            return "the pooler reads a first token that is padding"
        source = mask if self.feeds_decoder else memory_mask
        if source is not None and not source.any(1).all():
            return "a source is empty, so stock cross-attention would read its padding"
        whole = _whole_layer(follow(module, self.stack.layers)[0])
        windows = self.stack.window_of_each_layer(module)
        counts_distance = whole.layer.relative_bias or any(window and window < mask.shape[1] for window in windows)
        if counts_distance and (_through_last(mask) & (mask.cumsum(1) > 0) & ~mask).any():
            return "the mask has holes, which a window or a relative position bias counts as distance"
        return None


def unpad_stacks(model: nn.Module, undo: ExitStack) -> list[Entry]:
    """Runs after every other adapter is installed."""
    entries = []
    for path, top in _outermost_models(model, ""):
        found = _recognise_all(top, path)
        problem = next((adapter for *_, adapter in found if isinstance(adapter, str)), None)
        if problem is not None:
            entries.append(Entry(path, type(top).__name__, _PART, problem))
            continue
        for name, module, adapter in found:
            _install_once(module, adapter, undo)
            if isinstance(adapter, Unpadded):
                for layer in follow(module, adapter.stack.layers):
                    whole = _whole_layer(layer)
                    if whole is not None:
                        _install_once(layer, PackedLayer(whole), undo)
                entries.append(Entry(name, type(module).__name__, _PART, adapter.obstacle(module), "unpadded"))
    return entries or [Entry("", type(model).__name__, _PART, "it holds no model of transformers")]


def _outermost_models(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The models that transformers defines. What a user's own code does with their output is the user's to judge."""
    if _defining_class(module) is not None:
        yield path, module
        return
    for name, child in module.named_children():
        yield from _outermost_models(child, f"{path}.{name}" if path else name)


def _defining_class(module: nn.Module) -> type | None:
    """The nearest class that is a model of transformers' own."""
    if not isinstance(module, PreTrainedModel):
        return None
    classes = (cls for cls in stock_class(module).__mro__ if cls.__module__.startswith("transformers.models."))
    return next((cls for cls in classes if cls.forward is not nn.Module.forward), None)


def _recognise_all(top: nn.Module, path: str) -> list[tuple[str, Any, Any]]:
    """(path, module, its adapter or why it has none). One unknown part may read the padding of all the others."""
    found, encoders = [], set()
    for name, module in top.named_modules(prefix=path):
        cls = _defining_class(module)
        if cls is None:
            continue
        stack = next((stack for stack in STACKS if stack.code.matches(module)), None)
        children = dict(module.named_children())
        if "encoder" in children and "decoder" in children:
            encoders.add(children["encoder"])
        code = undecorated(stock_class(module).forward)
        if "forward" in vars(module) or code is None or not code.__module__.startswith("transformers."):
            found.append((name, module, f"the forward of {cls.__name__} is replaced"))
        elif stack is not None:
            found.append((name, module, Unpadded(stack, feeds_decoder=module in encoders)))
        elif not any(map(_defining_class, children.values())):
            found.insert(0, (name, module, f"{cls.__name__} is no stack that we know"))
        elif any(
            _defining_class(child).__module__ != cls.__module__ for child in filter(_defining_class, children.values())
        ):
            found.append(
                (name, module, f"{cls.__name__} may read padded positions; if it does not, swap the model inside it")
            )
        elif not (cls.__name__.endswith("Model") and "encoder" in children):  # those only join their stacks
            found.append((name, module, recognise_head(module, cls)))
    return found


def _install_once(module: Any, adapter: Adapter, undo: ExitStack) -> None:
    if not any(type(other) is type(adapter) for other in getattr(module, "fused_by", ())):
        install(module, adapter, undo)


def _whole_layer(layer: nn.Module) -> Any:
    return next((adapter for adapter in getattr(layer, "fused_by", ()) if isinstance(adapter, WholeLayer)), None)


def _descendants(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield child
        yield from _descendants(child)


def _treats_tokens_alone(module: nn.Module) -> bool:
    """Whether a part of a layer gives the same for [T, d] as for [B, L, d]. A hook or a class of the user's may not."""
    return is_bare(module) and (
        isinstance(module, nn.Linear)
        or type(module).__module__.startswith(("torch.nn.", "transformers.", "peft.", "fusedformer."))
    )


def _is_padding_mask(mask: Any, shape: Sequence[int]) -> bool:
    return len(shape) == 2 and (mask is None or (type(mask) is Tensor and mask.shape == shape))


def _broadcasts(marks: Tensor | None, shape: Sequence[int]) -> bool:
    return marks is None or marks.shape in (shape, shape[1:], (1,))


def _can_wait_for(x: Tensor) -> bool:
    if is_tracing(x) or in_functorch_transform():
        return False
    return not x.is_meta


def _on_host(*masks: Tensor | None) -> list[Any]:
    """The masks as booleans on the host, at the cost of one wait for the device."""
    given = [mask for mask in masks if mask is not None]
    joined = torch.cat(
        [mask.flatten().to(given[0].device, torch.bool, non_blocking=given[0].is_cuda) for mask in given]
    )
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
