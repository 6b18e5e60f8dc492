"""Which pairs make each update. That follows from the seed and the epoch alone, so resuming needs two numbers."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fusedformer.training.corpus import Corpus
from fusedformer.transformer.packing import Capacity


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0


class Batches:
    """Batches of at most `tokens` tokens a side, or of one pair that is longer."""

    def __init__(self, corpus: Corpus, tokens: int, seed: int, group_by_length: bool) -> None:
        self._sides = corpus.source, corpus.target
        self._tokens, self._seed, self._group_by_length = tokens, seed, group_by_length
        # A CUDA graph has room for a fixed number of sentences: twice that of an average batch.
        self._most_pairs = math.ceil(2 * tokens * len(corpus) / max(len(side.ids) for side in self._sides))

    def capacities(self) -> list[Capacity]:
        """What the source, the decoder's input and the labels of every batch fit."""
        source, target = (Capacity(max(self._tokens, s.longest), self._most_pairs, s.longest) for s in self._sides)
        return [source, target, target]

    def epoch(self, number: int) -> list[np.ndarray]:
        generator = np.random.default_rng([self._seed, number])
        source, target = (side.lengths for side in self._sides)
        order = generator.permutation(len(source))
        if self._group_by_length:
            order = order[np.maximum(source, target)[order].argsort(kind="stable")]
        totals = [np.concatenate([[0], lengths[order].cumsum()]) for lengths in (source, target)]
        batches, start = [], 0
        while start < len(order):
            fitting = min(int(total.searchsorted(total[start] + self._tokens, "right")) - 1 for total in totals)
            end = min(max(fitting, start + 1), start + self._most_pairs)
            batches.append(order[start:end])
            start = end
        return [batches[index] for index in generator.permutation(len(batches))]

    def starting_at(self, position: Position) -> Iterator[tuple[np.ndarray, Position]]:
        """For ever: a batch's pairs, and the position after it."""
        epoch, first = position
        while True:
            for index, pairs in enumerate(self.epoch(epoch)[first:], first):
                yield pairs, Position(epoch, index + 1)
            epoch, first = epoch + 1, 0
