"""For Hugging Face's models. Importing this lets them load with `attn_implementation="fusedformer"`."""

from typing import Any

import torch

from fusedformer.adapters.huggingface.by_name import NAME
from fusedformer.adapters.loss.trainer import SmoothingTrainer
from fusedformer.optim import AdamW

__all__ = ["NAME", "FusedTrainer"]


class FusedTrainer(SmoothingTrainer):
    """Put this before `Trainer` or `Seq2SeqTrainer` among a class's bases.

    It uses `ff.optim.AdamW` where they would use torch's, and keeps a swapped model's loss fused under
    `label_smoothing_factor`.
    """

    def get_optimizer_cls_and_kwargs(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        cls, options = super().get_optimizer_cls_and_kwargs(*args, **kwargs)  # type: ignore[misc]
        return AdamW if cls is torch.optim.AdamW else cls, options
