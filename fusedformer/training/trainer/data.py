"""The training pairs as token ids in flat arrays, and which of them make each batch."""

import collections
import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from typing import NamedTuple

import numpy as np
import torch

from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.profile import SPARE_TOKENS, CorpusProfile
from fusedformer.training.text.sentences import has_letter, split_sentences
from fusedformer.training.text.vocabulary import BOS_ID, EOS_ID, LONGEST_PIECE, Vocabulary
from fusedformer.transformer.packing import Capacity, Packed

_PAIRS_AT_ONCE = 4096
_PROFILED_LINES = 10_000


class Batch(NamedTuple):
    source: Packed
    decoder_input: Packed
    labels: Packed


class Sentences:
    """One language's ids, end to end. Each sentence ends with `EOS_ID`."""

    def __init__(self, ids: np.ndarray) -> None:
        self.ids = ids
        self._ends = np.flatnonzero(ids == EOS_ID) + 1
        self.lengths = np.diff(self._ends, prepend=0).astype(np.int32)
        self.longest = int(self.lengths.max(initial=0))

    def span(self, index: int) -> slice:
        return slice(self._ends[index] - self.lengths[index], self._ends[index])

    def take(self, chosen: np.ndarray) -> Packed:
        lengths = self.lengths[chosen]
        places = np.repeat(self._ends[chosen] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        return Packed.from_lengths(torch.from_numpy(self.ids[places].astype(np.int64)), torch.from_numpy(lengths))


class Corpus:
    """The pairs that have 1 to `max_length` tokens on each side. `skipped` counts the others, by reason."""

    def __init__(self, text: ParallelText, vocabulary: Vocabulary, max_length: int) -> None:
        self.skipped: collections.Counter[str] = collections.Counter()
        dtype = np.min_scalar_type(len(vocabulary) - 1)
        sides = bytearray(), bytearray()
        # Tokenising takes 40 times a line's size in memory. A line that can never fit is judged by its characters.
        pairs = (pair for pair in text.pairs() if text.raw or self._admit(pair, LONGEST_PIECE * max_length, max_length))
        while chunk := list(itertools.islice(pairs, _PAIRS_AT_ONCE)):
            encoded = (vocabulary.encode(list(lines)) for lines in zip(*chunk, strict=True))
            kept = [pair for pair in zip(*encoded, strict=True) if self._admit(pair, max_length, max_length)]
            for index, side in enumerate(sides):
                ids = itertools.chain.from_iterable((*pair[index], EOS_ID) for pair in kept)
                side += np.fromiter(ids, dtype).tobytes()
        self.source, self.target = (Sentences(np.frombuffer(side, dtype)) for side in sides)
        if not len(self):
            raise ValueError(f"there is no pair to train on in {text}: {self.describe_skipped()}")

    def _admit(self, pair: Sequence[Sized], longest: int, max_length: int) -> bool:
        if not all(pair):
            self.skipped["with an empty side"] += 1
        elif max(map(len, pair)) > longest:
            self.skipped[f"longer than --max-length {max_length}"] += 1
        else:
            return True
        return False

    def __len__(self) -> int:
        return len(self.source.lengths)

    def describe_skipped(self) -> str:
        return "skipped " + (" and ".join(f"{count:,} {why}" for why, count in sorted(self.skipped.items())) or "none")

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.source.ids.data)
        digest.update(self.target.ids.data)
        return digest.hexdigest()

    def profile(self, vocabulary: Vocabulary, language: str) -> CorpusProfile:
        """Returns what a translator needs to know of the text that its model saw."""
        source = self.source
        target = self.target
        seen = np.zeros(len(vocabulary), bool)
        for ids in np.array_split(source.ids, len(source.ids) // 2**20 + 1):  # indexing widens each id to 8 bytes
            seen[ids] = True
        sample = range(0, len(self), math.ceil(len(self) / _PROFILED_LINES))
        lines = [vocabulary.decode(source.ids[source.span(index)].tolist()) for index in sample]
        sentences = [len(split_sentences(line, language)) for line in lines]
        # Quantiles, because every real corpus has a few pairs that are misaligned or run together.
        ratio = np.quantile((target.lengths - SPARE_TOKENS) / source.lengths, 0.999, method="higher")
        return CorpusProfile(
            longest_source=source.longest - 1,  # without the end token
            longest_target=target.longest,
            length_ratio=max(2.0, round(1.25 * float(ratio), 2)),
            sentences_per_line=max(1, int(np.quantile(sentences, 0.95, method="higher"))),
            has_letterless_lines=not all(map(has_letter, lines)),
            source_language=language,
            source_alphabet=vocabulary.alphabet(np.flatnonzero(seen).tolist()),
        )

    def batch(self, pairs: np.ndarray) -> Batch:
        labels = self.target.take(pairs)
        # Shifted right, each sentence starts with another's end token.
        shifted = labels.values.roll(1)
        return Batch(self.source.take(pairs), labels._replace(values=shifted.where(shifted != EOS_ID, BOS_ID)), labels)


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0


class Batches:
    """Batches of at most `tokens` tokens a side, or of one pair that is longer.

    Their order follows from the seed and the epoch alone, so a `Position` is all that resuming needs.
    """

    def __init__(self, corpus: Corpus, tokens: int, seed: int, group_by_length: bool) -> None:
        self._sides = corpus.source, corpus.target
        self._tokens = tokens
        self._seed = seed
        self._group_by_length = group_by_length
        # A CUDA graph has room for a fixed number of sentences: twice that of an average batch.
        self._most_pairs = math.ceil(2 * tokens * len(corpus) / max(len(side.ids) for side in self._sides))

    def capacities(self) -> list[Capacity]:
        """Returns what the source, the decoder's input and the labels of every batch fit."""
        source, target = (
            Capacity(max(self._tokens, side.longest), self._most_pairs, side.longest) for side in self._sides
        )
        return [source, target, target]

    def epoch(self, number: int) -> list[np.ndarray]:
        generator = np.random.default_rng([self._seed, number])
        source, target = (side.lengths for side in self._sides)
        order = generator.permutation(len(source))
        if self._group_by_length:
            order = order[np.maximum(source, target)[order].argsort(kind="stable")]
        totals = [np.concatenate([[0], lengths[order].cumsum()]) for lengths in (source, target)]
        batches = []
        start = 0
        while start < len(order):
            fitting = min(int(total.searchsorted(total[start] + self._tokens, "right")) - 1 for total in totals)
            end = min(max(fitting, start + 1), start + self._most_pairs)
            batches.append(order[start:end])
            start = end
        return [batches[index] for index in generator.permutation(len(batches))]

    def starting_at(self, position: Position) -> Iterator[tuple[np.ndarray, Position]]:
        """Yields, for ever, a batch's pairs, and the position after it."""
        epoch, first = position
        while True:
            for index, pairs in enumerate(self.epoch(epoch)[first:], first):
                yield pairs, Position(epoch, index + 1)
            epoch = epoch + 1
            first = 0
