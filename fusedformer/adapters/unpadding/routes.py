"""Which parts of a layer may get packed tokens, read from their observed ops.

A module whose own ops treat each token alone runs packed. Any other gets the padded batch, with zeros for padding.
That is sound only if it mixes tokens by attention, under the mask.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fusedformer._torch_compat import is_compiled, own_hooks
from fusedformer.adapters.huggingface.attention import AttentionModule
from fusedformer.adapters.installing import has_adapter, positional_names, stock_forward
from fusedformer.adapters.matching.tokens import (
    RESHAPES,
    TRANSPOSES,
    count_lengths,
    lengths_among,
    token_axes,
    treats_tokens_alone,
)
from fusedformer.adapters.observing.graph import (
    Argument,
    Call,
    Node,
    Observation,
    Value,
    Weight,
    downstream,
    leaves,
    places,
    upstream,
)
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER, Primes, Symbolic
from fusedformer.adapters.observing.twins import recorded_key
from fusedformer.adapters.refusal import Refusal


class TokenLayout(NamedTuple):
    """Where a tensor has its row for each token."""

    axis: int  # of the length. Before it lies the batch's, if there is one
    has_batch: bool
    is_memory: bool


Layouts = tuple[tuple[Argument, TokenLayout], ...]


class PaddedChild(NamedTuple):
    inputs: Layouts
    outputs: Layouts
    weights: tuple[str, ...]  # of the linear layers inside it that only ever see [batch, length, width]


class Route(NamedTuple):
    packed_arguments: Layouts  # those that its packed code computes with, beside the tokens
    padded: dict[str, PaddedChild]  # by path in the layer; the empty path is the layer itself
    cross_attention: tuple[str, ...]  # the paths of the modules whose keys are the memory's
    has_relative_bias: bool  # any learned bias on its scores depends on the distance alone


def named_arguments(call: Call) -> dict[Any, Any]:
    """As an adapter is given them: the first at 0, and the others by name."""
    names = positional_names(stock_forward(call.module))
    named = {names[key] if isinstance(key, int) and key < len(names) else key: x for key, x in call.arguments.items()}
    return {0 if names and key == names[0] else key: value for key, value in named.items()}


def has_live_hooks(call: Call) -> bool:
    """But for FSDP's, which look at no shape, and for transformers' recorders."""
    if not any(fault.kind == "hooks" for fault in call.faults):
        return False
    hooks = [hook for hook in own_hooks(call.module) if recorded_key(hook) is None]
    return not hooks or not all(str(getattr(hook, "__module__", "")).startswith("torch.distributed.") for hook in hooks)


def route_of(observation: Observation, layer: Call, masks: set[Value], can_pad: Callable[[nn.Module], bool]) -> Route:
    """`masks` holds the values that depend on the padding mask. Raises a `Refusal` if the stack must stay padded."""
    primes = observation.primes
    nodes = observation.nodes[layer.start : layer.end]
    calls = [call for call in observation.calls if layer in call.lineage()]
    given = named_arguments(layer)
    floats = [x for _, x in places(given) if x.data is None and x.dtype.is_floating_point and len(x.shape) == 3]
    tokens = downstream([x for x in floats if x.shape[0] == primes[BATCH] and count_lengths(x, primes) == 1], nodes)
    _check_calls(calls, masks, primes)
    _check_ops(nodes, tokens, masks, primes)

    mixing = {call for call in calls if _needs_padding(call, layer)}
    mixing |= {node.call for node in nodes if not (_is_in_attention(node) or _is_packable(node, primes))}
    padded = _padded_around(mixing, observation, layer, can_pad)
    packed_nodes = [node for node in nodes if padded.keys().isdisjoint(node.call.lineage())]
    used = {x for node in packed_nodes if not _is_in_attention(node) for x in node.operands}
    others = [(place, x) for place, x in places(given) if place.path != (0,)]
    packed_arguments = _layouts(
        [(place, x) for place, x in others if x in used and token_axes(x.shape, primes)], primes
    )

    extras = leaves(layer.result, Value)[1:]
    returns_more_tokens = any(count_lengths(x, primes) == 1 and (x in tokens or x in used) for x in extras)
    paths = {call.path for call in padded}
    calls_one_twice = sum(call.path in paths and call.function is None for call in calls) > len(paths)
    if layer in padded or returns_more_tokens or calls_one_twice or packed_arguments is None:
        padded = {layer: PaddedChild((), (), _token_weights(layer, observation, layer))}
        packed_arguments = ()
    crossing = [call for call in calls if call.function is not None and primes[OTHER] in call.arguments[1].shape]
    return Route(
        packed_arguments=packed_arguments,
        padded={_relative(call.path, layer): child for call, child in padded.items()},
        cross_attention=tuple(_relative(call.path, layer) for call in crossing),
        has_relative_bias=_has_relative_bias(given, calls, primes),
    )


def _padded_around(
    mixing: set[Call], observation: Observation, layer: Call, can_pad: Callable[[nn.Module], bool]
) -> dict[Call, PaddedChild]:
    """For each call that mixes tokens, the nearest around it that can be given the padded batch."""
    padded: dict[Call, PaddedChild] = {}
    for call in mixing:
        for candidate in call.lineage():
            child = None if candidate.function is not None else _boundary(candidate, observation, layer)
            if candidate is layer or (child is not None and can_pad(candidate.module)):
                padded[candidate] = child or PaddedChild((), (), ())
                break
    return {call: child for call, child in padded.items() if padded.keys().isdisjoint(list(call.lineage())[1:])}


def _check_calls(calls: list[Call], masks: set[Value], primes: Primes) -> None:
    """Refuse a layer in which something that we cannot see may read the padding."""
    for call in calls:
        name = type(call.module).__name__
        if has_live_hooks(call) or is_compiled(call.module):
            raise Refusal(f"{name} has hooks or is compiled, and so may read the padding")
        faults = call.faults_of("size", "error", "foreign")
        if faults and not call.runs_experts and not _is_small_kernel(call):
            raise Refusal(f"{name} may mix tokens past the mask: {faults[0].reason}")
        if call.function is not None:
            mask = call.arguments.get(3, call.arguments.get("attention_mask"))
            is_cross = call.arguments[1].shape[-2] == primes[OTHER]
            if mask not in masks and not is_cross:
                raise Refusal(f"{name} attends without the padding mask")


def _check_ops(nodes: list[Node], tokens: set[Value], masks: set[Value], primes: Primes) -> None:
    """Refuse a layer that mixes tokens by anything but attention under the mask."""
    has_memory_mask = any(primes[OTHER] in mask.shape for mask in masks)
    for node in nodes:
        rows = [x for x in node.operands if x in tokens and count_lengths(x, primes) == 1]
        if not rows or _is_in_attention(node) or _keeps_tokens_apart(node, rows[0], primes):
            continue
        makes_scores = bool(node.results) and all(count_lengths(x, primes) == 2 for x in node.results)
        is_weighted_sum = node.name in ("matmul", "bmm", "einsum", "scaled_dot_product_attention")
        is_masked = any(x in masks and x not in rows and count_lengths(x, primes) for x in node.operands)
        needs_no_mask = rows[-1].shape[-2:-1] == (primes[OTHER],) and not has_memory_mask
        if not (makes_scores or (is_weighted_sum and (is_masked or needs_no_mask))):
            raise Refusal(f"{type(node.call.module).__name__} mixes tokens past the mask, with {node.name}")


def _keeps_tokens_apart(node: Node, rows: Value, primes: Primes) -> bool:
    """On the padded batch, where an op may depend on the layout."""
    if node.name in RESHAPES | TRANSPOSES or treats_tokens_alone(node, primes):
        return True
    if node.name == "unobserved":
        return node.call.runs_experts or _is_small_kernel(node.call)
    is_batched = node.name in ("matmul", "bmm") and len(rows.shape) > 2 and rows.shape[0] % primes[BATCH] == 0
    return is_batched and treats_tokens_alone(node, lengths_among(primes))


def _is_small_kernel(call: Call) -> bool:
    """An activation, a norm or a quantised linear layer whose ops cannot be seen. It gets the padded batch."""
    has_matrices = any(parameter.dim() > 1 for parameter in call.module.parameters())
    is_linear = isinstance(getattr(call.module, "out_features", None), int)
    is_hidden = any(kind == "foreign" or (kind == "error" and is_linear) for kind, _ in call.faults)
    return is_hidden and (is_linear or not has_matrices)


def _is_in_attention(node: Node) -> bool:
    return node.call.function is not None


def _is_packable(node: Node, primes: Primes) -> bool:
    if node.name == "unobserved" and node.call.runs_experts:
        return True
    has_own_rows = any(count_lengths(x, primes) != 1 and token_axes(x.shape, primes) for x in node.results)
    return treats_tokens_alone(node, primes) and not has_own_rows


def _needs_padding(call: Call, layer: Call) -> bool:
    """For a reason that leaves no op."""
    if call.function is not None:
        is_ours = call.parent is not layer and has_adapter(call.module, AttentionModule)
        return not is_ours or len(call.arguments[0].shape) != 4 or 4 in call.arguments
    return not call.runs_experts and any(kind not in ("hooks", "weights") for kind, _ in call.faults)


def _boundary(call: Call, observation: Observation, layer: Call) -> PaddedChild | None:
    """How to give this child the padded batch, or None if its tensors cannot be converted."""
    primes = observation.primes
    given = named_arguments(call)
    if any(not isinstance(size.function, Argument) for size in leaves((given, call.result), Symbolic)):
        return None
    if isinstance(call.result, dict):
        return None
    passed_on = set(leaves(layer.arguments, Value)[1:])  # what the layer was given, and did not pack, stays as it is

    def to_convert(side: Any) -> Layouts | None:
        values = [(place, x) for place, x in places(side) if count_lengths(x, primes) == 1]
        return _layouts([(place, x) for place, x in values if x not in passed_on or _layout(x, primes)], primes)

    inputs = to_convert(given)
    outputs = to_convert(call.result)
    if inputs is None or outputs is None:
        return None
    return PaddedChild(inputs, outputs, _token_weights(call, observation, layer))


def _layouts(values: list[tuple[Argument, Value]], primes: Primes) -> Layouts | None:
    """None if any of them has no layout that we can pack."""
    found = tuple((place, layout) for place, x in values if (layout := _layout(x, primes)) is not None)
    return found if len(found) == len(values) else None


def _layout(value: Value, primes: Primes) -> TokenLayout | None:
    axes = token_axes(value.shape, primes)
    sizes = [value.shape[axis] for axis in axes]
    if not axes or sizes[-1] not in (primes[LENGTH], primes[OTHER]):
        return None
    if len(axes) > 1 and (axes[:-1] != [axes[-1] - 1] or sizes[0] != primes[BATCH]):
        return None
    return TokenLayout(axes[-1], len(axes) == 2, sizes[-1] == primes[OTHER])


def _token_weights(call: Call, observation: Observation, layer: Call) -> tuple[str, ...]:
    shape = observation.primes[BATCH], observation.primes[LENGTH]
    uses: dict[str, bool] = {}
    for node in observation.nodes[call.start : call.end]:
        if node.name == "linear" and isinstance(origin := node.operands[1].origin, Weight):
            uses[origin.path] = uses.get(origin.path, True) and node.operands[0].shape[:-1] == shape
    inside = [path for path, is_of_tokens in uses.items() if is_of_tokens and path.startswith(layer.path + ".")]
    return tuple(_relative(path, layer) for path in inside)


def _relative(path: str, layer: Call) -> str:
    return path[len(layer.path) + 1 :]


def _has_relative_bias(given: dict[Any, Any], calls: list[Call], primes: Primes) -> bool:
    """Whether weights reach each bias only through a table that is looked up by distance."""

    def is_by_distance(value: Value) -> bool:
        indices = value.node.operands[0].data if value.node is not None and value.op == "embedding" else None
        if indices is None or indices.shape != (primes[LENGTH],) * 2:
            return False
        return bool((indices[1:, 1:] == indices[:-1, :-1]).all())

    keywords = [
        value
        for call in calls
        if call.function is not None
        for key, value in call.arguments.items()
        if isinstance(key, str)
    ]
    biases = [value for value in leaves((given, keywords), Value) if count_lengths(value, primes) == 2]
    return not any(isinstance(value.origin, Weight) for value in upstream(biases, is_by_distance))
