"""A Transformer layer as a list of sublayers, each of which is one call of a fused block where it can be."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedformer.adapters.conditions import is_bare
from fusedformer.adapters.mlp import Mlp, activation_name, linear_parameters
from fusedformer.adapters.norms import Dropout, add_and_norm, as_norm, drop, dropout_rate
from fusedformer.ops.blocks import feed_forward_block
from fusedformer.ops.support.modules import Linear
from fusedformer.ops.support.precision import autocast_dtype

Block = Callable[..., Any]
"""`attention_block` or `feed_forward_block`, with everything bound but its input, norms and residual."""


class Called(NamedTuple):
    """A branch that no block covers. It is called, and only the dropout, add and norm after it are fused."""

    branch: Callable[[Tensor], Tensor]
    dropout: Dropout


Sublayer = tuple[Block | Called, nn.Module]
"""A branch, and the norm that comes before it or after its residual add."""


def run_sublayers(x: Tensor, sublayers: Sequence[Sublayer], norm_first: bool) -> Tensor:
    if not norm_first:
        for block, norm in sublayers:
            x = _run(block, x, None, norm, None, return_sum=False)
        return x
    # Each block applies the next one's norm, so that the norm and the residual add before it are one kernel.
    pre_norm: nn.Module | None = sublayers[0][1]
    residual = None
    for index, (block, _) in enumerate(sublayers[:-1]):
        x, residual = _run(block, x, pre_norm, sublayers[index + 1][1], residual, return_sum=True)
        pre_norm = None
    return _run(sublayers[-1][0], x, pre_norm, None, residual, return_sum=False)


def _run(
    block: Block | Called,
    x: Tensor,
    pre_norm: nn.Module | None,
    post_norm: nn.Module | None,
    residual: Tensor | None,
    return_sum: bool,
) -> Any:
    if not isinstance(block, Called):
        pre, post = block_norm(pre_norm, x, feeds_matmul=True), block_norm(post_norm, x, feeds_matmul=return_sum)
        return block(x, pre_norm=pre, post_norm=post, residual=residual, return_sum=return_sum)
    out, residual = block.branch(x if pre_norm is None else pre_norm(x)), x if residual is None else residual
    if post_norm is None:
        return residual + drop(block.dropout, out)
    return add_and_norm(post_norm, out, residual, block.dropout, return_sum)


def block_norm(module: nn.Module | None, x: Tensor, feeds_matmul: bool) -> Any:
    """A norm's weights, for a block to fuse; or the module, for it to call."""
    if module is None or (type(module) is nn.Identity and is_bare(module)):
        return None
    found = as_norm(module, x)
    if found is None:
        return module
    norm, out_dtype = found
    return norm if out_dtype == x.dtype or (feeds_matmul and autocast_dtype(x) is not None) else module


def bind_feed_forward(mlp: Mlp, dropout: Dropout) -> Block | None:
    """The block for `mlp` and the `dropout` after it, or None if a part has to be called."""
    activation, hidden_rate = activation_name(mlp.activation), dropout_rate(mlp.dropout)
    output_rate = combined_rate(mlp.output_dropout, dropout)
    if activation is None or hidden_rate is None or output_rate is None:
        return None
    return partial(
        feed_forward_block,
        up=projection(mlp.up),
        down=projection(mlp.down),
        gate=None if mlp.gate is None else projection(mlp.gate),
        gate_first=mlp.gate_first,
        activation=activation,
        activation_dropout_p=hidden_rate,
        dropout_p=output_rate,
    )


def projection(layer: nn.Module) -> Linear | nn.Module:
    """A linear layer's weights, for a block to fuse; or the module, for it to call."""
    parameters = linear_parameters(layer)
    return layer if parameters is None else Linear(*parameters)


def combined_rate(first: Dropout, second: Dropout) -> float | None:
    """The rate of two dropouts in a row, or None if one of them has to be called."""
    p, q = dropout_rate(first), dropout_rate(second)
    return None if p is None or q is None else p + q - p * q
