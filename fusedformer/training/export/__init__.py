"""A translator as a model of another library: see `Translator.export`."""

import importlib
import random
from pathlib import Path
from typing import Protocol

import torch

from fusedformer.files import replacing
from fusedformer.ops.support.checks import check_choice
from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.text.vocabulary import Vocabulary
from fusedformer.transformer.model import Transformer

TARGETS = ("transformers", "ctranslate2")
_CHECKED_SENTENCES = 8
_CHECKED_TOKENS = 12
_TOLERANCE = 5e-3  # of a token's log-probability, in fp32


class Exported(Protocol):
    """An export, opened with the other library as a user would."""

    def log_probabilities(self, sentence: str, labels: list[int]) -> list[float]: ...


def export_translator(
    model: Transformer, vocabulary: Vocabulary, profile: CorpusProfile, folder: Path, to: str
) -> None:
    """`folder` appears only once the export is whole and has passed its check."""
    check_choice("export", "to", to, TARGETS)
    target = importlib.import_module(f"{__name__}.to_{to}")
    target.check_expressible(model.config)
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is there already; export to a new or empty folder")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with replacing(folder) as partial:
        partial.mkdir()
        try:
            target.write(model, vocabulary, profile, partial)
        except Exception as error:
            # safetensors and tokenizers, which are written in Rust, raise no OSError for a failed write.
            if isinstance(error, OSError) or "(os error " in str(error):
                raise OSError(f"could not write {folder}: {error}") from error
            raise
        _check(model, vocabulary, profile, target.Exported(partial), to)


def _check(original: Transformer, vocabulary: Vocabulary, profile: CorpusProfile, exported: Exported, to: str) -> None:
    """Compares log-probabilities rather than translations, which could differ by a tie or agree by luck."""
    config = original.config
    # The same weights as the export has them: on the CPU, in fp32, with no dropout.
    with torch.device("meta"):
        model = type(original)(config).eval()
    model.load_state_dict({name: weight.float().cpu() for name, weight in original.state_dict().items()}, assign=True)

    generator = random.Random(0)
    ordinary_ids = [index for index in range(len(vocabulary)) if vocabulary.decode([index]).isalnum()]
    length = min(_CHECKED_TOKENS, profile.longest_source)
    for _ in range(_CHECKED_SENTENCES):
        sentence = vocabulary.decode(generator.choices(ordinary_ids or range(len(vocabulary)), k=length)).strip()
        source = torch.tensor([[*vocabulary.encode(sentence), config.eos_id]], device="cpu")
        translation = model.generate(source, max_new_tokens=_CHECKED_TOKENS)[0].tolist()
        labels = [*(token for token in translation if token != config.eos_id), config.eos_id]
        with torch.no_grad():
            logits = model(source, source.new_tensor([[config.bos_id, *labels[:-1]]]))[0]
        ours = logits.log_softmax(1)[range(len(labels)), labels]
        error = float((ours - ours.new_tensor(exported.log_probabilities(sentence, labels))).abs().max())
        if not error <= _TOLERANCE:
            raise ValueError(
                f"the export to {to} failed its check, and was not kept: "
                f"for {sentence!r}, a token's log-probability is off by {error:.3g}"
            )
