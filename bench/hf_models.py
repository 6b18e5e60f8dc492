"""Hugging Face models with random weights, at the sizes of well-known checkpoints."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

from bench.case import Setting


class Family(NamedTuple):
    model: str
    config: dict[str, int]
    tiny: dict[str, int]  # what a quick run changes


def _sizes(width: int, heads: int, layers: int, hidden: int, **others: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_hidden_layers": layers,
        "intermediate_size": hidden,
        **others,
    }


_TINY = _sizes(32, 2, 1, 64)
FAMILIES = {
    "MiniLM": Family("BertForSequenceClassification", _sizes(384, 12, 6, 1536), _TINY),
    "BERT-base": Family("BertForSequenceClassification", {}, _TINY),
    "BERT-base, masked LM": Family("BertForMaskedLM", {}, _TINY),
    "ViT-base": Family("ViTForImageClassification", {}, _TINY),
    "GPT-2": Family("GPT2LMHeadModel", {}, {"n_embd": 32, "n_head": 2, "n_layer": 1}),
    "t5-small": Family("T5ForConditionalGeneration", {}, {"d_model": 32, "num_heads": 1, "num_layers": 1, "d_ff": 64}),
    # Llama 3.2 1B's layers, half as many, with a smaller vocabulary.
    "Llama, width 2048": Family(
        "LlamaForCausalLM", _sizes(2048, 32, 8, 8192, num_key_value_heads=8), _TINY | {"num_key_value_heads": 1}
    ),
    "Llama, width 256": Family(
        "LlamaForCausalLM", _sizes(256, 4, 4, 768, num_key_value_heads=2, vocab_size=8000), _TINY
    ),
}


def build(name: str, setting: Setting) -> Any:
    import transformers

    family = FAMILIES[name]
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    sizes = family.config | (family.tiny | {"vocab_size": 500} if setting.quick else {})
    cls = getattr(transformers, family.model)
    with setting.device:
        return cls(cls.config_class(**sizes, **tokens))


@contextlib.contextmanager
def ligers_rope() -> Iterator[None]:
    """Liger replaces this function for the whole process. Here it serves only Liger's own calls."""
    from liger_kernel.transformers import liger_rotary_pos_emb
    from transformers.models.llama import modeling_llama

    with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", liger_rotary_pos_emb):
        yield


def apply_liger(model: Any, fuse_loss: bool = True) -> Any:
    """Its whole-model patch, on this one Llama. Call it inside `ligers_rope()`."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.models.llama import modeling_llama

    with mock.patch.dict(vars(modeling_llama)):
        apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=fuse_loss)
    return model
