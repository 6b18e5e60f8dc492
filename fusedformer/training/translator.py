"""A model with its vocabulary: text in, text out."""

import dataclasses
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor

from fusedformer.files import replacing
from fusedformer.ops.support.checks import check_integer
from fusedformer.training.devices import choose_device, is_fast_at_bf16
from fusedformer.training.export import export_translator
from fusedformer.training.text.parts import Splitter
from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.text.sentences import join_sentences
from fusedformer.training.text.vocabulary import BOS_ID, EOS_ID, PAD_ID, Vocabulary
from fusedformer.transformer.model import Transformer
from fusedformer.transformer.packing import Packed

_VOCABULARY = "vocabulary.model"
_DESCRIPTION = "translator.json"
_TOKENS_AT_ONCE = 16_384  # source tokens times beams


class Alignment(NamedTuple):
    source: list[str]
    target: list[str]
    weights: Tensor  # [target, source]


def holds_translator(folder: Path) -> bool:
    return (folder / _DESCRIPTION).is_file()


class Translator:
    """`Translator.from_pretrained(folder).translate(lines)`, for a folder that `fusedformer train` wrote."""

    def __init__(self, model: Transformer, vocabulary: Vocabulary, profile: CorpusProfile) -> None:
        self.model = model
        self.vocabulary = vocabulary
        self.profile = profile
        self._split = Splitter(vocabulary, profile)

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], device: str | torch.device | None = None) -> Self:
        """Loads one model's folder, or a run's: its best model or, without validation, its average."""
        path = next(filter(holds_translator, (Path(folder, name) for name in ("", "best", "average"))), None)
        if path is None:
            raise FileNotFoundError(f"{folder} holds no translator: `fusedformer train` has saved no model there")
        profile, fingerprint = _read_description(path / _DESCRIPTION)
        try:
            vocabulary = Vocabulary((path / _VOCABULARY).read_bytes())
        except RuntimeError:
            raise ValueError(f"{path / _VOCABULARY} is damaged: SentencePiece cannot read it") from None
        model = Transformer.from_pretrained(path).to(choose_device(device))
        if len(vocabulary) != model.config.vocab_size or fingerprint not in (None, vocabulary.fingerprint()):
            raise ValueError(f"{path / _VOCABULARY} is damaged or is another run's: this model was not trained with it")
        return cls(model, vocabulary, profile)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        self.model.save_pretrained(folder)
        fields = dataclasses.asdict(self.profile) | {"vocabulary_sha256": self.vocabulary.fingerprint()}
        description = json.dumps(fields, indent=2, ensure_ascii=False) + "\n"
        # The description comes last: a folder that has it is whole.
        for name, content in ((_VOCABULARY, self.vocabulary.serialized), (_DESCRIPTION, description.encode())):
            with replacing(Path(folder, name)) as partial:
                partial.write_bytes(content)

    def export(self, folder: str | os.PathLike[str], *, to: Literal["transformers", "ctranslate2"]) -> None:
        """Write the model and its tokenizer for another library, and check the result."""
        export_translator(self.model, self.vocabulary, self.profile, Path(folder), to)

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int = 5,
        length_penalty: float = 1.0,
        max_output_tokens: int | None = None,
        split_sentences: bool = True,
        warn: Callable[[str], object] = warnings.warn,
        first_line: int = 1,
        progress: Callable[[float], object] = lambda fraction_done: None,
    ) -> list[str]:
        """Returns one translation for each line, empty for an empty one.

        `max_output_tokens` limits each sentence; by default the limit follows from its length and the training pairs'.
        `warn` hears of all that was not translated as given, by line number, counting from `first_line`.
        """
        if isinstance(lines, str):
            raise TypeError("translate: lines must be a list of strings, not one string")
        split = [self._split(line, split_sentences) for line in lines]
        sources = [part for line in split for part in line.parts if not isinstance(part, str)]
        generated: dict[int, list[int]] = {}
        for batch in self._generate(sources, beam, length_penalty, max_output_tokens):
            generated |= batch
            progress(len(generated) / len(sources))
        outputs = (generated[index] for index in range(len(sources)))
        translations = []
        for number, line in enumerate(split, first_line):
            parts = [part if isinstance(part, str) else next(outputs) for part in line.parts]
            if any(isinstance(ids, list) and EOS_ID not in ids for ids in parts):
                line.warnings.append("the model did not end its translation, which was cut at the length limit")
            for warning in line.warnings:
                warn(f"line {number}: {warning}")
            texts = [part if isinstance(part, str) else self.vocabulary.decode(part) for part in parts]
            translations.append(join_sentences(texts))
        return translations

    def can_translate(self, line: str) -> bool:
        """Returns False for a line that is empty, or that would only be copied."""
        return not all(isinstance(part, str) for part in self._split(line).parts)

    def align(
        self, line: str, *, beam: int = 5, length_penalty: float = 1.0, max_output_tokens: int | None = None
    ) -> Alignment:
        """Returns the last layer's cross-attention, averaged over heads, for the line's first sentence."""
        source = next((part for part in self._split(line).parts if not isinstance(part, str)), None)
        if source is None:
            raise ValueError(f"align: {line!r} holds nothing that the model can translate")
        target = next(self._generate([source], beam, length_penalty, max_output_tokens))[0]
        inputs = (torch.tensor([ids], device=self._device) for ids in (source, [BOS_ID, *target[:-1]]))
        weights = self.model.attention_weights(*inputs).cross[-1][0].mean(0).cpu()
        return Alignment(self.vocabulary.pieces(source), self.vocabulary.pieces(target), weights)

    @property
    def _device(self) -> torch.device:
        return self.model.embedding.weight.device

    def _generate(
        self, sources: list[list[int]], beam: int, length_penalty: float, limit: int | None
    ) -> Iterator[dict[int, list[int]]]:
        """Yields translations by their source's index, in batches of like lengths, which end at about the same step."""
        check_integer("translate", "beam", beam, 1)
        if limit is not None:
            check_integer("translate", "max_output_tokens", limit, 1)
        device = self._device
        limits = [limit or self.profile.output_limit(len(source)) for source in sources]
        waiting = sorted(range(len(sources)), key=lambda index: len(sources[index]), reverse=True)
        while waiting:
            longest = max(len(sources[waiting[0]]), limits[waiting[0]] // 3)  # long outputs need a long KV cache
            count = max(1, _TOKENS_AT_ONCE // (beam * longest))
            chosen = waiting[:count]
            waiting = waiting[count:]
            batch = Packed.from_sequences([sources[index] for index in chosen]).to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda" and is_fast_at_bf16(device)):
                rows = self.model.generate(
                    batch,
                    max_new_tokens=[limits[index] for index in chosen],
                    num_beams=beam,
                    length_penalty=length_penalty,
                ).tolist()
            yield {index: [token for token in row if token != PAD_ID] for index, row in zip(chosen, rows, strict=True)}


def _read_description(path: Path) -> tuple[CorpusProfile, str | None]:
    """Returns the profile, and the fingerprint of the vocabulary."""
    try:
        fields = dict(json.loads(path.read_bytes()))
        fingerprint = fields.pop("vocabulary_sha256", None)
        return CorpusProfile(**fields), fingerprint
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is from a newer fusedformer: {error}") from None
