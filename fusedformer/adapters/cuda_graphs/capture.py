"""The forward and backward graphs of a stack's layers, for inputs of one shape."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fusedformer import _torch_compat, graphs

RunLayers = Callable[[Sequence[nn.Module], Sequence[Tensor]], Tensor]
"""Runs the given layers on the given tensors, and uses no other tensor."""

Gradients = list[Tensor | None]

# The same kernels run on both sides, so only the order of atomic sums can differ.
_TOLERANCE = 1e-2
_SHARE_OF_LARGEST = 1e-2  # a smaller gradient, such as a key's bias has, is mostly rounding
_SAMPLE_SIZE = 16384


class Work(NamedTuple):
    """What a graph does: `run(layers, inputs)`, and its backward for the inputs and the trained parameters."""

    run: RunLayers
    layers: Sequence[nn.Module]
    trained: Sequence[Tensor]
    inputs: Sequence[Tensor]


class Capture:
    """Its tensors borrow a memory pool's space, which the other captures in that pool use as well."""

    def __init__(self, work: Work, pool: graphs.Pool) -> None:
        """Raises a RuntimeError if the layers cannot be captured."""
        call = _Call(work)
        inputs = work.inputs
        self.has_backward = torch.is_grad_enabled() and any(x.requires_grad for x in (*inputs, *work.trained))
        static_inputs: list[Tensor] = []
        outputs: list[Tensor] = []  # the result, and then its gradient
        gradients: Gradients = []

        def forward() -> None:
            static_inputs.extend(torch.empty_like(x, memory_format=torch.contiguous_format) for x in inputs)
            outputs.append(call.forward(static_inputs))

        def backward() -> None:
            outputs.append(torch.empty_like(outputs[0]))
            gradients.extend(call.backward(*outputs))

        with random_state_kept(pool.device):
            self._graphs = pool.record([forward, backward] if self.has_backward else [forward])
        self._inputs = [_torch_compat.borrowed(x) for x in static_inputs]
        self._outputs = [_torch_compat.borrowed(x) for x in outputs]
        gradients = [None if x is None else _torch_compat.borrowed(x) for x in gradients]
        self._input_gradients = gradients[: len(inputs)]
        self._parameter_gradients = _Bundle(gradients[len(inputs) :])

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        for static, given in zip(self._inputs, inputs, strict=True):
            static.copy_(given)
        self._graphs[0].replay()
        return self._outputs[0].clone()

    def backward(self, grad_out: Tensor) -> Gradients:
        """Return the inputs' gradients and then the parameters'. Nothing else may have used the pool since `forward`.

        They are copies: `.grad` may keep what it is given, and the next replay would overwrite that.
        """
        self._outputs[1].copy_(grad_out)
        self._graphs[1].replay()
        return [None if x is None else x.clone() for x in self._input_gradients] + self._parameter_gradients.copies()


class _Bundle:
    """Contiguous tensors that are copied together, into one buffer for each dtype."""

    def __init__(self, tensors: Gradients) -> None:
        self._flat: dict[torch.dtype, list[Tensor]] = collections.defaultdict(list)
        self._layouts: list[tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int] | None] = []
        ends: dict[torch.dtype, int] = collections.defaultdict(int)
        for tensor in tensors:
            if tensor is None:
                self._layouts.append(None)
                continue
            self._flat[tensor.dtype].append(tensor.view(-1))
            self._layouts.append((tensor.dtype, tuple(tensor.shape), tensor.stride(), ends[tensor.dtype]))
            ends[tensor.dtype] += tensor.numel()

    def copies(self) -> Gradients:
        buffers = {dtype: torch.cat(tensors) for dtype, tensors in self._flat.items()}
        view = _torch_compat.untracked_viewer()
        return [None if each is None else view(buffers[each[0]], *each[1:]) for each in self._layouts]


class _Call:
    """One forward and backward, on copies of the layers whose parameters are new leaves over the same memory.

    Hooks and DistributedDataParallel do not see those, and autograd has not tied them to another stream.
    """

    def __init__(self, work: Work) -> None:
        leaves = {id(parameter): nn.Parameter(parameter.detach()) for parameter in work.trained}
        self._work = work
        self._layers = _torch_compat.copies_with_parameters(work.layers, leaves)
        self._parameters = list(leaves.values())
        self._inputs: list[Tensor] = []

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        pairs = zip(inputs, self._work.inputs, strict=True)
        self._inputs = [x.detach().requires_grad_(original.requires_grad) for x, original in pairs]
        dtype = torch.get_autocast_dtype("cuda")
        # A cast that autocast had cached would stay out of the graph, and go stale.
        with torch.autocast("cuda", dtype, torch.is_autocast_enabled("cuda"), cache_enabled=False):
            return self._work.run(self._layers, self._inputs)

    def check_leaves(self, out: Tensor) -> None:
        """Raise a RuntimeError if `out` depends on a trained tensor whose gradient a graph would not return."""
        ours = {id(leaf) for leaf in (*self._inputs, *self._parameters)}
        nodes = [] if out.grad_fn is None else [out.grad_fn]
        seen = set(nodes)
        for node in nodes:
            if hasattr(node, "variable") and id(node.variable) not in ours:
                raise RuntimeError("its layers use a trained tensor that is no parameter of theirs")
            earlier = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= earlier
            nodes += earlier

    def backward(self, out: Tensor, grad_out: Tensor) -> Gradients:
        leaves = [*self._inputs, *self._parameters]
        with torch.autocast("cuda", enabled=False):
            found = iter(torch.autograd.grad(out, [x for x in leaves if x.requires_grad], grad_out, allow_unused=True))
        gradients = [next(found) if leaf.requires_grad else None for leaf in leaves]
        return [None if gradient is None else gradient.contiguous() for gradient in gradients]


class Rehearsal:
    """An eager forward and backward that leaves no trace. It compiles the kernels, and a replay must repeat it."""

    def __init__(self, work: Work) -> None:
        self._inputs = [x.detach() for x in work.inputs]
        call = _Call(work)
        with random_state_kept(work.inputs[0].device):
            out = call.forward(work.inputs)
            call.check_leaves(out)
            self._grad_out = torch.randn_like(out)
            gradients = call.backward(out, self._grad_out) if out.requires_grad else []
        self._samples = _samples_of([out, *gradients])

    def is_repeated_by(self, capture: Capture) -> bool:
        with random_state_kept(self._inputs[0].device):
            out = capture.forward(self._inputs)
            gradients = capture.backward(self._grad_out) if capture.has_backward else []
        replayed = _samples_of([out, *gradients])
        if replayed.keys() != self._samples.keys():
            return False
        errors = torch.stack([torch.dist(replayed[place], eager) for place, eager in self._samples.items()])
        sizes = torch.stack([eager.norm() for eager in self._samples.values()])
        gradient_sizes = sizes[1:]
        if len(gradient_sizes):
            gradient_sizes.clamp_(min=_SHARE_OF_LARGEST * gradient_sizes.max())
        return bool((errors <= _TOLERANCE * sizes).all())


def _samples_of(tensors: Gradients) -> dict[int, Tensor]:
    """Return evenly spaced elements of each, by its place. Keeping all would take the gradients' memory again."""
    samples = {}
    for place, tensor in enumerate(tensors):
        if tensor is not None:
            stride = tensor.numel() // _SAMPLE_SIZE | 1  # odd, so as to meet many columns
            sample = tensor.detach().flatten()[::stride]
            samples[place] = sample.float().nan_to_num(0, 0, 0)  # where fp16 overflows, it does on both sides
    return samples


@contextlib.contextmanager
def random_state_kept(device: torch.device) -> Iterator[None]:
    state = torch.cuda.get_rng_state(device)
    try:
        yield
    finally:
        torch.cuda.set_rng_state(state, device)
