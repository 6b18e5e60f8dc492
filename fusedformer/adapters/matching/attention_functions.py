"""What a function of transformers' attention interface computes."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedformer.adapters.matching.formulas import REDUCTIONS, SMOOTH, agree, sampler
from fusedformer.adapters.matching.reader import Reader
from fusedformer.adapters.observing.graph import Observation, Value, Weight, leaves
from fusedformer.adapters.observing.recorder import observe
from fusedformer.adapters.observing.signatures import Signature, arguments_of, remember
from fusedformer.adapters.observing.sizes import BATCH, LENGTH, OTHER
from fusedformer.adapters.refusal import Refusal, refusing_surprises
from fusedformer.ops.support.guard import Snapshot
from fusedformer.ops.support.settings import read_setting

_SDPA = "scaled_dot_product_attention"
_OPS = (SMOOTH - REDUCTIONS) | {_SDPA, "matmul", "bmm", "softmax", "max", "amax", "dropout"}
_SCALE, _RATE, _CAP, _HEAD_SIZE = 0.3, 0.25, 1.5, 8
_UNKNOWN = "its code computes something other than attention"


class Semantics(NamedTuple):
    """What a stock attention function computes, beyond softmax(q k^T * scaling + mask) v with dropout."""

    eager: bool  # it returns the weights, drops out only in training, and takes causality from the mask alone
    extras: tuple[str, ...] = ()  # the keywords that it honours, beyond dropout and scaling
    sinks: str | None = None  # the path of the module's attention sinks, if it applies some


class _Finding(NamedTuple):
    semantics: Semantics | None
    watched: list[Snapshot]


_names: dict[Callable[..., Any], set[str]] = {}  # that each function uses, among them the module's settings
_findings: dict[Hashable, _Finding] = {}


def semantics_of(module: nn.Module, function: Callable[..., Any]) -> Semantics | None:
    """What `function` computes for this module. None if it is anything but attention as our kernels know it."""
    names = _names.setdefault(function, set())
    finding = _findings.get(_key(module, function, names))
    if finding is None or not all(watched.holds() for watched in finding.watched):
        watched = []

        def run(signature: Signature) -> Observation:
            observation = observe(module, function, signature)
            watched.append(observation.watched)
            names.update(observation.names)
            return observation

        try:
            finding = _Finding(_try_each_option(module, run), watched[-1:])
        except Refusal:
            finding = _Finding(None, watched[-1:])
        remember(_findings, _key(module, function, names), finding)
    return finding.semantics


def _key(module: nn.Module, function: Callable[..., Any], names: set[str]) -> Hashable:
    settings = [(name, read_setting(value, {})) for name, value in vars(module).items() if name in names]
    return function, type(module), module.training, *settings


@refusing_surprises()
def _try_each_option(module: nn.Module, observe: Callable[[Signature], Observation]) -> Semantics:
    groups = getattr(module, "num_key_value_groups", 1)
    vectors = [len(tensor) for tensor in module.parameters(recurse=False) if tensor.dim() == 1]  # sinks, perhaps
    heads = vectors[0] if vectors else 2 * groups
    queries = "tensor", (BATCH, heads, LENGTH, _HEAD_SIZE), torch.float32, False
    keys = "tensor", (BATCH, heads // groups, OTHER, _HEAD_SIZE), torch.float32, False
    mask = "tensor", (BATCH, 1, LENGTH, OTHER), torch.float32, False
    bias = "tensor", (1, heads, LENGTH, OTHER), torch.float32, False

    def attempt(mask: Any, **keywords: Any) -> Semantics:
        arguments = arguments_of((queries, keys, keys, mask), {"scaling": _SCALE, "dropout": _RATE} | keywords)
        return _match(observe(Signature(tuple(arguments.items()), torch.device("cpu"), None, False)), module)

    semantics = attempt(mask)
    if attempt(None) != semantics:
        raise Refusal(_UNKNOWN)
    extras = ["s_aux"] if semantics.sinks else []
    for name, value in (("position_bias", bias), ("softcap", _CAP)):
        try:
            extras += [name] if attempt(mask, **{name: value}) == semantics else []
        except Refusal:
            continue
    return semantics._replace(extras=tuple(extras))


def _match(observation: Observation, module: nn.Module) -> Semantics:
    root = observation.calls[0]
    root.faults[:] = [fault for fault in root.faults if fault.kind != "corner"]  # such as a route for one query
    reader = Reader(observation)
    if not (isinstance(root.result, tuple) and len(root.result) == 2 and isinstance(root.result[0], Value)):
        raise Refusal(_UNKNOWN)
    is_eager = root.result[1] is not None
    _take_out_dropout(reader, _RATE if module.training or not is_eager else 0.0)
    piece = reader.cut(root.result[0], lambda value: False, _OPS, pairs=True)
    if sum(op in (_SDPA, "softmax") for op in piece.formula.ops) != 1 or not _has_only_row_maxima(reader):
        raise Refusal(_UNKNOWN)
    weights = [value for value in piece.inputs if isinstance(value.origin, Weight)]
    given = root.arguments
    sample = sampler()
    data: dict[Any, Any] = {value: 3 * sample(value.shape) for value in (*leaves(given, Value), *weights)}
    is_causal = not is_eager and given[3] is None and getattr(module, "is_causal", True)
    expected = _attention(
        q=data[given[0]],
        k=data[given[1]],
        v=data[given[2]],
        additions=[data[value] for value in (given[3], given.get("position_bias")) if value is not None],
        is_causal=is_causal,
        softcap=given.get("softcap"),
        sinks=data[weights[0]] if weights else None,
    )
    if len(weights) > 1 or not agree(piece.formula.evaluate([data[x] for x in piece.inputs], reader.primes), expected):
        raise Refusal(_UNKNOWN)
    sinks = weights[0].origin if weights else None
    return Semantics(is_eager, sinks=sinks.path if isinstance(sinks, Weight) else None)


def _take_out_dropout(reader: Reader, expected: float) -> None:
    """Check that the weights are dropped at this rate, and then set the rate to 0, so that results can be compared."""
    rates = []
    for node in reader.nodes:
        if node.name == _SDPA and len(node.args) == 3:
            rates.append(node.kwargs.pop("dropout_p", 0.0))
        elif node.name == "dropout":
            is_on_weights = node.operands[0].shape[-1] == reader.primes[OTHER] and _follows_softmax(node.operands[0])
            rates.append(node.argument(1, "p") if is_on_weights else math.nan)
            node.args = node.args[:1]
            node.kwargs = {"p": 0.0}
    if (rates or [0.0]) != [expected]:
        raise Refusal(_UNKNOWN)


def _follows_softmax(value: Value) -> bool:
    while value.node is not None and value.op != "softmax" and len(value.node.operands) == 1:
        value = value.node.operands[0]
    return value.op == "softmax"


def _has_only_row_maxima(reader: Reader) -> bool:
    """A maximum of two tensors would be a clamp."""
    return not any(node.name == "max" and len(node.operands) > 1 for node in reader.nodes)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, additions: list[Tensor], is_causal: bool, softcap: Any, sinks: Tensor | None
) -> Tensor:
    """Returns [B, L, H, D]."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q @ k.mT * _SCALE
    scores = sum(additions, scores if softcap is None else softcap * (scores / softcap).tanh())
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., : k.shape[2]] @ v).transpose(1, 2)
