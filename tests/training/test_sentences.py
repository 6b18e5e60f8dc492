"""From a line to the model's inputs, and back."""

import dataclasses
import string
from unittest import mock

import pytest
import regex
from hypothesis import given, settings, strategies

from fusedformer.training.text.parallel import ParallelText
from fusedformer.training.text.parts import Splitter
from fusedformer.training.text.profile import CorpusProfile
from fusedformer.training.text.sentences import join_sentences, normalize, split_sentences
from fusedformer.training.text.vocabulary import UNKNOWN_ID, Vocabulary
from tests.training import toy

SEEN = string.ascii_letters + " .!,'12"
TEXTS = strategies.text(
    strategies.sampled_from("aB1 .!?…\"'()\u201c\u201d「」。।狗é😀\t\n\xa0\u200d\u2028"), max_size=60
)
quickly = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def vocabulary(tmp_path_factory):
    """Its Chinese comes from the target side."""
    folder = tmp_path_factory.mktemp("text")
    paths = toy.write(folder / "en", ["A dog runs. A cat sleeps.", SEEN]), toy.write(folder / "zh", ["狗", "猫"])
    return Vocabulary.learn(ParallelText.checked(*paths), 1000)


def split(vocabulary, text, by_sentence=True, **changes):
    """The parts as text, with copied ones in brackets, and the warnings."""
    profile = dataclasses.replace(CorpusProfile(20, source_alphabet=SEEN, has_letterless_lines=False), **changes)
    parts, warnings = Splitter(vocabulary, profile)(text, by_sentence)
    assert all(
        UNKNOWN_ID not in part and 1 < len(part) <= profile.longest_source + 1 for part in parts if type(part) is list
    )
    return [f"[{part}]" if isinstance(part, str) else vocabulary.decode(part) for part in parts], warnings


def test_invisible_characters_go_and_joiners_stay():
    assert normalize("\ufeff \u200b\u2060\xad") == ""
    assert normalize("cafe\xad\u0301 می\u200cروم क्\u200dष") == "café می\u200cروم क्\u200dष"


@pytest.mark.parametrize(
    ("language", "marked"),
    [
        ("en", "Dr. Smith runs 3.5 km. |A man in the U.S. Army sleeps."),
        ("en", 'He said "Go home." |She left.'),
        ("en", '"A dog runs. |A cat sleeps."'),
        ("en", '"Go home. |Now," he said.'),
        ("en", 'A sign reads "Stop. Wait" on a wall.'),
        ("en", "1. Open the door. |2. Go in. :-)"),
        ("en", "A dog runs… and runs… |A cat sleeps."),
        ("de", "Er kam am 3. Mai bzw. später. |Dann schlief er."),
        ("hi", "वह घर गया। |वह सो गया।"),
        ("ar", "هل أنت بخير؟ |نعم أنا بخير."),
        ("zh", "他说\uff1a“你好。|我走了。”|她睡了。"),
        ("km", "ខ្ញុំទិញត្រី សាច់ ។ល។ នៅផ្សារ។ |គាត់នៅផ្ទះ៕|ខ្ញុំទៅ។"),
        ("bo", "ང་འགྲོ་གི་ཡིན། །|ཁོ་སྡོད་ཀྱི་རེད། |ཡིན།"),
        ("am", "እኔ እሄዳለሁ፡፡ |እሱ፡ይቆያል። |እኔ እሄዳለሁ:: |እሱ ይቆያል፧"),
        ("my", "ဒါက ကျွန်တော်၏ စာအုပ်ဖြစ်သည်။ |မိုးရွာလျှင်၊ ငါ စာဖတ်မည်။"),
        ("my", "Dr. Smith ၏ စာအုပ်၊ မိုးရွာလျှင် ငါ စာဖတ်မည်။"),
        ("ja", "「行こう。」と彼は言った。|猫が寝る\uff0e|犬が走る\uff01\uff1f|はい。"),
        ("el", "Πού είσαι; |Είμαι εδώ."),
        ("??", "一只狗在跑。|一只猫在睡觉。"),
    ],
)
def test_where_sentences_end(language, marked):
    assert split_sentences(marked.replace("|", ""), language) == marked.split("|")


def test_every_mark_that_unicode_says_ends_a_sentence_does():
    marks = regex.findall(r"\p{Sentence_Break=STerm}", "".join(map(chr, range(0x20000))))
    assert len(marks) > 150
    unsplit = [mark for mark in marks if len(split_sentences(f"A dog runs{mark} A cat sleeps{mark}", "en")) != 2]
    assert unsplit == ["\N{MYANMAR SIGN LITTLE SECTION}"]


@pytest.mark.parametrize(
    "sentence", ["我们今天去公园散步。", "Dr. Smith runs 3.5 km to the U.S. Army. ", '"Go home." ']
)
def test_a_long_line_is_split_in_short_stretches(sentence):
    """sentencex takes quadratic time."""
    with mock.patch("sentencex.segment", wraps=pytest.importorskip("sentencex").segment) as segment:
        assert split_sentences(sentence * 1000, "en") == [sentence] * 1000
    assert all(len(call.args[1]) <= 2000 for call in segment.call_args_list)


@quickly
@given(TEXTS, strategies.sampled_from(["en", "de", "zh", "ja", "fr"]))
def test_splitting_loses_nothing(text, language):
    assert normalize(text) == " ".join(text.split())
    assert "".join(split_sentences(normalize(text), language)) == normalize(text)


@quickly
@given(text=TEXTS, longest=strategies.integers(1, 9), sentences=strategies.integers(1, 3))
def test_every_seen_character_is_translated_or_copied_and_any_other_is_named(vocabulary, text, longest, sentences):
    parts, warnings = split(vocabulary, text, longest_source=longest, sentences_per_line=sentences)
    assert [c for c in "".join(parts) if c in "aB1!"] == [c for c in text if c in "aB1!"]
    assert any("never seen" in warning for warning in warnings) == bool(set(normalize(text)) - set(SEEN))


@pytest.mark.parametrize(
    ("sentences", "joined"),
    [
        (["Ein Hund.", "", "Eine Katze."], "Ein Hund. Eine Katze."),
        (["一只狗在跑。", "Tom 在睡觉。"], "一只狗在跑。Tom 在睡觉。"),
        (["犬が走る。", "猫が寝る。"], "犬が走る。猫が寝る。"),
        (["개가 달린다.", "고양이가 잔다."], "개가 달린다. 고양이가 잔다."),
        (["สุนัขวิ่ง", "แมวนอน"], "สุนัขวิ่ง แมวนอน"),
        (["A dog runs on the beach.", "狗。"], "A dog runs on the beach. 狗。"),
        (
            ["Ein Hund.", "Eine Katze.", "これは日本語の文です。", "Ja."],
            "Ein Hund. Eine Katze. これは日本語の文です。 Ja.",
        ),
        (["一只狗在跑。", "Пёс бежит.", "猫在睡觉。", "狗在跑。"], "一只狗在跑。 Пёс бежит. 猫在睡觉。狗在跑。"),
    ],
)
def test_sentences_are_joined_as_their_script_does(sentences, joined):
    assert join_sentences(sentences) == joined


def test_lines_are_split_only_as_far_as_the_training_lines_ask(vocabulary):
    line, dog, cat = "A dog runs. A cat sleeps. A dog.", "A dog runs.", "A cat sleeps."
    assert split(vocabulary, line) == ([dog, cat, "A dog."], [])
    assert split(vocabulary, line, sentences_per_line=2) == ([f"{dog} {cat}", "A dog."], [])
    assert split(vocabulary, line, by_sentence=False) == ([line], [])
    assert split(vocabulary, line, by_sentence=False, longest_source=5) == ([dog, cat, "A dog."], [])


def test_a_long_sentence_is_cut_between_words_if_it_has_any(vocabulary):
    parts, (warning,) = split(vocabulary, "dog cat dogcat", longest_source=3)
    assert parts == ["dog cat", "dogcat"]
    assert "(3 tokens), so it was translated in 2 parts" in warning
    assert "".join(split(vocabulary, "dog" * 20, longest_source=3)[0]) == "dog" * 20


@pytest.mark.parametrize(
    ("line", "parts", "warning"),
    [
        ("狗", ["[狗]"], "never seen '狗' (U+72D7), so it was copied"),
        ("Пёс 1 бежит в NY.", ["[Пёс 1 бежит в NY.]"], "and 1 more, so it was copied"),
        ("A dog. Пёс. A cat.", ["A dog.", "[Пёс.]", "A cat."], "so part of it was copied"),
        ("😀!", ["[😀!]"], "(U+1F600), so it was copied"),
        (
            "A dög\u2014a cat 😀😀😀😀😀😀😀😀😀😀",
            ["A dog a cat"],
            "never seen 'ö' (U+00F6), '\u2014' (U+2014), '😀' (U+1F600)",
        ),
        ("A dog\u2019s cat", ["A dog's cat"], "(U+2019)"),
        ("12.", ["[12.]"], "it has no letters, so it was copied"),
    ],
)
def test_what_the_model_never_saw_is_named_and_never_made_into_a_sentence(line, parts, warning, vocabulary):
    got, (said,) = split(vocabulary, line)
    assert got == parts
    assert warning in said


def test_a_model_that_was_trained_on_numbers_gets_them(vocabulary):
    assert split(vocabulary, "12.", has_letterless_lines=True) == (["12."], [])
