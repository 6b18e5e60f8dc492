"""From a step's logits to the next tokens: greedy search, sampling and beam search, each on a state that it changes.

Tokens where the bool [vocabulary] tensor `banned` is True are never chosen. The logits may be overwritten.
"""

from torch import Tensor

from fusedformer.kernels.search_state import Beams, Candidates, Search
from fusedformer.ops.beams import beam_step
from fusedformer.ops.support.backends import use_kernels
from fusedformer.ops.support.library import kernel_op
from fusedformer.ops.torch_path import next_token as torch_path
from fusedformer.ops.torch_path.beams import best_continuations
from fusedformer.ops.torch_path.next_token import sampling_step

__all__ = ["Beams", "Search", "beam_search_step", "greedy_step", "sampling_step"]

_MOST_BEAMS_IN_ONE_PROGRAM = 32  # more would spill registers
_SEARCH = [f"search_{field}" for field in Search._fields if field != "limits"]
_BEAMS = [f"beams_{field}" for field in Beams._fields]


@kernel_op("greedy_step", launcher="next_token:greedy", mutates=_SEARCH)
def _greedy_op(logits: Tensor, banned: Tensor, search: Search, eos_id: int) -> None: ...


@kernel_op("beam_search_step", launcher="next_token:beam_search", mutates=_SEARCH + _BEAMS)
def _beam_search_op(
    candidates: Candidates, search: Search, beams: Beams, eos_id: int, length_penalty: float
) -> None: ...


def greedy_step(logits: Tensor, banned: Tensor, search: Search, eos_id: int) -> None:
    """Append the likeliest token of [S, vocabulary] logits to each sentence that goes on."""
    if use_kernels("generate", logits):
        _greedy_op(logits, banned, search, eos_id)
    else:
        torch_path.greedy_step(logits, banned, search, eos_id)


def beam_search_step(
    logits: Tensor, banned: Tensor, search: Search, beams: Beams, eos_id: int, length_penalty: float
) -> None:
    """Extend the beams by [S, K, vocabulary] logits, and keep each sentence's best finished candidate.

    A sentence ends when its leading beam could no longer win, at the length that favours it most. Once K candidates
    have finished, the beam must lead at its present length. Otherwise the search would run on to the limit, where the
    length penalty rewards any cheap repetition.
    """
    width = logits.shape[1]
    if use_kernels("generate", logits):
        candidates = Candidates(*beam_step(logits, beams.scores, 2 * width, banned=banned))
        step = _beam_search_op if width <= _MOST_BEAMS_IN_ONE_PROGRAM else torch_path.beam_search_step
    else:
        candidates = Candidates(*best_continuations(logits, beams.scores, banned, 2 * width, overwrite=True))
        step = torch_path.beam_search_step
    step(candidates, search, beams, eos_id, length_penalty)
