"""A language model's training loss, computed from the hidden states so that the logits never exist."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedformer.adapters.adapter import Fusions, stock_class
from fusedformer.adapters.conditions import is_bare
from fusedformer.adapters.hf.layers import Adapter, can_skip, follow
from fusedformer.adapters.mlp import linear_parameters
from fusedformer.ops.backends import log_step_down
from fusedformer.ops.loss import linear_cross_entropy

_IGNORED = -100


@dataclass(frozen=True)
class Loss(Adapter):
    """Runs the stock `forward` without the labels, and with a head that only notes its input."""

    task: Literal["causal", "masked", "seq2seq"]
    head: str = "lm_head"
    logits_bias: str | None = None  # added after the head
    criterion: str | None = None  # a loss module that the model keeps, and a user may have changed
    labels_disable_cache: bool = False

    def _obstacle(self, model: Any) -> str | None:
        names = self.head.split(".")
        if not can_skip(model, tuple(".".join(names[:count]) for count in range(1, len(names)))):
            return "a module around the output layer is replaced or has hooks"
        if linear_parameters(follow(model, self.head)) is None:
            return "the output layer is wrapped, sharded or has hooks"
        if self.task == "causal" and not _has_stock_causal_loss(model):
            return "the model has its own loss_function"
        if self.criterion is not None and not _is_default_criterion(follow(model, self.criterion)):
            return f"the model has its own {self.criterion}"
        return None

    def fusions(self, module: Any) -> Fusions:
        return {"loss": self._obstacle(module)}

    def takes(self, module: nn.Module, x: Any) -> bool:
        # Accelerate keeps a reference to `forward`, which outlives `restore`.
        return module.training and hasattr(module, "fused_by")

    def run(self, module: Any, x: Tensor, arguments: dict[str, Any]) -> Any:
        labels, kept = arguments.pop("labels", None), arguments.get("logits_to_keep", 0)
        if labels is None or not isinstance(kept, int) or kept:
            return None
        obstacle = self._obstacle(module)
        if obstacle is not None:
            log_step_down("fuse_loss", obstacle)
            return None
        if self.task == "seq2seq" and all(
            arguments.get(f"decoder_{x}") is None for x in ("input_ids", "inputs_embeds")
        ):
            arguments["decoder_input_ids"] = _shifted_right(labels, module.config)
        if self.labels_disable_cache:
            arguments["use_cache"] = False
        as_dict = arguments.pop("return_dict", None)
        output, hidden = _without_head(module, self.head, x, arguments)
        fields = {name: value for name, value in output.items() if name != "logits"}
        output = type(output)(loss=self._loss(module, hidden, labels, arguments), **fields)
        return output if (module.config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def _loss(self, model: nn.Module, hidden: Tensor, labels: Tensor, arguments: dict[str, Any]) -> Tensor:
        weight, bias = linear_parameters(follow(model, self.head))  # type: ignore[misc]
        if self.logits_bias is not None:
            extra = follow(model, self.logits_bias).flatten().to(weight)
            bias = extra if bias is None else bias + extra
        ignored, count, out_dtype = _IGNORED, None, None
        if self.task == "causal":
            ignored, count = arguments.get("ignore_index", _IGNORED), arguments.get("num_items_in_batch")
            shifted, out_dtype = arguments.get("shift_labels"), torch.float32
            labels = F.pad(labels, (0, 1), value=ignored)[..., 1:] if shifted is None else shifted
        loss = linear_cross_entropy(
            hidden.flatten(0, -2), weight, labels.flatten().to(hidden.device), linear_bias=bias,
            reduction="mean" if count is None else "sum", ignore_index=ignored, out_dtype=out_dtype,
        )  # fmt: skip
        return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


def _without_head(model: Any, path: str, x: Tensor, arguments: dict[str, Any]) -> tuple[Any, Tensor]:
    """(the stock output, with logits of no rows; what the head was given)

    The head is exchanged in its parent, since `torch.compile` can trace neither a temporary hook nor a `forward`.
    """
    parent, _, name = path.rpartition(".")
    siblings = (follow(model, parent) if parent else model)._modules
    head, seen = siblings[name], []

    def note(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden.new_empty((0, head.weight.shape[0]))

    siblings[name] = note
    try:
        return stock_class(model).forward(model, x, **arguments, return_dict=True), seen[0]
    finally:
        siblings[name] = head


def _shifted_right(labels: Tensor, config: Any) -> Tensor:
    ids = F.pad(labels, (1, 0), value=config.decoder_start_token_id)[..., :-1]
    return ids.masked_fill(ids == _IGNORED, config.pad_token_id)


def _has_stock_causal_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    # The `loss_function` property would say the same, but it logs, which `torch.compile` cannot trace.
    return getattr(model, "_loss_function", LOSS_MAPPING.get(model.loss_type, ForCausalLMLoss)) is ForCausalLMLoss


def _is_default_criterion(criterion: nn.Module) -> bool:
    if type(criterion) is not nn.CrossEntropyLoss or not is_bare(criterion) or criterion.weight is not None:
        return False
    return (criterion.ignore_index, criterion.reduction, criterion.label_smoothing) == (_IGNORED, "mean", 0)
