"""Attention itself, on heads: through transformers' interface, as torch's SDPA, or written out."""

from typing import Any, NamedTuple

from fusedformer.adapters.matching.attention_functions import Semantics, semantics_of
from fusedformer.adapters.matching.formulas import ARITHMETIC, factor_between, sampler
from fusedformer.adapters.matching.reader import Reader
from fusedformer.adapters.matching.tokens import CASTS
from fusedformer.adapters.observing.graph import Argument, Node, Value
from fusedformer.adapters.refusal import Refusal

# In place of a function of transformers' interface
SDPA = "torch's SDPA"
WRITTEN_OUT = "matmul, softmax, matmul"

NO_ATTENTION = "its attention is not projections, any norms and RoPE, attention and a projection"


class Core(NamedTuple):
    """Its tensors are [B, H, L, D]."""

    module: str  # the path of the one that attends
    function: Any
    semantics: Semantics
    q: Value
    k: Value  # [B, H, D, L] if it is written out
    v: Value
    mask: Value | None
    keywords: dict[Any, Any]


def find_core(reader: Reader, attended: Value) -> Core:
    """Returns the attention that gave `attended`."""
    for call in attended.returned_by:
        positional = [value for key, value in call.arguments.items() if isinstance(key, int)]
        if call.function is not None and call.result[0] is attended and len(positional) == 4:
            semantics = semantics_of(call.module, call.function)
            if semantics is None:
                raise Refusal("its attention function computes something that we have no kernel for")
            reader.called.append(call)
            q, k, v, mask = positional
            keywords = {name: value for name, value in call.arguments.items() if isinstance(name, str)}
            return Core(call.path, call.function, semantics, q, k, v, mask, keywords)
    node = attended.node
    if node is None or node.hides_gradient or node.name not in ("scaled_dot_product_attention", "matmul"):
        raise Refusal(NO_ATTENTION)
    return _written_out(reader, node) if node.name == "matmul" else _sdpa(node)


def _sdpa(node: Node) -> Core:
    mask = node.argument(3, "attn_mask")
    is_causal = node.argument(5, "is_causal", False)
    if len(node.args) < 3 or (mask is not None and (len(mask.shape) != 4 or is_causal)):
        raise Refusal(NO_ATTENTION)
    q, k, v = node.args[:3]
    keywords = {
        "dropout": node.argument(4, "dropout_p", 0.0),
        "scaling": node.kwargs.get("scale"),
        "is_causal": is_causal,
    }
    return Core(node.call.path, SDPA, Semantics(eager=False), q, k, v, mask, keywords)


def _written_out(reader: Reader, node: Node) -> Core:
    """`dropout(softmax(q @ k * scale + bias + mask)) @ v`, where the bias and the mask are arguments."""
    weights, dropout_p = reader.peel_dropout(node.operands[0])
    softmax = weights.node
    if softmax is None or softmax.name != "softmax" or softmax.argument(1, "dim") not in (-1, 3):
        raise Refusal(NO_ATTENTION)
    scores = reader.cut(softmax.operands[0], lambda value: value.op == "matmul", ARITHMETIC | CASTS, pairs=True)
    products = [value.node for value in scores.inputs if value.node is not None]
    added = [value for value in scores.inputs if isinstance(value.origin, Argument) and len(value.shape) == 4]
    masks = [value for value in added if value.shape[1] == 1]
    biases = [value for value in added if value.shape[1] > 1]
    if len(products) != 1 or len(added) != len(scores.inputs) - 1 or len(masks) > 1 or len(biases) > 1:
        raise Refusal(NO_ATTENTION)
    sample = sampler()
    data = {value: sample(value.shape) for value in scores.inputs}
    found = scores.formula.evaluate(list(data.values()), reader.primes) - sum(data[value] for value in added)
    scale = factor_between(found, data[products[0].results[0]])
    is_sound = all(value.dtype.is_floating_point for value in added) and not products[0].hides_gradient
    if scale is None or not is_sound or softmax.hides_gradient:
        raise Refusal(NO_ATTENTION)
    keywords = {"dropout": dropout_p, "scaling": scale, "position_bias": biases[0] if biases else None}
    q, k = products[0].operands
    semantics = Semantics(eager=True, extras=("position_bias",))
    return Core(node.call.path, WRITTEN_OUT, semantics, q, k, node.operands[1], masks[0] if masks else None, keywords)
