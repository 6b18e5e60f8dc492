"""A folder that `ctranslate2.Translator` opens, with the SentencePiece model beside it."""

from collections.abc import Collection, Sequence
from pathlib import Path

import ctranslate2
import torch
from ctranslate2.specs import Activation, LayerSpec, TransformerDecoderSpec, TransformerEncoderSpec, TransformerSpec

from fusedformer.training.export.weights import Affine, Weights, refuse_options
from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.transformer.config import TransformerConfig
from fusedformer.transformer.model import Transformer

_VOCABULARY = "vocabulary.model"
_ACTIVATIONS = {
    "relu": Activation.RELU,
    "gelu": Activation.GELU,
    "gelu_tanh": Activation.GELUTanh,
    "silu": Activation.SWISH,
}


def check_expressible(config: TransformerConfig) -> None:
    expressible: dict[str, Collection[object]] = {
        "norm_first": [False, True],
        "norm": ["layer", "rms"],
        "norm_eps": [config.norm_eps],
        "activation": _ACTIVATIONS,
        "gated": [False, True],
        "positions": ["sinusoidal", "learned"],
        "num_kv_heads": [None, config.num_heads],
    }
    refuse_options(config, "CTranslate2's Transformer", expressible)


def write(model: Transformer, vocabulary: Vocabulary, profile: CorpusProfile, folder: Path) -> None:
    write_model(model, vocabulary.pieces(list(range(len(vocabulary)))), folder, profile.most_positions())
    (folder / _VOCABULARY).write_bytes(vocabulary.serialized)


def write_model(model: Transformer, pieces: Sequence[str], folder: Path, max_length: int = 0) -> None:
    """`pieces` names each token id. CTranslate2 adds the end token to a source itself."""
    config = model.config
    weights = Weights(model)
    check_expressible(config)
    spec = TransformerSpec.from_config(
        (config.num_encoder_layers, config.num_decoder_layers),
        config.num_heads,
        pre_norm=config.norm_first,
        activation=_ACTIVATIONS[config.activation],
        ffn_glu=config.gated,
        rms_norm=config.norm == "rms",
    )
    for table in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        table.weight = weights.embedding.numpy()
    for stack in ("encoder", "decoder"):
        getattr(spec, stack).position_encodings.encodings = weights.position_table(stack, max_length).numpy()
        _fill_stack(getattr(spec, stack), stack, weights, config)

    spec.register_source_vocabulary(list(pieces))
    spec.register_target_vocabulary(list(pieces))
    spec.config.bos_token = pieces[config.bos_id]
    spec.config.decoder_start_token = pieces[config.bos_id]
    spec.config.eos_token = pieces[config.eos_id]
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = config.norm_eps
    spec.validate()
    spec.optimize()
    spec.save(str(folder))


def _fill_stack(
    spec: TransformerEncoderSpec | TransformerDecoderSpec, stack: str, weights: Weights, config: TransformerConfig
) -> None:
    norms = []
    for index, layer in enumerate(spec.layer):
        linears = dict(zip(("self_attention.qkv", "self_attention.out"), layer.self_attention.linear, strict=True))
        norms.append(layer.self_attention.layer_norm)
        if stack == "decoder":
            names = "cross_attention.q", "cross_attention.kv", "cross_attention.out"
            linears.update(zip(names, layer.attention.linear, strict=True))
            norms.append(layer.attention.layer_norm)
        if config.gated:
            linears |= {"feed_forward.gate": layer.ffn.linear_0, "feed_forward.up": layer.ffn.linear_0_noact}
        else:
            linears["feed_forward.up"] = layer.ffn.linear_0
        linears["feed_forward.down"] = layer.ffn.linear_1
        norms.append(layer.ffn.layer_norm)
        for name, linear in linears.items():
            _assign(linear, ("weight", "bias"), weights[f"{stack}.layers.{index}.{name}"])
    if config.norm_first:
        norms.append(spec.layer_norm)
    for norm, ours in zip(norms, weights.norms(stack), strict=True):
        _assign(norm, ("gamma", "beta"), ours)


def _assign(spec: LayerSpec, names: tuple[str, str], ours: Affine) -> None:
    for name, tensor in zip(names, ours, strict=True):
        if tensor is not None:
            setattr(spec, name, tensor.numpy())


class Exported:
    """The export, opened as a user would."""

    def __init__(self, folder: Path) -> None:
        # CTranslate2 sets OpenMP's thread count, which is torch's too.
        self._model = ctranslate2.Translator(str(folder), compute_type="float32", intra_threads=torch.get_num_threads())
        self._vocabulary = Vocabulary((folder / _VOCABULARY).read_bytes())

    def log_probabilities(self, sentence: str, labels: list[int]) -> list[float]:
        source, target = map(self._vocabulary.pieces, (self._vocabulary.encode(sentence), labels[:-1]))
        return self._model.score_batch([source], [target])[0].log_probs
