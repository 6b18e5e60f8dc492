"""Hugging Face models with random weights, at the sizes of well-known checkpoints."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple
from unittest import mock

from bench.case import Setting

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def _sizes(width: int, heads: int, layers: int, hidden: int, **others: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "intermediate_size": hidden,
        **others,
    }


_TOY = _sizes(32, 2, 1, 64)


class Family(NamedTuple):
    model: str  # the class
    config: Mapping[str, object] = {}  # where the checkpoint differs from the class's defaults
    toy: Mapping[str, object] = _TOY  # what a quick run changes
    has_flash_attention: bool = True


_DEBERTA_V3 = _sizes(768, 12, 12, 3072, vocab_size=128_100, pooler_hidden_size=768, position_buckets=256) | {
    "relative_attention": True,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "position_biased_input": False,
}
FAMILIES = {
    "MiniLM": Family("BertForSequenceClassification", _sizes(384, 12, 6, 1536)),
    "BERT-base": Family("BertForSequenceClassification"),
    "BERT-base, masked LM": Family("BertForMaskedLM"),
    "ModernBERT-base": Family("ModernBertForSequenceClassification", toy=_TOY | {"num_hidden_layers": 2}),
    "MPNet-base": Family("MPNetForSequenceClassification", has_flash_attention=False),
    "DeBERTa-v3-base": Family(
        "DebertaV2ForSequenceClassification", _DEBERTA_V3, _TOY | {"pooler_hidden_size": 32}, has_flash_attention=False
    ),
    "ViT-base": Family("ViTForImageClassification"),
    "GPT-2": Family("GPT2LMHeadModel", toy={"n_embd": 32, "n_head": 2, "n_layer": 1}),
    "t5-small": Family(
        "T5ForConditionalGeneration",
        toy={"d_model": 32, "num_heads": 1, "num_layers": 1, "d_ff": 64},
        has_flash_attention=False,
    ),
    # Llama 3.2 1B's layers, half as many, with a smaller vocabulary.
    "Llama, width 2048": Family(
        "LlamaForCausalLM", _sizes(2048, 32, 8, 8192, num_key_value_heads=8), _TOY | {"num_key_value_heads": 1}
    ),
    "Llama, width 256": Family("LlamaForCausalLM", _sizes(256, 4, 4, 768, num_key_value_heads=2, vocab_size=8000)),
}


def title(name: str, setting: Setting) -> str:
    """Returns what a table calls the model. A quick run's has nothing of the checkpoint's size, so not its name."""
    return f"toy {name.partition(',')[0].partition('-')[0]}" if setting.quick else name


def build(name: str, setting: Setting) -> "PreTrainedModel":
    import transformers

    family = FAMILIES[name]
    config = {**family.config, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    if setting.quick:
        config |= {**family.toy, "vocab_size": 500}
    model_class = getattr(transformers, family.model)
    with setting.device:
        return model_class(model_class.config_class(**config))


@contextlib.contextmanager
def ligers_rope() -> Iterator[None]:
    """Liger replaces this function for the whole process. Here it serves only Liger's own calls."""
    from liger_kernel.transformers import liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb):
        yield


def apply_liger(model: "PreTrainedModel", fuse_loss: bool = True) -> None:
    """Applies its whole-model patch to this one Llama. Call it inside `ligers_rope()`."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=fuse_loss)
