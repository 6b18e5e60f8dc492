"""A model with its vocabulary: text in, text out."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fusedformer.files import replacing
from fusedformer.ops.checks import check_integer
from fusedformer.training.devices import choose_device, is_fast_at_bf16
from fusedformer.training.export import export_translator
from fusedformer.training.text.files import normalize
from fusedformer.training.text.vocabulary import BOS_ID, EOS_ID, WORD_START, Vocabulary
from fusedformer.transformer.model import Transformer
from fusedformer.transformer.packing import Packed

_VOCABULARY, _DESCRIPTION = "vocabulary.model", "translator.json"
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=[\u3002\uff01\uff1f])")
_TOKENS_AT_ONCE = 16_384  # source tokens times beams


class Alignment(NamedTuple):
    source: list[str]
    target: list[str]
    weights: Tensor  # [target, source]


class Translator:
    """`Translator.from_pretrained(folder).translate(lines)`, for a folder that `fusedformer train` wrote.

    `longest_source` is the most tokens that the model saw in a source sentence. It would drop words from a longer one.
    """

    def __init__(self, model: Transformer, vocabulary: Vocabulary, longest_source: int) -> None:
        self.model, self.vocabulary, self.longest_source = model, vocabulary, longest_source

    @classmethod
    def from_pretrained(cls, folder: str | os.PathLike[str], device: str | torch.device | None = None) -> Self:
        """Of one model's folder, or of a run's: its best model or, without validation, its average."""
        run = Path(folder)
        path = next((path for path in (run, run / "best", run / "average") if (path / _DESCRIPTION).is_file()), None)
        if path is None:
            raise FileNotFoundError(f"{folder} holds no translator: `fusedformer train` has saved no model there")
        model = Transformer.from_pretrained(path).to(choose_device(device))
        try:
            longest_source = json.loads((path / _DESCRIPTION).read_bytes())["longest_source"]
            vocabulary = Vocabulary((path / _VOCABULARY).read_bytes())
        except (ValueError, KeyError, RuntimeError) as error:
            raise ValueError(f"{path} has a damaged {_DESCRIPTION} or {_VOCABULARY} ({error})") from None
        if len(vocabulary) != model.config.vocab_size:
            raise ValueError(
                f"{path / _VOCABULARY} has {len(vocabulary)} pieces, but the model {model.config.vocab_size}"
            )
        return cls(model, vocabulary, longest_source)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        self.model.save_pretrained(folder)
        description = json.dumps({"longest_source": self.longest_source}) + "\n"
        # The description comes last: a folder that has it is whole.
        for name, content in ((_VOCABULARY, self.vocabulary.serialized), (_DESCRIPTION, description.encode())):
            with replacing(Path(folder, name)) as partial:
                partial.write_bytes(content)

    def export(self, folder: str | os.PathLike[str], *, to: str) -> None:
        """Write the model and its tokenizer for "transformers" or "ctranslate2", and check the result."""
        export_translator(self, Path(folder), to)

    def translate(
        self,
        lines: Iterable[str],
        *,
        beam: int = 5,
        length_penalty: float = 1.0,
        warn: Callable[[str], object] = warnings.warn,
    ) -> list[str]:
        """One translation for each line, empty for an empty one. `warn` hears of lines that were split or cut."""
        if isinstance(lines, str):
            raise TypeError("translate: lines must be a list of strings, not one string")
        parts_of_lines = [self._parts(line) for line in lines]
        outputs = iter(self._generate([part for parts in parts_of_lines for part in parts], beam, length_penalty))
        translations = []
        for number, parts in enumerate(parts_of_lines, 1):
            translated = [next(outputs) for _ in parts]
            if len(parts) > 1:
                warn(
                    f"line {number} is longer than any that the model was trained on ({self.longest_source} tokens), "
                    f"so it was translated in {len(parts)} parts"
                )
            if any(EOS_ID not in ids for ids in translated):
                warn(f"line {number}: the model did not end its translation, which was cut at the length limit")
            translations.append(normalize(" ".join(map(self.vocabulary.decode, translated))))
        return translations

    def align(self, line: str, *, beam: int = 5, length_penalty: float = 1.0) -> Alignment:
        """The last layer's cross-attention, averaged over heads. Of a line that has to be split, its first part's."""
        parts = self._parts(line)
        if not parts:
            raise ValueError("align: the line is empty")
        source, (target,) = parts[0], self._generate(parts[:1], beam, length_penalty)
        inputs = (torch.tensor([ids], device=self._device) for ids in (source, [BOS_ID, *target[:-1]]))
        weights = self.model.attention_weights(*inputs).cross[-1][0].mean(0).cpu()
        return Alignment(self.vocabulary.pieces(source), self.vocabulary.pieces(target), weights)

    @property
    def _device(self) -> torch.device:
        return self.model.embedding.weight.device

    def _parts(self, line: str) -> list[list[int]]:
        """The model's inputs for a line: none if it is empty, and one for each sentence if it is too long."""
        line = normalize(line)
        sentences = [self.vocabulary.encode(line)]
        if len(sentences[0]) > self.longest_source:
            sentences = self.vocabulary.encode(_SENTENCE_END.split(line))
        return [[*part, EOS_ID] for ids in sentences for part in self._cut_between_words(ids)]

    def _cut_between_words(self, ids: list[int]) -> Iterator[list[int]]:
        pieces, start = self.vocabulary.pieces(ids), 0
        while start < len(ids):
            end = start + self.longest_source
            if end < len(ids):
                end = next((cut for cut in range(end, start, -1) if pieces[cut].startswith(WORD_START)), end)
            yield ids[start:end]
            start = end

    def _generate(self, sources: list[list[int]], beam: int, length_penalty: float) -> list[list[int]]:
        check_integer("translate", "beam", beam, 1)
        device = self._device
        waiting = sorted(range(len(sources)), key=lambda index: len(sources[index]), reverse=True)
        outputs: dict[int, list[int]] = {}
        while len(outputs) < len(sources):
            start = len(outputs)
            chosen = waiting[start : start + max(1, _TOKENS_AT_ONCE // (beam * len(sources[waiting[start]])))]
            batch = Packed.from_sequences([sources[index] for index in chosen]).to(device)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda" and is_fast_at_bf16(device)):
                generated = self.model.generate(batch, num_beams=beam, length_penalty=length_penalty)
            for index, ids in zip(chosen, generated.tolist(), strict=True):
                outputs[index] = [token for token in ids if token != self.model.config.pad_id]
        return [outputs[index] for index in range(len(sources))]
