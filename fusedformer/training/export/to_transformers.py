"""A stock Hugging Face model and tokenizer. Pegasus is the pre-norm encoder-decoder with a stored position table."""

from collections.abc import Collection
from pathlib import Path

import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from torch import Tensor, nn

from fusedformer.training.export.weights import Affine, Weights, refuse_options
from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.text.sentences import INVISIBLE
from fusedformer.training.text.vocabulary import BOS_ID, EOS_ID, PAD_ID, SPECIAL_IDS, UNKNOWN_ID, Vocabulary
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.model import Transformer

_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh", "silu": "silu"}
# Each of our linear layers, and those of a Pegasus layer that share its rows.
_ENCODER_LINEARS = {
    "self_attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.out": ["self_attn.out_proj"],
    "feed_forward.up": ["fc1"],
    "feed_forward.down": ["fc2"],
}
_LINEARS = {
    "encoder": _ENCODER_LINEARS,
    "decoder": {
        **_ENCODER_LINEARS,
        "cross_attention.q": ["encoder_attn.q_proj"],
        "cross_attention.kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
        "cross_attention.out": ["encoder_attn.out_proj"],
    },
}
_NORMS = {
    "encoder": ["self_attn_layer_norm", "final_layer_norm"],
    "decoder": ["self_attn_layer_norm", "encoder_attn_layer_norm", "final_layer_norm"],
}


def check_expressible(config: TransformerConfig) -> None:
    expressible: dict[str, Collection[object]] = {
        "norm_first": [True],
        "activation": _ACTIVATIONS,
        "positions": ["sinusoidal", "learned"],
        "num_kv_heads": [None, config.num_heads],
    }
    refuse_options(config, "transformers' Pegasus", expressible)


def write(model: Transformer, vocabulary: Vocabulary, profile: CorpusProfile, folder: Path) -> None:
    stock = stock_model(model, profile.most_positions())
    positions = stock.config.max_position_embeddings
    stock.generation_config.max_new_tokens = min(profile.most_positions(), positions) - 1
    stock.save_pretrained(folder)
    _stock_tokenizer(vocabulary, positions).save_pretrained(folder)


def stock_model(model: Transformer, max_length: int = 0) -> transformers.PegasusForConditionalGeneration:
    """Returns a Pegasus with the same weights, and room for `max_length` positions or more."""
    config = model.config
    weights = Weights(model)
    check_expressible(config)
    tables = {stack: weights.position_table(stack, max_length) for stack in _LINEARS}
    token_ids = {"pad_token_id": config.pad_id, "eos_token_id": config.eos_id, "decoder_start_token_id": config.bos_id}
    stock_config = transformers.PegasusConfig(
        vocab_size=config.vocab_size,
        d_model=config.d_model,
        max_position_embeddings=len(tables["encoder"]),
        encoder_layers=config.num_encoder_layers,
        decoder_layers=config.num_decoder_layers,
        encoder_attention_heads=config.num_heads,
        decoder_attention_heads=config.num_heads,
        encoder_ffn_dim=config.d_ff,
        decoder_ffn_dim=config.d_ff,
        activation_function=_ACTIVATIONS[config.activation],
        dropout=config.dropout,
        attention_dropout=config.attention_dropout,
        activation_dropout=config.activation_dropout,
        scale_embedding=True,
        forced_eos_token_id=None,
        **token_ids,
    )
    with torch.device("cpu"), torch.no_grad():
        stock = transformers.PegasusForConditionalGeneration(stock_config).float().eval()
        stock.model.shared.weight.copy_(weights.embedding)
        for stack, table in tables.items():
            _fill_stack(getattr(stock.model, stack), stack, weights, table)
    stock.generation_config = transformers.GenerationConfig(suppress_tokens=[config.pad_id], **token_ids)
    return stock


def _fill_stack(theirs: transformers.PreTrainedModel, stack: str, weights: Weights, position_table: Tensor) -> None:
    theirs.embed_positions.weight.copy_(position_table)
    for index, layer in enumerate(theirs.layers):
        for name, parts in _LINEARS[stack].items():
            _copy_rows(weights[f"{stack}.layers.{index}.{name}"], [layer.get_submodule(part) for part in parts])
    norms = [layer.get_submodule(name) for layer in theirs.layers for name in _NORMS[stack]]
    for ours, norm in zip(weights.norms(stack), [*norms, theirs.layer_norm], strict=True):
        _copy_rows(ours, [norm])


def _copy_rows(ours: Affine, modules: list[nn.Module]) -> None:
    """Copies an equal share of the rows into each module."""
    for name, tensor in ours._asdict().items():
        for module, rows in zip(modules, tensor.chunk(len(modules)), strict=True):
            getattr(module, name).copy_(rows)


def _stock_tokenizer(vocabulary: Vocabulary, max_length: int) -> transformers.PreTrainedTokenizerFast:
    """Returns our normalisation and SentencePiece's BPE, in the terms of the `tokenizers` library."""
    pieces = vocabulary.pieces(list(range(len(vocabulary))))
    ids = {piece: index for index, piece in enumerate(pieces)}
    # SentencePiece merges whichever neighbours make the piece with the lowest id. `tokenizers` wants those listed.
    splits = ((piece[:cut], piece[cut:]) for piece in pieces[len(SPECIAL_IDS) :] for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in splits if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=pieces[UNKNOWN_ID], fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence(
        [
            normalizers.Replace(Regex(f"[{INVISIBLE}]"), ""),
            normalizers.NFC(),
            normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " "),  # Python's white space
            normalizers.Strip(),
        ]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    end = pieces[EOS_ID]
    tokenizer.post_processor = processors.TemplateProcessing(single=f"$A {end}", special_tokens=[(end, EOS_ID)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pieces[PAD_ID],
        bos_token=pieces[BOS_ID],
        eos_token=end,
        unk_token=pieces[UNKNOWN_ID],
        model_max_length=max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=True,  # a "</s>" in the text stays text
    )


class Exported:
    """The export, opened as a user would."""

    def __init__(self, folder: Path) -> None:
        self._model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def log_probabilities(self, sentence: str, labels: list[int]) -> list[float]:
        inputs = self._tokenizer(sentence, return_tensors="pt")
        logits = self._model(**inputs, labels=inputs.input_ids.new_tensor([labels])).logits[0]
        return logits.log_softmax(1)[range(len(labels)), labels].tolist()
