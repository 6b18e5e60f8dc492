"""The vocabulary, the corpus and its batches."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import example, given, settings, strategies

from fusedformer.training.text import vocabulary as vocabulary_module
from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.sentences import normalize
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


def test_a_large_corpus_is_sampled_from_end_to_end_but_keeps_every_character(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary_module, "_SAMPLED_PAIRS", 3)
    source, target = ["aa", "bb", "", "cc", "dd", "ee", "龙" * 5000], ["uu", "vv", "ü", "ww", "xx", "yy", "zz"]
    vocabulary = Vocabulary.learn(text_of(tmp_path, source[:6], target[:6]), 100)
    assert [word for word in source if len(vocabulary.encode(word)) == 1] == ["aa", "cc", "dd"]
    vocabulary = Vocabulary.learn(text_of(tmp_path, source, target), 1)
    assert [vocabulary.decode(vocabulary.encode(line)) for line in source + target] == source + target


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(strategies.text(strategies.characters(codec="utf-8", exclude_characters="\0\n\u2581"), max_size=40))
@example("\u2585 \u2047 \x01 a\u200cb\u200dc <unk>")
def test_every_character_survives_the_vocabulary(tmp_path_factory, line):
    vocabulary = Vocabulary.learn(text_of(tmp_path_factory.mktemp("text"), ["a", line], ["b", "c"]), 50)
    assert vocabulary.decode(vocabulary.encode(normalize(line))) == normalize(line)


def test_an_overlong_line_is_skipped_without_being_tokenised(tmp_path, monkeypatch):
    text = text_of(tmp_path, ["red", "red dog " * 200_000, "x" * 15], ["rot", "Hund", "y"])
    vocabulary, lengths = Vocabulary.learn(text, 100), []
    encode = vocabulary.encode
    monkeypatch.setattr(vocabulary, "encode", lambda lines: lengths.extend(map(len, lines)) or encode(lines))
    tracemalloc.start()
    corpus = Corpus(text, vocabulary, max_length=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(corpus) == 2
    assert max(lengths) == 15
    assert peak < 6 * text.paths[0].stat().st_size  # a list of its words would take 15 times


def profile_of(folder, source, target):
    text = text_of(folder, source, target)
    vocabulary = Vocabulary.learn(text, 1000)
    return Corpus(text, vocabulary, 50).profile(vocabulary, "en")


@pytest.mark.parametrize(("paragraphs", "sentences_per_line"), [(2, 1), (20, 3)])
def test_a_few_odd_pairs_do_not_set_the_profile(paragraphs, sentences_per_line, tmp_path):
    source = ["Dr. Smith runs."] * 2000 + ["A dog. A cat. A bird."] * 20 * paragraphs + ["a"]
    profile = profile_of(tmp_path, source, ["rot"] * (len(source) - 1) + ["rot " * 40])
    assert (profile.sentences_per_line, profile.length_ratio, profile.has_letterless_lines) == (
        sentences_per_line,
        2,
        False,
    )


def test_the_profile_holds_what_the_encoder_saw_and_has_room_for_the_targets(tmp_path):
    profile = profile_of(tmp_path, ["ab", "42", "skipped"], ["x " * 40, "y", ""])
    assert set(profile.source_alphabet) == set("ab42 \u2581")
    assert profile.has_letterless_lines
    assert 41 <= profile.output_limit(2) <= profile.output_limit(1000) == 51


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
    said = toy.train(text.paths, tmp_path / "run", max_length=3, max_steps=1)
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
    monkeypatch.setattr("fusedformer.training.text.files._BYTES_AT_ONCE", 8192)
    lines = [f"{line} {line} {line}" for line in toy.sentences(1000)]
    vocabulary = Vocabulary.learn(text_of(tmp_path, lines), 100)
    text = text_of(tmp_path, lines * 10)
    np.random.default_rng()  # it is imported on first use
    tracemalloc.start()
    corpus = Corpus(text, vocabulary, 256)
    Batches(corpus, 3000, 0, True).epoch(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * (len(corpus.source.ids) + len(corpus.target.ids))  # lists of ids would take over 8
