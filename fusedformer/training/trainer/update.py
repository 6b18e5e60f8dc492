"""One optimiser step on one batch, however many ranks and passes share it."""

import contextlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fusedformer.training.devices import Ranks
from fusedformer.training.trainer.data import Corpus
from fusedformer.transformer.graphed_step import GraphedStep
from fusedformer.transformer.packing import Capacity


class Update:
    """Follows the mean loss over all the batch's target tokens. On several ranks, `model` is under DDP or FSDP2."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        corpus: Corpus,
        capacities: Sequence[Capacity],
        ranks: Ranks,
        *,
        passes: int,
        bf16: bool,
        label_smoothing: float,
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._corpus = corpus
        self._ranks = ranks
        self._passes = passes
        self._bf16 = bf16
        self._label_smoothing = label_smoothing
        self._whole_step = None
        if ranks.size == passes == 1:
            autocast = torch.bfloat16 if bf16 else None
            self._whole_step = GraphedStep(
                model, optimizer, capacities, autocast=autocast, label_smoothing=label_smoothing
            )

    def __call__(self, pairs: np.ndarray) -> Tensor:
        """Takes the step, and returns this rank's share of the loss: the shares add up to the mean."""
        if self._whole_step is not None:
            return self._whole_step(*self._corpus.batch(pairs))
        ranks = self._ranks
        tokens = int(self._corpus.target.lengths[pairs].sum())
        share = torch.zeros((), device=ranks.device)
        self._optimizer.zero_grad()
        for index, part in enumerate(np.array_split(pairs[ranks.rank :: ranks.size], self._passes), 1):
            batch = [packed.to(ranks.device, non_blocking=True) for packed in self._corpus.batch(part)]
            with self._exchanging_gradients(index == self._passes):
                with torch.autocast(ranks.device.type, torch.bfloat16, enabled=self._bf16):
                    loss = self._model(*batch, label_smoothing=self._label_smoothing, reduction="sum") / tokens
                (loss * ranks.size).backward()  # DDP and FSDP2 divide by the number of ranks
            share += loss.detach()
        self._optimizer.step()
        return share

    def _exchanging_gradients(self, now: bool) -> contextlib.AbstractContextManager[None]:
        if isinstance(self._model, DistributedDataParallel) and not now:
            return self._model.no_sync()
        return contextlib.nullcontext()
