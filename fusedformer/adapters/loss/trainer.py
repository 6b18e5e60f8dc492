"""Label smoothing inside the fused loss, for Hugging Face's `Trainer`."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fusedformer.adapters.installing import adapters_of
from fusedformer.adapters.loss.language_model import LOSS_OF_LOGITS, LanguageModel


class SmoothingTrainer:
    """With `label_smoothing_factor`, a `Trainer` keeps the labels from the model and smooths its logits itself.

    That undoes `fuse_loss`. This has a swapped model compute the same loss, without the logits.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.label_smoother: Any
        if self.label_smoother is not None:
            self.label_smoother = _Smoother(self.label_smoother)

    def compute_loss(
        self: Any,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        base = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model  # under PEFT
        smooths = self.label_smoother is not None and self.compute_loss_func is None and "labels" in inputs
        is_fused = base.training and any(isinstance(adapter, LanguageModel) for adapter in adapters_of(base))
        if smooths and is_fused and not isinstance(model, nn.DataParallel):  # whose replicas see part of the labels
            is_causal = type(base).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()  # as `Trainer` decides it
            loss_of_logits = partial(self.label_smoother.loss, inputs["labels"], is_causal, num_items_in_batch)
            inputs = {**inputs, LOSS_OF_LOGITS: loss_of_logits}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]


class _Smoother:
    """The trainer's `LabelSmoother`, which passes on a loss that the model has smoothed already."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __call__(self, outputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        if isinstance(outputs, dict) and "logits" not in outputs:
            return outputs["loss"]
        return self.stock(outputs, *args, **kwargs)

    def loss(self, labels: Tensor, is_causal: bool, label_count: Tensor | int | None, logits: Tensor) -> Tensor:
        """What the stock smoother returns, as one cross-entropy."""
        ignore_index = self.stock.ignore_index
        if is_causal:
            labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        loss = F.cross_entropy(
            logits.float().flatten(0, -2),
            labels.flatten().to(logits.device),
            ignore_index=ignore_index,
            reduction="mean" if label_count is None else "sum",
            label_smoothing=self.stock.epsilon,
        )
        if isinstance(label_count, Tensor):
            label_count = label_count.to(loss.device)
        return loss if label_count is None else loss / label_count
