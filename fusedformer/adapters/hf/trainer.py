"""Label smoothing inside the fused loss, for Hugging Face's `Trainer`."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fusedformer.adapters.adapter import adapters_of
from fusedformer.adapters.loss import LOSS_OF_LOGITS, LossAdapter


class SmoothingTrainer:
    """With `label_smoothing_factor`, a `Trainer` keeps the labels from the model and smooths its logits itself.

    That undoes `fuse_loss`. This has a swapped model compute the same loss, without the logits.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.label_smoother: Any = self.label_smoother and _Smoother(self.label_smoother)

    def compute_loss(
        self: Any, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        inner = self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model  # under PEFT
        is_fused = any(isinstance(adapter, LossAdapter) for adapter in adapters_of(inner))
        if is_fused and model.training and self.label_smoother and not self.compute_loss_func and "labels" in inputs:
            shifts = type(inner).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
            loss_of = partial(self.label_smoother.fused, inputs["labels"], shifts, num_items_in_batch)
            inputs = {**inputs, LOSS_OF_LOGITS: loss_of}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)  # type: ignore[misc]


class _Smoother:
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def __call__(self, outputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        is_done = isinstance(outputs, dict) and "logits" not in outputs
        return outputs["loss"] if is_done else self.stock(outputs, *args, **kwargs)

    def fused(self, labels: Tensor, shifts: bool, count: Any, logits: Any) -> Tensor:
        ignored = self.stock.ignore_index
        labels = F.pad(labels, (-1, 1), value=ignored) if shifts else labels
        loss = F.cross_entropy(
            logits.float().flatten(0, -2),
            labels.flatten().to(logits.device),
            ignore_index=ignored,
            reduction="mean" if count is None else "sum",
            label_smoothing=self.stock.epsilon,
        )
        return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)
