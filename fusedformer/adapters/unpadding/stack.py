"""A stack of layers that drops its padding.

The stack's own `forward` still runs, so embeddings, positions, checkpointing and recorded outputs are the stock ones.
The first layer packs the real tokens, and the last restores the shape.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer._torch_compat import never_compiled
from fusedformer.adapters.cuda_graphs.stack import graphs_of
from fusedformer.adapters.gating import is_ordinary, keeps_gpu_busy, this_thread
from fusedformer.adapters.installing import Adapter
from fusedformer.adapters.observing.signatures import arguments_of, signature_of
from fusedformer.adapters.refusal import Refusal
from fusedformer.adapters.unpadding.batches import Flags, Masks, check_readers, check_shapes, read_masks
from fusedformer.adapters.unpadding.description import StackDescription, describe_stack
from fusedformer.adapters.unpadding.heads import Reads, can_break_graph, current_reads
from fusedformer.adapters.unpadding.layers import StackCall, this_stack
from fusedformer.adapters.unpadding.noting import NotedLayers
from fusedformer.adapters.unpadding.packing import (
    SIGNIFICANT_BITS,
    NeedsMasks,
    Packing,
    RunPadded,
    tokens_for_graphs,
)
from fusedformer.adapters.unpadding.readers import watch_of
from fusedformer.log import log_once
from fusedformer.ops.packing import HostTokens
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.library import run_at_trace_time
from fusedformer.ops.torch_path.linear import outruns_torch

_LEAST_WORK_WORTH_THE_BLOCKS = 2**22  # tokens x width^2, on a CPU


@dataclasses.dataclass(frozen=True)
class Unpadded(Adapter):
    """Decides on each call whether the stack drops its padding. The fields are what the swap observed."""

    width: int
    is_causal: bool
    reads_first_token: bool
    is_all_blocks: bool
    feeds_decoder: bool  # it is the encoder of a sequence-to-sequence model
    check: bool
    cuda_graph: bool = False

    def takes(self, module: Any, x: Any) -> bool:
        return True

    def run(self, module: Any, x: Any, arguments: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling() and not can_break_graph():
            return _log_padded(type(module).__name__, "one whole graph cannot read the mask; compile without fullgraph")
        return self._run_eagerly(module, x, arguments)

    @never_compiled
    def _run_eagerly(self, stack: Any, ids: Any, arguments: dict[str, Any]) -> Any:
        """Returns None if the stock code should run as it was called."""
        reads = None if self.feeds_decoder else current_reads()
        if reads is None:
            reads = Reads(wants_cache=bool(arguments.get("use_cache")))
        x = arguments.get("inputs_embeds") if ids is None else ids
        if not isinstance(x, Tensor) or not x.numel() or not self._may_pack(x, arguments, reads):
            return None
        masks = None
        try:
            masks = self._read_masks(stack, x, arguments, reads)
            if masks.count and self._gains(stack, x, masks):
                return self._run_packed(stack, ids, x, arguments, masks, reads)
        except Refusal as refusal:
            if masks is None or not masks.is_full or self._wants_graph(x):
                _log_padded(type(stack).__name__, str(refusal))
            return None
        if not masks.count or not masks.has_padding:
            return None
        return self._with_zeros(stack, self.proceed(stack, ids, **arguments), masks)

    def _wants_graph(self, x: Tensor) -> bool:
        return self.cuda_graph and x.is_cuda

    def _may_pack(self, x: Tensor, arguments: dict[str, Any], reads: Reads) -> bool:
        """Generation, which passes or asks for a KV cache, runs padded."""
        if reads.wants_cache or any(hasattr(value, "get_seq_length") for value in arguments.values()):
            return False
        if arguments.get("attention_mask") is not None:
            return True
        if arguments.get("position_ids") is not None:  # without a mask, they mark packed documents
            return False
        if self._wants_graph(x) or arguments.get("encoder_attention_mask") is not None:
            return True
        return reads.needed is not None and self.is_causal

    def _read_masks(self, stack: Any, x: Tensor, arguments: dict[str, Any], reads: Reads) -> Masks:
        if _option(stack, arguments, "output_attentions"):
            raise Refusal("the attention weights are wanted")
        if arguments.get("cu_seq_lens_q") is not None:
            raise Refusal("it was given packed documents")
        if x.is_meta or not (is_ordinary(x) and can_read_values(x)):
            raise Refusal("its mask cannot be read during a trace or a CUDA graph's capture")
        shape = x.shape[:-1] if x.is_floating_point() else x.shape
        check_shapes(shape, arguments, reads)
        pad_id = None if self.is_causal or x.is_floating_point() else getattr(stack.config, "pad_token_id", None)
        masks = read_masks(shape, None if pad_id is None else x, arguments, reads)
        if self.check:
            watch_of(stack).test_arrivals()
        if not masks.is_full:
            check_readers(masks, pad_id, self.reads_first_token, self.feeds_decoder)
        return masks

    def _gains(self, stack: Any, x: Tensor, masks: Masks) -> bool:
        """Whether packing this batch is likely to be the faster."""
        if self._wants_graph(x):
            return True
        if not x.is_cuda:
            if not masks.is_full:
                return True
            # Only packed layers reach the blocks, whose matmuls may repay the packing by themselves.
            return masks.count * self.width**2 >= _LEAST_WORK_WORTH_THE_BLOCKS and outruns_torch(_first_weight(stack))
        if masks.is_full:
            return False
        # The blocks take less host time than stock layers, unless a decoder's KV cache splits them.
        if self.is_all_blocks and (stack.training or not self.is_causal):
            return True
        return keeps_gpu_busy(masks.tokens.size * self.width**2, _first_weight(stack))

    def _run_packed(
        self, stack: Any, ids: Any, x: Tensor, arguments: dict[str, Any], masks: Masks, reads: Reads
    ) -> Any:
        tokens = self._tokens_of(masks.tokens, x, masks)
        memory = None if masks.memory is None else self._tokens_of(masks.memory, x, masks)
        is_derived = arguments.get("attention_mask") is None
        if is_derived:
            arguments = arguments | {"attention_mask": tokens.mask.long()}
        if reads.has_labels and stack.training and self.is_causal:
            arguments = arguments | {"use_cache": False}  # nobody asked for it, and filling it would split attention
        observed = arguments_of((ids,), arguments | {"use_cache": False})
        signature = signature_of(observed, 0 if ids is x else "inputs_embeds", tokens.shape)
        description = describe_stack(stack, signature)
        plan = description.plan
        if (plan.reads_first_token and not self.reads_first_token) or (
            is_derived and reads.needed is not None and not plan.is_causal
        ):
            raise Refusal("it has changed since the swap")

        packing = Packing(tokens, memory, masks.has_holes, shares_results=not description.is_checkpointed)
        stand_ins = description.stand_ins(packing, masks.extent)
        call = self._prepare(stack, arguments, description, packing)
        outer = this_stack.call
        this_stack.call = call
        try:
            output = self.proceed(stack, ids, **arguments | stand_ins)
        except NeedsMasks:
            description.stop_stand_ins()
            return self._run_packed(stack, ids, x, arguments, masks, reads)
        except RunPadded:
            description.read_masks_again()
            raise
        finally:
            this_stack.call = outer
        if call.calls_left:
            raise Refusal("it called fewer layers than it was observed to")
        this_thread.packed_calls += 1
        if packing.has_masks:
            description.learn(stack, packing, masks.longest)
        return self._with_zeros(stack, output, masks, call)

    def _prepare(
        self, stack: Any, arguments: dict[str, Any], description: StackDescription, packing: Packing
    ) -> StackCall:
        plan = description.plan
        records = _option(stack, arguments, "output_hidden_states")
        call = StackCall(packing, description.routes, description.known_layers, self.check)
        call.calls_left = plan.layer_calls if plan.is_direct and not records else None
        if self._wants_graph(packing.tokens.places):
            _ask_for_graph(stack, description, call)
        return call

    def _tokens_of(self, mask: Flags, x: Tensor, masks: Masks) -> HostTokens:
        if self._wants_graph(x):
            return tokens_for_graphs(mask, x.device, has_memory=masks.memory is not None)
        return HostTokens(mask, x.device, SIGNIFICANT_BITS)

    def _with_zeros(self, stack: nn.Module, output: Any, masks: Masks, call: StackCall | None = None) -> Any:
        """Return the output with zeros at the padding of its hidden states. A last LayerNorm would leave its bias."""
        if not masks.has_padding:
            return output
        zeroed: dict[int, Tensor] = {}

        def zero(state: Any) -> Any:
            if not isinstance(state, Tensor) or state.shape[:-1] != masks.tokens.shape or not state.is_floating_point():
                return state
            if id(state) not in zeroed:  # a layer's own result stays, or it would lie off the way to the loss
                has_zeros = call is not None and call.has_unpacked(state)
                zeroed[id(state)] = state if has_zeros else _masked(state, masks.tokens)
                if self.check:
                    watch_of(stack).watch(zeroed[id(state)], masks.tokens)
            return zeroed[id(state)]

        if type(output) is tuple:
            return tuple(_map_states(zero, item) for item in output)
        return _map_states(zero, output)


def _map_states(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a part of a stack's output, with `function` applied to whatever may be a layer's result."""
    if type(value) is tuple and value:  # all hidden states. The first is the embedding, which is the stock one
        return value[0], *map(function, value[1:])
    if isinstance(value, dict):
        for name, item in list(value.items()):
            if (new := _map_states(function, item)) is not item:
                value[name] = new
    return function(value)


def _option(stack: Any, arguments: dict[str, Any], name: str) -> bool:
    value = arguments.get(name)
    return bool(getattr(stack.config, name, False) if value is None else value)


def _masked(state: Tensor, mask: Flags) -> Tensor:
    is_real = torch.from_numpy(mask[..., None]).to(state.device, non_blocking=True)
    return torch.where(is_real, state, 0)


def _ask_for_graph(stack: nn.Module, description: StackDescription, call: StackCall) -> None:
    graphs = graphs_of(stack)
    if description.interference is not None:
        graphs.log_eager(description.interference)
    elif call.calls_left is None:
        graphs.log_eager("it records, skips or reworks the results of its layers")
    else:
        call.noted = NotedLayers(graphs, description.plan, call.check)


def _first_weight(stack: nn.Module) -> Tensor:
    """A replica of `nn.DataParallel` lists no parameters."""
    weights = (getattr(module, "weight", None) for module in stack.modules())
    return next(weight for weight in weights if isinstance(weight, Tensor))


@run_at_trace_time
def _log_padded(name: str, reason: str) -> None:
    log_once(f"swap: {name} computes its padding in some calls, because {reason}")
