"""The launcher of csrc/beam_step.cu."""

import torch
from torch import Tensor

from fusedformer.kernels.cuda import extension
from fusedformer.kernels.cuda.extension import pointer
from fusedformer.kernels.launching import runtime


def select(outputs: tuple[Tensor, ...], logits: Tensor, beam_scores: Tensor, banned: Tensor | None) -> None:
    """Fill the scores, beam indices and tokens, each [sentences, k]."""
    scores, beam_indices, tokens = outputs
    sentences, beams, vocabulary = logits.shape
    k = scores.shape[1]
    device = logits.device
    logits = logits if logits.stride(2) == 1 else logits.contiguous()
    beam_scores = beam_scores.contiguous()
    banned = runtime.contiguous(banned)
    per_beam = min(k, vocabulary)
    shortlists = runtime.empty((sentences, beams, per_beam), logits, torch.int64)
    extension.launch(
        "beam_step",
        device,
        logits=pointer(logits, logits.dtype, device),
        dtype=extension.DTYPE_CODES[logits.dtype],
        sentences=sentences,
        beams=beams,
        vocabulary=vocabulary,
        sentence_stride=logits.stride(0),
        beam_stride=logits.stride(1),
        beam_scores=pointer(beam_scores, torch.float32, device, sentences * beams),
        banned=pointer(banned, torch.bool, device, vocabulary),
        k=k,
        per_beam=per_beam,
        shortlists=pointer(shortlists, torch.int64, device),
        scores=pointer(scores, torch.float32, device, sentences * k),
        beam_indices=pointer(beam_indices, torch.int64, device, sentences * k),
        tokens=pointer(tokens, torch.int64, device, sentences * k),
    )
