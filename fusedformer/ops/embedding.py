"""Token embedding, scale, position embedding, dropout and cast as one op."""

from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from fusedformer import _torch_compat
from fusedformer.kernels.calls import EmbedInputs, EmbedOptions
from fusedformer.kernels.launching import runtime
from fusedformer.ops.dropout import seed_for
from fusedformer.ops.support import tied
from fusedformer.ops.support.backends import KERNEL_DTYPES, can_read_values, use_kernels
from fusedformer.ops.support.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_broadcasts,
    check_choice,
    check_constant,
    check_integer,
    check_probability,
    check_seed,
    check_tensor,
    check_values,
)
from fusedformer.ops.support.library import apply, first_order_only, kernel_op, needs_gradient
from fusedformer.ops.torch_path.embedding import Located, locate, torch_embed

_OP = "embed"
_MOST_COUNTED = 8192  # our sort is one launch, but takes time in the square of the tokens


class _Trains(NamedTuple):
    weight: bool
    position_table: bool


@kernel_op("embed_forward", launcher="embedding:forward")
def _forward_op(
    inputs: EmbedInputs, options: EmbedOptions, trains: _Trains
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the result and, for each table that trains, the row that each token read."""
    ids = inputs.ids
    return (
        runtime.empty((*ids.shape, inputs.weight.shape[1]), inputs.weight, options.out_dtype),
        runtime.empty((ids.numel(),), ids, torch.int32) if trains.weight else None,
        runtime.empty((ids.numel(),), ids, torch.int32) if trains.position_table else None,
    )


@kernel_op("embed_sort", launcher="embedding:sort")
def _sort_op(rows_read: Tensor) -> tuple[Tensor, Tensor]:
    """`rows_read.sort(stable=True)`"""
    return runtime.empty(rows_read.shape, rows_read), runtime.empty(rows_read.shape, rows_read, torch.int64)


@kernel_op("embed_backward", launcher="embedding:backward", mutates=("grad_table",))
def _add_runs_op(
    grad_table: Tensor,
    grad_out: Tensor,
    sorted_rows: Tensor,
    order: Tensor,
    seed: Tensor | None,
    scale: float,
    dropout_p: float,
) -> None:
    """Adds to `grad_table`, and allocates nothing."""


def _add_gradient(
    grad_table: Tensor, grad_out: Tensor, rows_read: Tensor, seed: Tensor | None, scale: float, dropout_p: float
) -> None:
    is_short = rows_read.shape[0] <= _MOST_COUNTED
    sorted_rows, order = _sort_op(rows_read) if is_short else rows_read.sort(stable=True)
    _add_runs_op(grad_table, grad_out, sorted_rows, order, seed, scale, dropout_p)


class Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        """Takes the fields of `EmbedInputs`, and then its settings: `tied` needs the weight to come first."""
        *tensors, options, trains, hands_weight_on = arguments
        inputs = EmbedInputs(*tensors)
        out, words_read, places_read = _forward_op(inputs, options, trains)
        ctx.save_for_backward(words_read, places_read, inputs.seed)
        ctx.set_materialize_grads(False)
        ctx.options = options
        ctx.hands_weight_on = hands_weight_on
        tables = inputs.weight, inputs.position_table
        ctx.tables = [None if table is None else (table.shape, table.dtype) for table in tables]
        return out, inputs.weight if hands_weight_on else None

    @staticmethod
    @first_order_only
    def backward(ctx: Any, grad_out: Tensor | None, grad_later: Tensor | None) -> tuple[Tensor | None, ...]:
        words_read, places_read, seed = ctx.saved_tensors
        grad_weight = None if grad_later is None else tied.take(grad_later)
        grad_places = None
        if grad_out is not None:
            grad_out = grad_out.reshape(-1, grad_out.shape[-1])
            words, places = ctx.tables
            if words_read is not None:
                grad_weight = _zeros(grad_out, *words) if grad_weight is None else grad_weight
                _add_gradient(grad_weight, grad_out, words_read, seed, ctx.options.scale, ctx.options.dropout_p)
            if places_read is not None:
                grad_places = _zeros(grad_out, *places)
                _add_gradient(grad_places, grad_out, places_read, seed, 1.0, ctx.options.dropout_p)
        return tied.offer(ctx, grad_weight), grad_places, *[None] * 7


def _zeros(like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=dtype)


def _check_rows(name: str, indices: Tensor | None, table_name: str, table: Tensor | None) -> None:
    if indices is not None and table is not None and indices.numel():
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= len(table):
            stray = lowest if lowest < 0 else highest
            raise ValueError(f"{_OP}: {name} reach {stray}, but {table_name} has rows 0 to {len(table) - 1}")


def _check_contents(tokens: Located, weight: Tensor, position_table: Tensor | None, cu_seqlens: Tensor | None) -> None:
    if cu_seqlens is not None:
        rises = (cu_seqlens[0] == 0) & (cu_seqlens.diff() >= 0).all() & (cu_seqlens[-1] <= len(tokens.ids))
        check_values(_OP, rises, "cu_seqlens must start at 0, never fall, and end within ids")
    _check_rows("ids", tokens.ids, "weight", weight)
    _check_rows("positions", tokens.positions, "position_table", position_table)


def _check_shapes(
    ids: Tensor, weight: Tensor, position_table: Tensor | None, positions: Tensor | None, cu_seqlens: Tensor | None
) -> None:
    check_tensor(_OP, "weight", weight, shape=("vocabulary", "width"))
    if 0 in weight.shape:
        raise ValueError(f"{_OP}: weight has shape {list(weight.shape)}, expected at least one row and one column")
    device = weight.device
    check_tensor(_OP, "ids", ids, dtypes=INDEX_DTYPES, shape=None if cu_seqlens is None else ("T",), device=device)
    if ids.dim() == 0:
        raise ValueError(f"{_OP}: ids has shape [], expected [..., L]")
    if cu_seqlens is not None:
        check_tensor(_OP, "cu_seqlens", cu_seqlens, dtypes=INDEX_DTYPES, shape=("B + 1",), device=device)
        if cu_seqlens.shape[0] == 0:
            raise ValueError(f"{_OP}: cu_seqlens is empty, but must start with 0")
    if position_table is not None:
        check_tensor(_OP, "position_table", position_table, shape=("positions", weight.shape[1]), device=device)
    if positions is not None:
        if position_table is None:
            raise ValueError(f"{_OP}: positions are rows of position_table, which was not given")
        check_tensor(_OP, "positions", positions, dtypes=INDEX_DTYPES, device=device)
        check_broadcasts(_OP, "positions", positions, ids.shape)
    elif position_table is not None and cu_seqlens is None and ids.shape[-1] > position_table.shape[0]:
        raise ValueError(f"{_OP}: ids has length {ids.shape[-1]}, but position_table has {len(position_table)} rows")


@overload
def embed(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = ...,
    scale: float = ...,
    position_table: Tensor | None = ...,
    positions: Tensor | None = ...,
    cu_seqlens: Tensor | None = ...,
    dropout_p: float = ...,
    out_dtype: torch.dtype | None = ...,
    seed: Tensor | None = ...,
    return_weight: Literal[False] = ...,
) -> Tensor: ...
@overload
def embed(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = ...,
    scale: float = ...,
    position_table: Tensor | None = ...,
    positions: Tensor | None = ...,
    cu_seqlens: Tensor | None = ...,
    dropout_p: float = ...,
    out_dtype: torch.dtype | None = ...,
    seed: Tensor | None = ...,
    return_weight: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def embed(
    ids: Tensor,
    weight: Tensor,
    *,
    padding_idx: int | None = None,
    scale: float = 1.0,
    position_table: Tensor | None = None,
    positions: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dropout_p: float = 0.0,
    out_dtype: torch.dtype | None = None,
    seed: Tensor | None = None,
    return_weight: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`dropout(scale * weight[ids] + position_table[positions])` in one kernel, with a repeatable gradient.

    Args:
        ids: [..., L], or packed [T] with `cu_seqlens`. Out of range, an id or a position raises on the CPU, and on a
            GPU gives NaN or a device-side assertion.
        padding_idx: a row of `weight` that gets no gradient from this lookup, as in `nn.Embedding`. A negative one
            counts from the end.
        positions: broadcast to `ids`. By default they count from 0 along each sequence.
        cu_seqlens: [B + 1] offsets. Tokens past the last give zeros and no gradient, whatever their ids.
        out_dtype: by default that of `weight`.
        seed: for the kernel's dropout, one int64 on the device. By default it is drawn from torch's generator.
        return_weight: return `(out, weight)`. Give that weight to the next `embed` or to `linear_cross_entropy`,
            and tied embeddings add their gradients into one buffer.
    """
    _check_shapes(ids, weight, position_table, positions, cu_seqlens)
    check_probability(_OP, "dropout_p", dropout_p)
    check_choice(_OP, "out_dtype", out_dtype, (None, *FLOAT_DTYPES))
    if seed is not None:
        check_seed(_OP, seed, weight.device)
    if padding_idx is not None:
        check_integer(_OP, "padding_idx", padding_idx, -weight.shape[0], weight.shape[0] - 1)
        padding_idx %= weight.shape[0]
    check_constant(_OP, "scale", scale)
    options = EmbedOptions(padding_idx, float(scale), float(dropout_p), out_dtype or weight.dtype)
    kernels = use_kernels(_OP, weight, None if options.out_dtype in KERNEL_DTYPES else "out_dtype is torch.float64")
    if ids.is_cpu or not kernels:
        tokens = locate(ids, positions, cu_seqlens, position_table is not None)
        if ids.is_cpu and can_read_values(ids) and not _torch_compat.dispatcher_has_listeners():  # fakes, vmap
            _check_contents(tokens, weight, position_table, cu_seqlens)
        if not kernels:
            out = torch_embed(tokens, weight, position_table, options)
            return (out, weight) if return_weight else out

    inputs = EmbedInputs(weight, position_table, ids, positions, cu_seqlens, seed_for(options.dropout_p, weight, seed))
    trains = _Trains(needs_gradient(weight), needs_gradient(position_table))
    if any(trains):
        hands_weight_on = return_weight and trains.weight and not torch.compiler.is_compiling()
        out, handed_on = apply(Embed, *inputs, options, trains, hands_weight_on)
        weight = handed_on if hands_weight_on else weight
    else:
        out = _forward_op(inputs, options, trains)[0]
    return (out, weight) if return_weight else out
