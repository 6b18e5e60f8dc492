"""Hugging Face's model families, as data: which adapter fits each class, and what the class calls its parts.

Their `nn.LayerNorm`s and their attention need no row.
"""

from dataclasses import replace

from fusedformer.adapters.hf.layers import Adapter, BertFeedForward, BertOutput, Block, FeedForward, RmsNorm, T5Block
from fusedformer.adapters.hf.loss import Loss

Family = dict[str, Adapter]


def _like_bert(prefix: str, causal_model: str, head: str) -> Family:
    return {
        f"{prefix}SelfOutput": BertOutput(),
        f"{prefix}Output": BertOutput(),
        f"{prefix}Layer": BertFeedForward(),
        f"{prefix}ForMaskedLM": Loss("masked", head),
        causal_model: Loss("causal", head, labels_disable_cache=True),
    }


def _like_llama(prefix: str) -> Family:
    return {
        f"{prefix}RMSNorm": RmsNorm(),
        f"{prefix}MLP": FeedForward("up_proj", "act_fn", "down_proj", gate="gate_proj"),
        f"{prefix}DecoderLayer": Block(True, ("self_attn", "input_layernorm"), ("mlp", "post_attention_layernorm")),
        f"{prefix}ForCausalLM": Loss("causal"),
    }


def _like_bart(prefix: str, norm_first: bool) -> Family:
    mlp = FeedForward("fc1", "activation_fn", "fc2", hidden_dropout="activation_dropout")
    block = Block(norm_first, ("self_attn", "self_attn_layer_norm"), (mlp, "final_layer_norm"), dropout="dropout")
    return {
        f"{prefix}EncoderLayer": replace(block, clamps_fp16=True),
        f"{prefix}DecoderLayer": replace(block, cross_attention=("encoder_attn", "encoder_attn_layer_norm")),
    }


_BART_LOSS = Loss("seq2seq", logits_bias="final_logits_bias", labels_disable_cache=True)

FAMILIES: dict[str, Family] = {
    "bert": _like_bert("Bert", "BertLMHeadModel", "cls.predictions.decoder"),
    "roberta": _like_bert("Roberta", "RobertaForCausalLM", "lm_head.decoder"),
    "xlm_roberta": _like_bert("XLMRoberta", "XLMRobertaForCausalLM", "lm_head.decoder"),
    "distilbert": {
        "FFN": FeedForward("lin1", "activation", "lin2", output_dropout="dropout", method="ff_chunk"),
        "TransformerBlock": Block(False, ("attention", "sa_layer_norm"), ("ffn", "output_layer_norm")),
        "DistilBertForMaskedLM": Loss("masked", "vocab_projector", criterion="mlm_loss_fct"),
    },
    "gpt2": {
        "GPT2MLP": FeedForward("c_fc", "act", "c_proj", output_dropout="dropout"),
        "GPT2Block": Block(True, ("attn", "ln_1"), ("mlp", "ln_2")),
        "GPT2LMHeadModel": Loss("causal"),
    },
    "llama": _like_llama("Llama"),
    "mistral": _like_llama("Mistral"),
    "qwen2": _like_llama("Qwen2"),
    "qwen3": _like_llama("Qwen3"),
    "t5": {
        "T5LayerNorm": RmsNorm(follows_weight=True),
        "T5DenseActDense": FeedForward("wi", "act", "wo", hidden_dropout="dropout", casts_for_down=True),
        "T5DenseGatedActDense": FeedForward("wi_1", "act", "wo", "wi_0", "dropout", casts_for_down=True),
        "T5Block": T5Block(),
        "T5ForConditionalGeneration": Loss("seq2seq"),
    },
    "bart": _like_bart("Bart", norm_first=False) | {"BartForConditionalGeneration": _BART_LOSS},
    "marian": _like_bart("Marian", norm_first=False) | {"MarianMTModel": _BART_LOSS},
    "whisper": _like_bart("Whisper", norm_first=True)
    | {"WhisperForConditionalGeneration": Loss("seq2seq", "proj_out")},
    "vit": {
        "ViTMLP": FeedForward("fc1", "activation_fn", "fc2"),
        "ViTLayer": Block(True, ("attention", "layernorm_before"), ("mlp", "layernorm_after"), dropout="dropout"),
    },
}

ADAPTERS = {
    f"transformers.models.{family}.modeling_{family}.{name}": adapter
    for family, rows in FAMILIES.items()
    for name, adapter in rows.items()
}
