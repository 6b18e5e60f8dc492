"""What a stack does around its layers, read from an observation of one whole call."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.adapters.installing import stock_forward
from fusedformer.adapters.matching.tokens import count_lengths, treats_tokens_alone
from fusedformer.adapters.observing.graph import Argument, Call, Node, Observation, Value, downstream, leaves, upstream
from fusedformer.adapters.observing.recorder import observe
from fusedformer.adapters.observing.signatures import Signature
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER
from fusedformer.adapters.refusal import Refusal, refusing_surprises
from fusedformer.adapters.unpadding.routes import Route, has_live_hooks, named_arguments, route_of
from fusedformer.ops.support.guard import Snapshot

MASKS = "attention_mask", "encoder_attention_mask"


class StackPlan(NamedTuple):
    routes: dict[str, Route]  # by the layer's path
    layer_calls: int
    is_direct: bool  # each layer's result goes to the next layer, and nowhere else
    reads_extras: bool  # something uses what a layer returns beside its tokens
    is_causal: bool
    reads_first_token: bool  # as a pooler does
    masks_are_plain: bool  # they are made of the padding masks alone
    width: int
    watched: Snapshot


def observe_stack(stack: nn.Module, signature: Signature, **options: Any) -> Observation:
    """On the CPU, with real ids and masks, so that the code that makes masks and positions runs as it always does."""
    return observe(
        stack, stock_forward(stack), signature._replace(device=torch.device("cpu")), real_argument=_example, **options
    )


def _example(place: Argument, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    if place.path[0] in MASKS:
        mask = torch.ones(shape, dtype=dtype, device="cpu")
        mask[1:2, ..., -2:] = 0
        return mask
    if dtype.is_floating_point:
        return None
    if place.path[0] == "position_ids":
        return torch.arange(shape[-1], dtype=dtype, device="cpu").expand(shape)
    return torch.full(shape, 3 if place.path[0] == 0 else 0, dtype=dtype, device="cpu")


@refusing_surprises()
def plan_stack(
    observation: Observation, is_layer: Callable[[nn.Module], bool], can_pad: Callable[[nn.Module], bool]
) -> StackPlan:
    """Raises a `Refusal` if dropping the padding could change a real token's result."""
    primes = observation.primes
    layers = layer_calls(observation, is_layer)
    if not layers:
        failures = [fault.reason for call in observation.calls for fault in call.faults if fault.kind == "error"]
        raise Refusal(failures[0] if failures else "it calls no list of layers")
    for layer in layers:
        x, out = named_arguments(layer).get(0), tokens_in(layer.result)
        if not all(isinstance(each, Value) and each.shape[:-1] == (primes[BATCH], primes[LENGTH]) for each in (x, out)):
            raise Refusal(f"{type(layer.module).__name__} does not take and return [batch, length, width]")
        for call in list(layer.lineage())[1:-1]:
            if has_live_hooks(call):
                raise Refusal(f"{type(call.module).__name__} has hooks, and so may read the padding")
    if any("checkpoint_fn" in vars(call.module) for call in observation.calls):
        raise Refusal("its layers are checkpointed from outside; use gradient_checkpointing_enable()")

    glue = [node for node in observation.nodes if not any(each.start <= node.index < each.end for each in layers)]
    reads_first_token = _check_glue(observation, layers, glue)
    masks = _masks_in(observation, layers)
    routes: dict[str, Route] = {}
    for layer in layers:
        route = route_of(observation, layer, masks, can_pad)
        if routes.setdefault(layer.path, route) != route:
            raise Refusal(f"{type(layer.module).__name__} is called in several ways")

    given = [x for layer in layers for x in leaves(layer.arguments, Value) if x in masks and len(x.shape) == 4]
    own = [x.data for x in given if x.data is not None and x.shape[2:] == (primes[LENGTH],) * 2]
    sources = {value.origin for value in upstream(given) if value.node is None}
    return StackPlan(
        routes=routes,
        layer_calls=len(layers),
        is_direct=_is_direct(observation, layers, glue),
        reads_extras=_reads_extras(observation, layers, glue),
        is_causal=bool(own) and not any(visible(mask)[0].triu(1).any() for mask in own),
        reads_first_token=reads_first_token,
        masks_are_plain=sources <= {Argument((name,)) for name in MASKS},
        width=tokens_in(layers[0].result).shape[-1],
        watched=observation.watched,
    )


def layer_calls(observation: Observation, is_layer: Callable[[nn.Module], bool]) -> list[Call]:
    return [call for call in observation.calls[1:] if call.function is None and is_layer(call.module)]


def tokens_in(result: Any) -> Any:
    return result[0] if type(result) in (tuple, list) and result else result


def visible(mask: Tensor) -> Tensor:
    """Where a mask of either kind shows a key."""
    return mask if mask.dtype == torch.bool else mask == 0


def _check_glue(observation: Observation, layers: list[Call], glue: list[Node]) -> bool:
    """Refuse if anything after a layer mixes tokens. Returns whether something reads each sequence's first token."""
    primes = observation.primes
    outputs = downstream([tokens_in(layer.result) for layer in layers], observation.nodes)
    if type(observation.calls[0].result) not in (Value, tuple, dict):
        raise Refusal("it returns something other than tensors in a tuple or a dictionary")
    for call in observation.calls[1:]:
        is_glue = set(layers).isdisjoint(call.lineage())
        if is_glue and has_live_hooks(call) and not outputs.isdisjoint(leaves(call.arguments, Value)):
            raise Refusal(f"{type(call.module).__name__} has hooks, and so may read the padding")
    reads_first_token = False
    for node in glue:
        has_tokens = any(x in outputs and count_lengths(x, primes) for x in node.operands)
        if not has_tokens or treats_tokens_alone(node, primes):
            continue
        if node.name != "getitem" or not isinstance(node.args[1], tuple) or node.args[1][:2] != (slice(None), 0):
            raise Refusal(f"{type(node.call.module).__name__} mixes tokens past the mask, with {node.name}")
        reads_first_token = True
    for layer in layers:
        if not outputs.isdisjoint(leaves(layer.arguments, Value)[1:]):
            raise Refusal("its layers hand each other more than their tokens")
    return reads_first_token


def _masks_in(observation: Observation, layers: list[Call]) -> set[Value]:
    """The values that show the padding, and all that a layer computes from them."""
    sources = [value for key, value in observation.calls[0].arguments.items() if key in MASKS and value is not None]
    of_masks = downstream(sources, observation.nodes)
    batch = observation.primes[BATCH]
    found: set[Value] = set()
    for layer in layers:
        given = [x for x in leaves(layer.arguments, Value) if x.data is not None and x.shape[:1] == (batch,)]
        shown = [x for x in given if (x in of_masks or x.origin is None) and not x.data[0].equal(x.data[1])]
        found |= downstream(shown, observation.nodes[layer.start : layer.end])
    # Tokens that have been through attention are no mask, although they depend on one.
    lengths = observation.primes[LENGTH], observation.primes[OTHER]
    return {x for x in found if x.data is not None or sum(size in lengths for size in x.shape) == 2}


def _is_direct(observation: Observation, layers: list[Call], glue: list[Node]) -> bool:
    passed = [tokens_in(layer.result) for layer in layers[:-1]]
    if any(named_arguments(after)[0] is not value for value, after in zip(passed, layers[1:], strict=True)):
        return False
    seen = {*leaves(observation.calls[0].result, Value), *itertools.chain.from_iterable(node.operands for node in glue)}
    measured = any(set(layers).isdisjoint(call.lineage()) for value in passed for call in value.measured_by)
    drops_layers = any(node.name == "lt" and node.operands[0].op == "rand" and node.args[1] for node in glue)
    return seen.isdisjoint(passed) and not measured and not drops_layers


def _reads_extras(observation: Observation, layers: list[Call], glue: list[Node]) -> bool:
    extras = {value for layer in layers for value in leaves(layer.result, Value)[1:]}
    uses = [observation.calls[0].result, *(layer.arguments for layer in layers), *(list(x.operands) for x in glue)]
    return not extras.isdisjoint(leaves(uses, Value))


def passes_masks_unread(observation: Observation, is_layer: Callable[[nn.Module], bool], plan: StackPlan) -> bool:
    """Of an observation with 4-D masks: whether the stack only hands them to the same layers."""
    layers = layer_calls(observation, is_layer)
    masks = {value for key, value in observation.calls[0].arguments.items() if key in MASKS and value is not None}
    glue = [node for node in observation.nodes if not any(each.start <= node.index < each.end for each in layers)]
    has_faults = any(call.faults_of("value", "error") for call in observation.calls)
    return len(layers) == plan.layer_calls and not has_faults and all(masks.isdisjoint(node.operands) for node in glue)
