"""Tiny models of every variant, and batches for them."""

import torch
from torch.nn.utils.rnn import pad_sequence

import fusedformer as ff
from tests.helpers import DEVICE

PAD, BOS, EOS = 0, 1, 2
FEATURES = 6

VARIANTS = {
    "post-norm": ("Transformer", {}),
    "pre-norm": ("Transformer", {"norm_first": True}),
    "grouped-query": ("Transformer", {"num_kv_heads": 2}),
    "multi-query": ("Transformer", {"num_kv_heads": 1}),
    "rms-norm": ("Transformer", {"norm": "rms", "norm_first": True}),
    "gated": ("Transformer", {"gated": True, "activation": "silu"}),
    "learned": ("Transformer", {"positions": "learned", "max_positions": 40}),
    "rotary": ("Transformer", {"positions": "rotary", "num_kv_heads": 2}),
    "two-vocabularies": ("Transformer", {"source_vocab_size": 17}),
    "start-is-end": ("Transformer", {"bos_id": EOS}),
    "cross-layers": (
        "Transformer",
        {"num_encoder_layers": 2, "num_decoder_layers": 2, "cross_attention_layers": [1, 0]},
    ),
    "frames": ("Transformer", {"source_features": FEATURES}),
    "checkpointed": ("Transformer", {"checkpoint_activations": True}),
    "predicted-length": ("NonAutoregressiveTransformer", {"max_output_length": 8}),
    "fixed-length": ("NonAutoregressiveTransformer", {"output_length": "fixed", "max_output_length": 8}),
    "encoder-only": ("EncoderOnlyTransformer", {}),
    "decoder-only": ("DecoderOnlyTransformer", {"positions": "rotary", "norm_first": True}),
}


def tiny_config(**options):
    sizes = {"vocab_size": 11, "d_model": 32, "num_heads": 4, "num_encoder_layers": 1, "num_decoder_layers": 1}
    return ff.TransformerConfig(**sizes | {"d_ff": 48, "dropout": 0.0} | options)


def build(variant="post-norm", device=DEVICE, **options):
    kind, fields = VARIANTS[variant]
    return getattr(ff, kind)(tiny_config(**fields | options)).to(device)


def scrambled(model, scale=0.2):
    """Fresh biases are 0 and fresh norm weights 1, which would hide their mix-ups."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn(parameter.shape).to(parameter)
    return model


def talkative(variant="post-norm", **options):
    """With small embeddings, a random model does more than repeat its last token."""
    model = scrambled(build(variant, **{"num_decoder_layers": 2} | options), 0.3)
    with torch.no_grad():
        model.embedding.weight *= 0.3
    return model


def reference_for(model):
    reference = getattr(ff.reference, type(model).__name__)(model.config).to(model.embedding.weight)
    reference.load_state_dict(model.state_dict())
    return reference.train(model.training)


def padded(sequences, device=DEVICE):
    return pad_sequence([torch.tensor(ids, dtype=torch.int64) for ids in sequences], batch_first=True).to(device)


def sentences(lengths, vocab_size=11):
    return [torch.randint(3, vocab_size, (length,)).tolist() for length in lengths]


def translation_batch(sources, targets, bos_id=BOS):
    return padded(sources), padded([[bos_id, *ids] for ids in targets]), padded([[*ids, EOS] for ids in targets])


def uneven_batch():
    return translation_batch(sentences([5, 1, 7]), sentences([3, 6, 0]))


def packed_batch(source_lengths, target_lengths):
    batch = translation_batch(sentences(source_lengths), sentences(target_lengths))
    return [ff.Packed.from_padded(ids, PAD) for ids in batch]


def source_for(model, sources):
    """(source, keyword arguments). Frames are a fixed code for each id, with NaN for padding."""
    ids = padded(sources)
    if model.config.source_features is None:
        return ids, {}
    codes = torch.randn(64, FEATURES, generator=torch.Generator().manual_seed(0)).to(ids.device)
    codes[PAD] = torch.nan
    return codes[ids], {"source_lengths": (ids != PAD).sum(1)}


def batch_for(model, sources, targets):
    """(inputs, labels, keyword arguments) with which any of the models learns `targets` from `sources`."""
    source, options = source_for(model, sources)
    _, decoder_input, labels = translation_batch(sources, targets, model.config.bos_id)
    if isinstance(model, ff.Transformer):
        return (source, decoder_input), labels, options
    if isinstance(model, ff.NonAutoregressiveTransformer):
        return (source,), labels, options
    pairs = list(zip(sources, targets, strict=True))
    if isinstance(model, ff.EncoderOnlyTransformer):
        return (source,), padded([(target + ids)[: len(ids)] for ids, target in pairs]), options
    prompts_and_answers = padded([[*ids, BOS, *target] for ids, target in pairs])
    return (prompts_and_answers,), padded([[PAD] * len(ids) + [*target, EOS] for ids, target in pairs]), options


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def rows_of(tokens):
    return [[token for token in row if token != PAD] for row in tokens.tolist()]
