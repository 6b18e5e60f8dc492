"""Greedy search, sampling and beam search on a KV cache. `loop.py` is the place to start."""

from fusedformer.transformer.generation.loop import check_finite, generate
from fusedformer.transformer.generation.options import MOST_TOKENS, Options
from fusedformer.transformer.generation.workspace import release

__all__ = ["MOST_TOKENS", "Options", "check_finite", "generate", "release"]
