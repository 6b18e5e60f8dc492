"""The output layer, whose weight is the embedding's, and the loss."""

from torch import Tensor

from fusedformer.ops.loss import linear_cross_entropy
from fusedformer.ops.support.checks import check_choice
from fusedformer.ops.support.precision import at_least_fp32, autocast_inputs
from fusedformer.ops.torch_path.linear import linear
from fusedformer.transformer.batch import Batch
from fusedformer.transformer.inputs import Input, read_labels
from fusedformer.transformer.saving import Pretrained


def logits_of(hidden: Tensor, weight: Tensor) -> Tensor:
    return linear(*autocast_inputs(hidden, weight))


def logits_or_loss(
    model: Pretrained,
    hidden: Tensor,
    weight: Tensor,
    batch: Batch,
    labels: Input | None,
    label_smoothing: float,
    reduction: str,
) -> Tensor:
    if labels is None:
        return logits_of(batch.as_given(hidden), weight)
    check_choice(type(model).__name__, "reduction", reduction, ("mean", "sum", "none"))
    labels = read_labels(model, labels, batch)
    pad_id = model.config.pad_id
    if reduction == "none":
        return batch.as_given(token_loss(hidden, weight, labels, pad_id, label_smoothing, "none"))
    return reduced(token_loss(hidden, weight, labels, pad_id, label_smoothing, "sum"), labels, pad_id, reduction)


def token_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, pad_id: int, label_smoothing: float, reduction: str
) -> Tensor:
    return linear_cross_entropy(
        hidden,
        weight,
        labels,
        reduction=reduction,
        ignore_index=pad_id,
        label_smoothing=label_smoothing,
        skip_ignored=None if hidden.is_cpu else False,  # counting them would wait for the GPU
        out_dtype=at_least_fp32(hidden.dtype),
    )


def reduced(total: Tensor, labels: Tensor, pad_id: int, reduction: str) -> Tensor:
    """The mean over no labels is 0, where the loss op's would be NaN."""
    return total if reduction == "sum" else total / (labels != pad_id).sum().clamp(min=1)
