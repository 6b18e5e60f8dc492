"""The training pairs as token ids, in flat arrays."""

import collections
import hashlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from fusedformer.training.text import ParallelText
from fusedformer.training.vocabulary import BOS_ID, EOS_ID, Vocabulary
from fusedformer.transformer.packing import Packed

_PAIRS_AT_ONCE = 4096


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

    def take(self, chosen: np.ndarray) -> Packed:
        lengths = self.lengths[chosen]
        places = np.repeat(self._ends[chosen] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        return Packed.from_lengths(torch.from_numpy(self.ids[places].astype(np.int64)), torch.from_numpy(lengths))


class Corpus:
    """The pairs that have 1 to `max_length` tokens on each side. `skipped` counts the others, by reason."""

    def __init__(self, text: ParallelText, vocabulary: Vocabulary, max_length: int) -> None:
        self.skipped: collections.Counter[str] = collections.Counter()
        dtype = np.min_scalar_type(len(vocabulary) - 1)
        sides, pairs = (bytearray(), bytearray()), text.pairs()
        while chunk := list(itertools.islice(pairs, _PAIRS_AT_ONCE)):
            encoded = (vocabulary.encode(list(lines)) for lines in zip(*chunk, strict=True))
            kept = [pair for pair in zip(*encoded, strict=True) if self._admit(pair, max_length)]
            for index, side in enumerate(sides):
                ids = itertools.chain.from_iterable((*pair[index], EOS_ID) for pair in kept)
                side += np.fromiter(ids, dtype).tobytes()
        self.source, self.target = (Sentences(np.frombuffer(side, dtype)) for side in sides)
        if not len(self):
            raise ValueError(f"{text.source} and {text.target} hold no pair to train on: {self.describe_skipped()}")

    def _admit(self, pair: Sequence[list[int]], max_length: int) -> bool:
        if not all(pair):
            self.skipped["with an empty side"] += 1
        elif max(map(len, pair)) > max_length:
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

    def batch(self, pairs: np.ndarray) -> Batch:
        labels = self.target.take(pairs)
        # Shifted right, each sentence starts with another's end token.
        shifted = labels.values.roll(1)
        return Batch(self.source.take(pairs), labels._replace(values=shifted.where(shifted != EOS_ID, BOS_ID)), labels)
