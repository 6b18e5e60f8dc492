"""The options of `generate`, checked."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from fusedformer.ops.support.checks import INDEX_DTYPES, check_choice, check_integer, check_tensor
from fusedformer.transformer.config import TransformerConfig

_OP = "generate"
# Larger values are slips, which would otherwise run until the memory ends.
MOST_TOKENS = 2**20
_MOST_BEAMS = 2**10
_WITHOUT_SAMPLING = {"temperature": 1.0, "top_k": None, "top_p": 1.0, "generator": None}


@dataclasses.dataclass(frozen=True)
class Options:
    """`Transformer.generate` says what each means."""

    max_new_tokens: int | Sequence[int] | Tensor | None
    min_new_tokens: int
    num_beams: int
    length_penalty: float
    do_sample: bool
    temperature: float
    top_k: int | None
    top_p: float
    generator: torch.Generator | None
    cuda_graph: bool

    def __post_init__(self) -> None:
        if isinstance(self.max_new_tokens, int):
            check_integer(_OP, "max_new_tokens", self.max_new_tokens, 0, MOST_TOKENS)
        check_integer(_OP, "min_new_tokens", self.min_new_tokens, 0, MOST_TOKENS)
        check_integer(_OP, "num_beams", self.num_beams, 1, _MOST_BEAMS)
        for name in ("do_sample", "cuda_graph"):
            check_choice(_OP, name, getattr(self, name), (False, True))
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
        for name, default in _WITHOUT_SAMPLING.items():
            if not self.do_sample and getattr(self, name) != default:
                raise ValueError(f"{_OP}: {name} applies to sampling; pass do_sample=True with it")

    def of_a_step(self) -> tuple[object, ...]:
        """Those that a recorded step has built in."""
        return self.num_beams, self.length_penalty, self.do_sample, self.temperature, self.top_k, self.top_p

    def limits(self, lengths: Tensor, prompt_lengths: Tensor, config: TransformerConfig) -> Tensor:
        """The most new tokens for inputs of these lengths, of which the decoder reads `prompt_lengths`. On the CPU."""
        room = config.max_positions + 1 - prompt_lengths if config.positions == "learned" else None
        if self.max_new_tokens is None:
            limits = 2 * lengths + 10
            limits = (limits if room is None else limits.clamp(max=room)).clamp(min=self.min_new_tokens)
        else:
            limits = torch.as_tensor(self.max_new_tokens, device="cpu")
            limits = limits.expand(lengths.shape) if limits.dim() == 0 else limits
            check_tensor(_OP, "max_new_tokens", limits, dtypes=INDEX_DTYPES, shape=lengths.shape)
            if (limits > MOST_TOKENS).any():
                raise ValueError(f"{_OP}: max_new_tokens must be at most {MOST_TOKENS}, not {int(limits.max())}")
        if (limits < self.min_new_tokens).any():
            raise ValueError(f"{_OP}: max_new_tokens must be at least min_new_tokens, {self.min_new_tokens}")
        if room is not None and (limits > room).any():
            raise ValueError(
                f"{_OP}: min_new_tokens or max_new_tokens would pass max_positions, {config.max_positions}"
            )
        return limits.to(torch.int64, copy=True).contiguous()
