"""Which positions a stock head reads. A stack may drop its padding only if the head reads none of it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer._torch_compat import allows_graph_breaks, assert_on_device, never_compiled
from fusedformer.adapters.installing import Adapter, stock_forward
from fusedformer.adapters.refusal import Refusal
from fusedformer.ops.support.backends import can_read_values
from fusedformer.ops.support.library import run_at_trace_time

_IGNORED = -100


@dataclass
class Reads:
    """What a head tells the stack below it. Masks are boolean, and broadcast to [B, L]."""

    positions: Tensor | None = None  # whose hidden states it may read
    needed: Tensor | None = None  # for a decoder with no mask, which may drop what follows each row's last True
    has_labels: bool = False
    wants_cache: bool = False  # the caller said so; a model in between may fill in the config's default
    bounds_labels: bool = False  # its loss has no more labels than `positions`, since its code is the stock one
    most_labels: int | None = None  # that bound, which the stack learns when it reads its mask on the host

    def labelled_rows(self, hidden: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
        """The rows of [tokens, d] that count in a loss, and their labels, if finding them takes no wait for a GPU."""
        if labels.is_cpu and can_read_values(labels):
            rows = (labels != ignore_index).nonzero()[:, 0]
            return hidden.index_select(0, rows), labels[rows]
        if self.most_labels is None or ignore_index != _IGNORED or not len(labels):
            return hidden, labels
        rows = torch.nonzero_static(labels != _IGNORED, size=self.most_labels + 1, fill_value=-1)[:, 0]
        is_spare = rows < 0
        assert_on_device(is_spare[-1], "the loss has more labels than the model was given")
        rows = rows.clamp(min=0)
        return hidden.index_select(0, rows), labels[rows].masked_fill_(is_spare, _IGNORED)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.reads: Reads | None = None


_this_thread = _ThreadState()


def current_reads() -> Reads | None:
    """Those of the head whose call is in progress."""
    return _this_thread.reads


def _labelled(model: Any, ids: Tensor | None, arguments: dict[str, Any]) -> Reads:
    labels = arguments.get("labels")
    return Reads(None if labels is None else labels != _IGNORED, has_labels=labels is not None)


def _real_tokens(model: Any, ids: Tensor | None, arguments: dict[str, Any]) -> Reads:
    """It applies the attention mask to its loss itself."""
    return Reads(None)


def _next_token(model: Any, ids: Tensor | None, arguments: dict[str, Any]) -> Reads:
    labels = arguments.get("labels")
    shifted = arguments.get("shift_labels")
    kept = arguments.get("logits_to_keep", 0)
    if isinstance(kept, Tensor) or kept:  # generation, or a loss of the caller's own
        return _everything()
    if labels is None:
        return _before_tokens(arguments.get("attention_mask"))
    labelled = labels != _IGNORED
    if shifted is not None and shifted.shape != labels.shape:
        return _everything()
    # Most models shift the labels themselves, but a decoder of BART's kind takes them as they are.
    positions = labelled | (_shift(labelled, -1) if shifted is None else shifted != _IGNORED)
    pad_id = getattr(model.config, "pad_token_id", None)
    if ids is None or pad_id is None or ids.shape != labels.shape or arguments.get("attention_mask") is not None:
        return Reads(positions, has_labels=True)
    return Reads(positions, labelled | (ids != pad_id).to(labels.device), has_labels=True)


def _target(model: Any, ids: Tensor | None, arguments: dict[str, Any]) -> Reads:
    if not model.config.is_encoder_decoder:  # a language model behind a tower for images or sound
        return _next_token(model, ids, arguments)
    labels = arguments.get("labels")
    inputs = arguments.get("decoder_input_ids")
    if labels is None:
        return _before_tokens(arguments.get("decoder_attention_mask"))
    positions = labels != _IGNORED
    if arguments.get("decoder_inputs_embeds") is not None or (inputs is not None and inputs.shape != labels.shape):
        return Reads(positions, has_labels=True)
    if inputs is None:
        return Reads(positions, positions, has_labels=True)
    inputs = inputs.to(labels.device)  # the last label is shifted into the first padded position
    return Reads(positions, (inputs != model.config.pad_token_id) & (inputs != _shift(labels, 1)), has_labels=True)


def _before_tokens(mask: Any) -> Reads:
    """Without labels the caller computes any loss or score, so each real token's prediction may count."""
    return Reads(_shift(mask.bool(), -1) if isinstance(mask, Tensor) and mask.dim() == 2 else None)


def _one_token(model: Any, ids: Tensor | None, arguments: dict[str, Any]) -> Reads:
    """A classifier reads the first token; over a decoder, the last that is not `pad_token_id`, or the end tokens."""
    config = model.config
    has_labels = arguments.get("labels") is not None
    if config.is_encoder_decoder:
        return _everything() if ids is None else Reads(ids == config.eos_token_id, has_labels=has_labels)
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor):
        return Reads(None)
    if ids is not None and ids.shape != mask.shape:  # the mask covers a prefix too
        return _everything()
    columns = torch.arange(mask.shape[-1], device=mask.device)
    if not hasattr(model, "score"):
        return Reads(columns == 0, has_labels=has_labels)
    if ids is None or config.pad_token_id is None:
        return Reads(columns == mask.shape[-1] - 1, has_labels=has_labels)
    last = (columns * (ids != config.pad_token_id)).argmax(-1, keepdim=True)
    return Reads(columns == last, has_labels=has_labels)


def _everything() -> Reads:
    return Reads(torch.ones(1, dtype=torch.bool, device="cpu"))


def _shift(x: Tensor, step: int) -> Tensor:
    """One position to the right (1) or to the left (-1), filling with zeros."""
    return F.pad(x, (step, -step))


# By the ending of the class's name, which transformers uses alike in every family.
_READERS: dict[str, Callable[[Any, Tensor | None, dict[str, Any]], Reads]] = {
    "ForMaskedLM": _labelled,
    "ForTokenClassification": _labelled,
    "ElectraForPreTraining": _real_tokens,
    "ForPreTraining": _labelled,
    "ForCausalLM": _next_token,
    "LMHeadModel": _next_token,
    "BertGenerationDecoder": _next_token,
    "ForConditionalGeneration": _target,
    "MTModel": _target,
    "ForSequenceClassification": _one_token,
    "ForMultipleChoice": _one_token,
    "ForNextSentencePrediction": _one_token,
}


@dataclass(frozen=True)
class Head(Adapter):
    """Hands the stacks below a `Reads`, and changes nothing else."""

    suffix: str  # of its class's name
    is_stock: bool  # no subclass has overridden `forward`

    def takes(self, module: Any, x: Any) -> bool:
        return not torch.compiler.is_dynamo_compiling() or can_break_graph()

    def run(self, module: Any, x: Any, arguments: dict[str, Any]) -> Any:
        outer = _this_thread.reads
        _this_thread.reads = _reads_of(self, module, x, arguments)
        try:
            return self.proceed(module, x, **arguments)
        finally:
            _this_thread.reads = outer


@never_compiled
def _reads_of(head: Head, module: Any, x: Any, arguments: dict[str, Any]) -> Reads:
    ids = x if isinstance(x, Tensor) and not x.is_floating_point() else None
    reads = _READERS[head.suffix](module, ids, arguments)
    reads.bounds_labels = reads.has_labels and head.is_stock
    reads.wants_cache = bool(arguments.get("use_cache"))
    return reads


@run_at_trace_time
def can_break_graph() -> bool:
    return allows_graph_breaks()


def recognise_head(model: nn.Module, cls: type[nn.Module]) -> Head | None:
    """The adapter of a model with the `forward` of transformers' class `cls`, or None if it only joins its stacks.

    Raises a `Refusal` for a head that may read padding.
    """
    if "ForQuestionAnswering" in cls.__name__:
        raise Refusal("question answering takes a softmax over padded positions too; see docs/unpadding.md")
    suffix = next(filter(cls.__name__.endswith, _READERS), None)
    summary = getattr(model, "sequence_summary", None)
    if suffix is not None and (summary is None or summary.summary_type == "first"):
        return Head(suffix, is_stock=stock_forward(model) is cls.forward)
    if cls.__name__.endswith(("Model", "DecoderWrapper")) and "Head" not in cls.__name__:
        return None
    raise Refusal(f"{cls.__name__} may read padded positions; if it does not, swap the model inside it")
