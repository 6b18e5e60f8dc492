"""A whole training step as one CUDA graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedformer.transformer import graphs
from fusedformer.transformer.packing import Capacity, Packed


class GraphedStep:
    """`loss = step(source, decoder_input, labels)` runs forward, backward and the optimiser, with no host sync.

    On a GPU each `Packed` input is filled to its capacity, so one graph serves every batch. Elsewhere the step
    runs eagerly. `ff.optim.AdamW(max_grad_norm=...)` adds clipping; learning-rate schedulers work as usual.

    Args:
        capacity: one for all inputs, or one for each.
        autocast: the dtype of the products, `torch.bfloat16`, or None for the model's own.
        options: passed on to the model, such as `label_smoothing`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        capacity: Capacity | Sequence[Capacity],
        *,
        autocast: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"GraphedStep: autocast must be torch.bfloat16 or None, not {autocast}: it scales no loss")
        self._model, self._optimizer, self._capacity = model, optimizer, capacity
        self._autocast, self._options = autocast, options
        self._recorded: tuple[Any, ...] | None = None

    def __call__(self, *batch: Packed) -> Tensor:
        capacities = [self._capacity] * len(batch) if isinstance(self._capacity, Capacity) else self._capacity
        if len(batch) != len(capacities) or not all(isinstance(packed, Packed) for packed in batch):
            raise TypeError(f"GraphedStep: expected {len(capacities)} inputs, each an ff.Packed")
        for packed, capacity in zip(batch, capacities, strict=True):
            packed.check_fits(capacity)
        device = next(self._model.parameters()).device
        if not graphs.can_capture(device):
            return self._step([packed.to(device) for packed in batch])

        filled = [packed.fill(capacity) for packed, capacity in zip(batch, capacities, strict=True)]
        if self._recorded != self._constants(filled):
            self._start_graph(filled, device)
        for static, packed in zip(self._inputs, filled, strict=True):
            static.values.copy_(packed.values, non_blocking=True)
            static.offsets.copy_(packed.offsets, non_blocking=True)
        for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        self._run()
        self._recorded = self._constants(filled)
        return self._loss.clone()

    def _constants(self, batch: Sequence[Packed]) -> tuple[Any, ...]:
        """What a graph has built in. If any of it changes, as when a checkpoint is loaded, a new one is recorded."""
        groups = self._optimizer.param_groups
        params = [param for group in groups for param in group["params"]]
        state = [value for entry in self._optimizer.state.values() for value in entry.values()]
        return (
            self._model.training,
            [(packed.values.dtype, packed.values.shape) for packed in batch],
            [{name: value for name, value in group.items() if name not in ("lr", "params")} for group in groups],
            [(value.data_ptr(), value.requires_grad) for value in params + state if isinstance(value, Tensor)],
        )

    def _start_graph(self, batch: Sequence[Packed], device: torch.device) -> None:
        on_device = functools.partial(torch.empty_like, device=device)
        self._inputs = [Packed(on_device(values), on_device(offsets), length) for values, offsets, length in batch]
        self._rates = [torch.zeros((), device=device) for _ in self._optimizer.param_groups]
        self._loss = torch.zeros((), device=device)
        self._run = graphs.Replayed(self._step_in_place, device)

    def _step_in_place(self) -> None:
        """The optimiser reads its rates from tensors of ours, so the caller's may stay plain numbers."""
        groups = self._optimizer.param_groups
        callers_rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
        try:
            self._loss.copy_(self._step(self._inputs))
        finally:
            for group, rate in zip(groups, callers_rates, strict=True):
                group["lr"] = rate

    def _step(self, batch: Sequence[Packed]) -> Tensor:
        self._optimizer.zero_grad()
        device = batch[0].values.device.type
        with torch.autocast(device, torch.bfloat16, enabled=self._autocast is not None, cache_enabled=False):
            loss = self._model(*batch, **self._options)
        if loss.dim():
            raise ValueError("GraphedStep: the model returned no single loss; pass the labels as the last input")
        loss.backward()
        self._optimizer.step()
        return loss.detach()
