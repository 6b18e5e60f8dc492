"""Hugging Face's model families, as data: which adapter fits each class, and what the class calls its parts.

Their `nn.LayerNorm`s and their attention need no row.
"""

from dataclasses import replace

from fusedformer.adapters.hf.layers import Adapter, BertFeedForward, BertOutput, Block, FeedForward, T5Block

Family = dict[str, Adapter]


def _like_bert(prefix: str) -> Family:
    return {f"{prefix}SelfOutput": BertOutput(), f"{prefix}Output": BertOutput(), f"{prefix}Layer": BertFeedForward()}


def _like_llama(prefix: str) -> Family:
    return {f"{prefix}DecoderLayer": Block(True, ("self_attn", "input_layernorm"), ("mlp", "post_attention_layernorm"))}


def _like_bart(prefix: str, norm_first: bool) -> Family:
    mlp = FeedForward("fc1", "activation_fn", "fc2", hidden_dropout="activation_dropout")
    block = Block(norm_first, ("self_attn", "self_attn_layer_norm"), (mlp, "final_layer_norm"), dropout="dropout")
    return {
        f"{prefix}EncoderLayer": replace(block, clamps_fp16=True),
        f"{prefix}DecoderLayer": replace(block, cross_attention=("encoder_attn", "encoder_attn_layer_norm")),
    }


FAMILIES: dict[str, Family] = {
    "bert": _like_bert("Bert"),
    "roberta": _like_bert("Roberta"),
    "xlm_roberta": _like_bert("XLMRoberta"),
    "distilbert": {
        "FFN": FeedForward("lin1", "activation", "lin2", output_dropout="dropout", method="ff_chunk"),
        "TransformerBlock": Block(False, ("attention", "sa_layer_norm"), ("ffn", "output_layer_norm")),
    },
    "gpt2": {"GPT2Block": Block(True, ("attn", "ln_1"), ("mlp", "ln_2"))},
    "llama": _like_llama("Llama"),
    "mistral": _like_llama("Mistral"),
    "qwen2": _like_llama("Qwen2"),
    "qwen3": _like_llama("Qwen3"),
    "t5": {"T5Block": T5Block()},
    "bart": _like_bart("Bart", norm_first=False),
    "marian": _like_bart("Marian", norm_first=False),
    "whisper": _like_bart("Whisper", norm_first=True),
    "vit": {"ViTLayer": Block(True, ("attention", "layernorm_before"), ("mlp", "layernorm_after"), dropout="dropout")},
}

ADAPTERS = {
    f"transformers.models.{family}.modeling_{family}.{name}": adapter
    for family, rows in FAMILIES.items()
    for name, adapter in rows.items()
}
