"""How `generate` chooses tokens."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.ops.checks import INDEX_DTYPES, check_integer, check_tensor
from fusedformer.transformer.config import TransformerConfig

_OP = "generate"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions:
    max_new_tokens: int | Sequence[int] | Tensor | None = None  # or one per sentence; by default 2 x its length + 10
    min_new_tokens: int = 0  # before the end token
    num_beams: int = 1
    length_penalty: float = 1.0  # a beam's score is its log-probability over `length ** length_penalty`
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        check_integer(_OP, "min_new_tokens", self.min_new_tokens, 0)
        check_integer(_OP, "num_beams", self.num_beams, 1)
        if self.top_k is not None:
            check_integer(_OP, "top_k", self.top_k, 1)
        if not -5 <= self.length_penalty <= 5:  # beyond that, scores leave fp32's range
            raise ValueError(f"{_OP}: length_penalty must be between -5 and 5, not {self.length_penalty}")
        if not 1e-30 < self.temperature < 1e30:
            raise ValueError(f"{_OP}: temperature must be positive, between 1e-30 and 1e30, not {self.temperature}")
        if not isinstance(self.generator, torch.Generator | None):
            raise TypeError(f"{_OP}: generator must be a torch.Generator, not {type(self.generator).__name__}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"{_OP}: top_p must be above 0 and at most 1, not {self.top_p}")
        if self.do_sample and self.num_beams > 1:
            raise ValueError(f"{_OP}: do_sample=True needs num_beams=1, not {self.num_beams}")
        for name in ("temperature", "top_k", "top_p", "generator"):
            if not self.do_sample and getattr(self, name) != getattr(SearchOptions, name):
                raise ValueError(f"{_OP}: {name} applies to sampling; pass do_sample=True with it")

    def limits(self, lengths: Tensor, config: TransformerConfig, start: Tensor | int = 0) -> Tensor:
        """The most new tokens for each input of these lengths, whose decoding begins at position `start`."""
        room = config.max_positions - start if config.positions == "learned" else None
        if self.max_new_tokens is None:
            limits = (2 * lengths.long() + 10).clamp(min=self.min_new_tokens)
            limits = limits if room is None else limits.clamp(max=room).clamp(min=self.min_new_tokens)
        else:
            limits = torch.as_tensor(self.max_new_tokens, device=lengths.device)
        limits = limits.expand(lengths.shape) if limits.dim() == 0 else limits
        check_tensor(_OP, "max_new_tokens", limits, dtypes=INDEX_DTYPES, shape=lengths.shape)
        if (limits < self.min_new_tokens).any():
            raise ValueError(f"{_OP}: max_new_tokens must be at least min_new_tokens, {self.min_new_tokens}")
        if room is not None and (limits > room).any():
            raise ValueError(
                f"{_OP}: min_new_tokens or max_new_tokens would pass max_positions, {config.max_positions}"
            )
        return limits.to(torch.int64, copy=True).contiguous()
