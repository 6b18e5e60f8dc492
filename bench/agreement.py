"""How far a contender's results are from the first peer's."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from fusedformer.cli.tryout.workload import sample as sample

Error = Callable[[Sequence[Tensor], Sequence[Tensor]], float]

_FEWEST_TO_AVERAGE = 1000


def gradients_of(parameters: Iterable[Tensor]) -> Tensor:
    """Returns a sample of all of a model's gradients, as one vector."""
    return torch.cat([sample(parameter.grad, 1024) for parameter in parameters if parameter.grad is not None])


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return _worst((a - b).norm() / b.norm() for a, b in zip(results, expected, strict=True))


def magnitude_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns how far the norms differ, for contenders that draw different dropout masks."""
    # Short vectors vary too much by chance to compare.
    pairs = [(a, b) for a, b in zip(results, expected, strict=True) if len(b) >= _FEWEST_TO_AVERAGE]
    return _worst((a.norm() / b.norm() - 1).abs() for a, b in pairs)


def share_that_differs(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Returns the share of unequal tokens. A few may differ, where two logits nearly tie."""
    return _worst((a != b).double().mean() for a, b in zip(results, expected, strict=True))


def with_dropout(rate: float) -> Error:
    return magnitude_error if rate else relative_error


def _worst(errors: Iterable[Tensor]) -> float:
    return float(torch.stack(list(errors)).max())  # NaN wins
