"""A whole training step as one CUDA graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fusedformer import _torch_compat
from fusedformer.graphs import Graph
from fusedformer.log import log_once
from fusedformer.transformer.fingerprint import fingerprint
from fusedformer.transformer.packing import Capacity, Packed


class GraphedStep:
    """`loss = step(source, decoder_input, labels)` runs forward, backward and the optimiser, with no host sync.

    On a GPU each `Packed` input is filled to its capacity, so one graph serves every batch. The step runs eagerly on
    other devices, and while a module, a parameter or the optimiser has a hook, which a replay would skip.

    Args:
        optimizer: `ff.optim.AdamW`, which can also clip, or one of torch's with `capturable=True`.
        capacity: one for all inputs, or one for each.
        autocast: the dtype of the matmuls, `torch.bfloat16`, or None for the model's own.
        cuda_graph: False runs every step eagerly.
        options: passed on to the model, such as `label_smoothing`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        capacity: Capacity | Sequence[Capacity],
        *,
        autocast: torch.dtype | None = None,
        cuda_graph: bool = True,
        **options: Any,
    ) -> None:
        if autocast not in (None, torch.bfloat16):
            raise ValueError(f"GraphedStep: autocast must be torch.bfloat16 or None, not {autocast}: it scales no loss")
        if not (isinstance(capacity, Capacity) or all(isinstance(each, Capacity) for each in capacity)):
            raise TypeError(f"GraphedStep: capacity must be an ff.Capacity or a list of them, not {capacity!r}")
        self._model = model
        self._optimizer = optimizer
        self._capacity = capacity
        self._bf16 = autocast is not None
        self._cuda_graph = cuda_graph
        self._options = options
        self._scheduled: tuple[str, ...] = ()  # the settings that the optimiser reads from the device
        self._built_in: list[object] | None = None
        self._uses = 0

    def __call__(self, *batch: Packed) -> Tensor:
        capacities = [self._capacity] * len(batch) if isinstance(self._capacity, Capacity) else self._capacity
        if len(batch) != len(capacities) or not all(isinstance(packed, Packed) for packed in batch):
            raise TypeError(f"GraphedStep: expected {len(capacities)} inputs, each an ff.Packed")
        for packed, capacity in zip(batch, capacities, strict=True):
            packed.check_fits(capacity)
        device = next(self._model.parameters()).device
        modules = list(self._model.modules())
        if device.type != "cuda" or not self._cuda_graph or self._has_hooks(modules):
            self._optimizer.zero_grad()
            loss = self._forward_and_backward([packed.to(device) for packed in batch])
            self._optimizer.step()
            return loss

        if self._built_in != self._constants(modules, batch, device):
            self._start_again([packed.to(device).fill(room) for packed, room in zip(batch, capacities, strict=True)])
        self._fill_inputs(batch)
        self._graph.run(self._step_in_place)
        self._uses += 1
        if self._uses == 1:  # only now has the optimiser its state
            self._built_in = self._constants(modules, batch, device)
        return self._loss.clone()

    def _has_hooks(self, modules: Sequence[nn.Module]) -> bool:
        found = any(map(_torch_compat.has_hooks, modules)) or _torch_compat.update_has_hooks(self._optimizer)
        if found:
            log_once(
                "GraphedStep: running eagerly, because a CUDA graph would skip the model's or the optimiser's hooks"
            )
        return found

    def _constants(self, modules: Sequence[nn.Module], batch: Sequence[Packed], device: torch.device) -> list[object]:
        """What a graph has built in. If any of it changes, as when a checkpoint is loaded, a new one is recorded."""
        optimizer = self._optimizer
        varying = (*self._scheduled, "params")
        state = [value for entry in optimizer.state.values() for value in entry.values() if isinstance(value, Tensor)]
        return [
            fingerprint(modules, device),
            [(packed.values.dtype, packed.values.shape[1:]) for packed in batch],
            [{name: group[name] for name in group if name not in varying} for group in optimizer.param_groups],
            [list(map(id, group["params"])) for group in optimizer.param_groups],
            getattr(optimizer, "max_grad_norm", None),
            [tensor.data_ptr() for tensor in state],
        ]

    def _start_again(self, filled: Sequence[Packed]) -> None:
        if self._uses == 1:
            scheduled = " or ".join(self._scheduled)
            log_once(f"GraphedStep: running eagerly, because a setting other than {scheduled} changes at each step")
        device = filled[0].values.device
        self._uses = 0
        self._scheduled = ("lr", "betas") if getattr(self._optimizer, "runs_kernel", False) else ("lr",)
        self._inputs = [packed._replace(values=packed.values.clone()) for packed in filled]

        def scalar(dtype: torch.dtype) -> Tensor:
            return torch.zeros((), dtype=dtype, device=device)

        self._settings: list[dict[str, Any]] = [
            {"lr": scalar(torch.float32), "betas": (scalar(torch.float64), scalar(torch.float64))}
            for _ in self._optimizer.param_groups
        ]
        self._loss = scalar(torch.float32)
        self._graph = Graph(device)

    def _fill_inputs(self, batch: Sequence[Packed]) -> None:
        for static, packed in zip(self._inputs, batch, strict=True):
            static.values[: len(packed.values)].copy_(packed.values, non_blocking=True)
            static.offsets[: len(packed.offsets)].copy_(packed.offsets, non_blocking=True)
            static.offsets[len(packed.offsets) :].copy_(static.offsets[packed.batch_size])
        for settings, group in zip(self._settings, self._optimizer.param_groups, strict=True):
            settings["lr"].fill_(group["lr"])
            if "betas" in self._scheduled:
                for static_beta, beta in zip(settings["betas"], group["betas"], strict=True):
                    static_beta.fill_(beta)

    def _forward_and_backward(self, batch: Sequence[Packed]) -> Tensor:
        with torch.autocast(batch[0].values.device.type, torch.bfloat16, enabled=self._bf16, cache_enabled=False):
            loss = self._model(*batch, **self._options)
        if loss.dim():
            raise ValueError("GraphedStep: the model returned no single loss; pass the labels as the last input")
        loss.backward()
        return loss.detach()

    def _step_in_place(self) -> None:
        """Runs twice for a graph: once eagerly, and once to be recorded."""
        self._optimizer.zero_grad()
        # New leaves: while an earlier output lives, the parameters' are tied to a stream that we cannot capture.
        parameters = dict(self._model.named_parameters())
        leaves = {name: nn.Parameter(old.detach(), old.requires_grad) for name, old in parameters.items()}
        with _torch_compat.parameters_replaced(self._model, leaves):
            self._loss.copy_(self._forward_and_backward(self._inputs))
        for name, parameter in parameters.items():
            parameter.grad = leaves[name].grad
        with self._settings_on_device():
            self._optimizer.step()

    @contextlib.contextmanager
    def _settings_on_device(self) -> Iterator[None]:
        """The optimiser reads tensors of ours, so the caller's settings may stay plain numbers."""
        groups = self._optimizer.param_groups
        callers = [{name: group[name] for name in self._scheduled} for group in groups]
        for group, settings in zip(groups, self._settings, strict=True):
            group.update({name: settings[name] for name in self._scheduled})
        try:
            yield
        finally:
            for group, settings in zip(groups, callers, strict=True):
                group.update(settings)
