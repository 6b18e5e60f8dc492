"""A whole training step as one CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module
from torch.optim import Optimizer

from fusedformer import graphs
from fusedformer.ops.backends import log_once
from fusedformer.transformer.packing import Capacity, Packed

Train = Callable[[Sequence[Packed]], Tensor]


class GraphedStep:
    """`loss = step(source, decoder_input, labels)` runs forward, backward and the optimiser, with no host sync.

    On a GPU each `Packed` input is filled to its capacity, so one graph serves every batch. Elsewhere the step
    runs eagerly.

    Args:
        optimizer: `ff.optim.AdamW`, which can also clip, or one of torch's with `capturable=True`.
        capacity: one for all inputs, or one for each.
        autocast: the dtype of the products, `torch.bfloat16`, or None for the model's own.
        options: passed on to the model, such as `label_smoothing`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        capacity: Capacity | Sequence[Capacity],
        *,
        autocast: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"GraphedStep: autocast must be torch.bfloat16 or None, not {autocast}: it scales no loss")
        if not (isinstance(capacity, Capacity) or all(isinstance(each, Capacity) for each in capacity)):
            raise TypeError(f"GraphedStep: capacity must be an ff.Capacity or a list of them, not {capacity!r}")
        self._model, self._optimizer, self._capacity = model, optimizer, capacity
        self._train: Train = partial(_train, model, optimizer, autocast is not None, options)
        self._recorded: tuple[Any, ...] | None = None
        self._uses = 0

    def __call__(self, *batch: Packed) -> Tensor:
        capacities = [self._capacity] * len(batch) if isinstance(self._capacity, Capacity) else self._capacity
        if len(batch) != len(capacities) or not all(isinstance(packed, Packed) for packed in batch):
            raise TypeError(f"GraphedStep: expected {len(capacities)} inputs, each an ff.Packed")
        for packed, capacity in zip(batch, capacities, strict=True):
            packed.check_fits(capacity)
        device = next(self._model.parameters()).device
        if not graphs.can_capture(device):
            return self._train([packed.to(device) for packed in batch])

        if self._recorded != self._constants(batch):
            self._start_graph([packed.to(device).fill(room) for packed, room in zip(batch, capacities, strict=True)])
        for static, packed in zip(self._inputs, batch, strict=True):
            static.values[: len(packed.values)].copy_(packed.values, non_blocking=True)
            static.offsets[: len(packed.offsets)].copy_(packed.offsets, non_blocking=True)
            static.offsets[len(packed.offsets) :].copy_(static.offsets[packed.batch_size])
        for rate, group in zip(self._rates, self._optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])
        self._run()
        self._uses += 1
        if self._uses == 1:  # only now has the optimiser its state
            self._recorded = self._constants(batch)
        return self._loss.clone()

    def _constants(self, batch: Sequence[Packed]) -> tuple[Any, ...]:
        """What a graph has built in. If any of it changes, as when a checkpoint is loaded, a new one is recorded."""
        groups = self._optimizer.param_groups
        state = [value for entry in self._optimizer.state.values() for value in entry.values()]
        tensors = [value for value in (*self._model.parameters(), *state) if isinstance(value, Tensor)]
        return (
            [module.training for module in self._model.modules()],
            [(packed.values.dtype, packed.values.shape[1:]) for packed in batch],
            [{name: value for name, value in group.items() if name not in ("lr", "params")} for group in groups],
            getattr(self._optimizer, "max_grad_norm", None),
            [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors],
        )

    def _start_graph(self, filled: Sequence[Packed]) -> None:
        if self._uses == 1:
            log_once("GraphedStep: running eagerly, because a setting other than the learning rate changes each step")
        device, self._uses = filled[0].values.device, 0
        self._inputs = [packed._replace(values=packed.values.clone()) for packed in filled]
        self._rates = [torch.zeros((), device=device) for _ in self._optimizer.param_groups]
        self._loss = torch.zeros((), device=device)
        # Not a method: a reference cycle would keep a dropped graph's memory until garbage collection.
        step = partial(_train_in_place, self._train, self._optimizer, self._inputs, self._rates, self._loss)
        self._run = graphs.Replayed(step, device)


def _train(
    model: nn.Module, optimizer: Optimizer, bf16: bool, options: dict[str, Any], batch: Sequence[Packed]
) -> Tensor:
    optimizer.zero_grad()
    # Leaves of its own: while an earlier output lives, the parameters' are tied to a stream that cannot be captured.
    parameters = dict(model.named_parameters())
    leaves = {
        name: parameter.detach().requires_grad_(parameter.requires_grad) for name, parameter in parameters.items()
    }
    with _reparametrize_module(
        model, leaves, tie_weights=True
    ):  # `functional_call`, but for backward's recomputing too
        with torch.autocast(batch[0].values.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            loss = model(*batch, **options)
        if loss.dim():
            raise ValueError("GraphedStep: the model returned no single loss; pass the labels as the last input")
        loss.backward()
    for name, parameter in parameters.items():
        parameter.grad = leaves[name].grad
    optimizer.step()
    return loss.detach()


def _train_in_place(
    train: Train, optimizer: Optimizer, batch: Sequence[Packed], rates: Sequence[Tensor], loss: Tensor
) -> None:
    """The optimiser reads its rates from tensors of ours, so the caller's may stay plain numbers."""
    callers_rates = [group["lr"] for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate
    try:
        loss.copy_(train(batch))
    finally:
        for group, rate in zip(optimizer.param_groups, callers_rates, strict=True):
            group["lr"] = rate
