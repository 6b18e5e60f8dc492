"""The vocabulary, the corpus and its batches."""

import itertools
import tracemalloc

import numpy as np
import pytest

from fusedformer.training.text import vocabulary as vocabulary_module
from fusedformer.training.text.files import ParallelText
from fusedformer.training.text.vocabulary import BOS_ID, EOS_ID, Vocabulary
from fusedformer.training.trainer.data import Batches, Corpus, Position
from tests.training import toy


def text_of(folder, source, target=None):
    target = target or toy.translated(source)
    return ParallelText.checked(toy.write(folder / "source", source), toy.write(folder / "target", target))


@pytest.fixture
def corpus(tmp_path):
    text = text_of(tmp_path, toy.sentences(500))
    return Corpus(text, Vocabulary.learn(text, 40), 256)


def rows(packed):
    return [row.tolist() for row in packed.values.split(packed.offsets.diff().tolist())]


@pytest.mark.parametrize("size", [1, 8000])
@pytest.mark.parametrize("line", ["a", "5 m² … ½ <s> </s> @@", "".join(map(chr, range(0x4E00, 0x5000))) + "\uff0c"])
def test_any_text_fits_any_vocabulary_size_and_survives_it(line, size, tmp_path):
    vocabulary = Vocabulary.learn(text_of(tmp_path, [line], ["b"]), size)
    assert vocabulary.decode(vocabulary.encode(line)) == line
    assert EOS_ID not in vocabulary.encode(line)


def test_a_large_corpus_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary_module, "_SAMPLED_PAIRS", 2)
    vocabulary = Vocabulary.learn(text_of(tmp_path, list("abcd"), list("wxyz")), 100)
    assert [letter for letter in "abcdwxyz" if vocabulary.decode(vocabulary.encode(letter)) == letter] == list("acwy")


def test_skipped_pairs_are_counted_and_the_rest_stay_aligned(tmp_path, monkeypatch, no_plot):
    monkeypatch.setattr("fusedformer.training.trainer.data._PAIRS_AT_ONCE", 2)
    source = ["red", "", "dog", "old " * 4, "big tree door", " \t", "red", "bird runs"]
    target = ["rot", "alt", "", "alt", "groß Baum Tür", "", "rot " * 4, "Vögel läuft"]
    text = text_of(tmp_path, source, target)
    vocabulary = Vocabulary.learn(text, 1000)
    corpus = Corpus(text, vocabulary, max_length=3)
    batch = corpus.batch(np.array([2, 0, 1]))
    assert len(corpus) == 3
    assert rows(batch.source) == [[*vocabulary.encode(source[index]), EOS_ID] for index in (7, 0, 4)]
    assert rows(batch.labels) == [[*vocabulary.encode(target[index]), EOS_ID] for index in (7, 0, 4)]
    assert rows(batch.decoder_input) == [[BOS_ID, *row[:-1]] for row in rows(batch.labels)]
    said = toy.train(text, tmp_path / "run", max_length=3, max_steps=1)
    assert "3 pairs; skipped 2 longer than --max-length 3 and 3 with an empty side" in said


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("tokens", [1, 30, 400, 100_000])
def test_an_epoch_holds_each_pair_once_within_the_capacities(corpus, tokens, grouped):
    batches = Batches(corpus, tokens, 0, grouped)
    epoch = batches.epoch(0)
    assert sorted(np.concatenate(epoch)) == list(range(len(corpus)))
    for pairs in epoch:
        for packed, capacity in zip(corpus.batch(pairs), batches.capacities(), strict=True):
            packed.check_fits(capacity)
            assert len(packed.values) <= tokens or len(pairs) == 1


def test_grouped_batches_are_full_and_of_like_lengths(corpus):
    longer = np.maximum(corpus.source.lengths, corpus.target.lengths)
    epoch = Batches(corpus, 300, 0, True).epoch(0)
    assert sum(len(pairs) * longer[pairs].max() for pairs in epoch) < 1.1 * longer.sum()
    assert len(epoch) < 1.2 * longer.sum() / 300
    widths = [longer[pairs].max() for pairs in epoch]
    assert widths != sorted(widths)


def test_the_order_follows_from_seed_and_position(corpus):
    def read(seed, position, count):
        upcoming = Batches(corpus, 2000, seed, True).starting_at(position)
        return [(pairs.tolist(), after) for pairs, after in itertools.islice(upcoming, count)]

    whole = read(0, Position(), 12)
    assert whole[-1][1].epoch >= 2
    assert len({tuple(pairs) for pairs, _ in whole}) == 12
    assert read(1, Position(), 12) != whole
    for index, (_, after) in enumerate(whole, 1):
        assert read(0, after, 12 - index) == whole[index:]


def test_memory_grows_by_a_few_bytes_a_token(tmp_path, monkeypatch):
    monkeypatch.setattr("fusedformer.training.trainer.data._PAIRS_AT_ONCE", 100)
    lines = [f"{line} {line} {line}" for line in toy.sentences(1000)]
    vocabulary = Vocabulary.learn(text_of(tmp_path, lines), 100)
    text = text_of(tmp_path, lines * 10)
    tracemalloc.start()
    corpus = Corpus(text, vocabulary, 256)
    Batches(corpus, 3000, 0, True).epoch(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * (len(corpus.source.ids) + len(corpus.target.ids))  # lists of ids would take over 8
