"""The strongest peer of unpadding: a batch flattened into one row, on FlashAttention's variable-length kernel.

This is what `DataCollatorWithFlattening` with flash-attn gives. torch's own copy of that kernel stands in, so nothing
has to be installed.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

_IMPLEMENTATION = "torch_varlen"


def flatten_batch(batch: dict[str, Tensor], is_causal: bool) -> dict[str, object]:
    """Returns the real tokens of a right-padded batch in one row, with each example's positions and offset."""
    mask = batch["attention_mask"].bool()
    positions = (mask.cumsum(1) - 1)[mask]
    offsets = nn.functional.pad(mask.sum(1).cumsum(0), (1, 0)).int()
    labels = batch["labels"]
    if labels.dim() == 2:
        labels = labels[mask][None]
        if is_causal:  # or an example's last token would be asked for the next one's first
            labels = labels.masked_fill(positions == 0, -100)
    return {
        "input_ids": batch["input_ids"][mask][None],
        "position_ids": positions[None],
        "labels": labels,
        "cu_seq_lens_q": offsets,
        "max_length_q": mask.shape[1],
    }


def use_flash_varlen(model: "PreTrainedModel") -> None:
    """Makes the model take what `flatten_batch` returns."""
    import transformers

    transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
    model.set_attn_implementation(_IMPLEMENTATION)
    if model.config._attn_implementation != _IMPLEMENTATION:
        raise NotImplementedError("its attention cannot be replaced")
    if "Classification" in type(model).__name__:  # transformers has no flattened classifier, but a user could write one
        encoder = getattr(model.base_model, "encoder", model.base_model)
        encoder.register_forward_hook(_keep_first_tokens, with_kwargs=True)


def _keep_first_tokens(module: nn.Module, args: object, kwargs: dict[str, Tensor], output: "ModelOutput") -> None:
    output.last_hidden_state = output.last_hidden_state[0, kwargs["cu_seq_lens_q"][:-1], None]


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: None,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[Tensor, None]:
    dtype = torch.get_autocast_dtype(q.device.type) if torch.is_autocast_enabled(q.device.type) else q.dtype
    q, k, v = (heads[0].transpose(0, 1).to(dtype) for heads in (q, k, v))
    reach = None if sliding_window is None else sliding_window - 1
    out, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cu_seq_lens_q,
        cu_seq_lens_q,
        max_length_q,
        max_length_q,
        dropout,
        module.is_causal,
        False,
        scale=scaling,
        window_size_left=reach,
        window_size_right=reach,
    )
    return out[None], None
