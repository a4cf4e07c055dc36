import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sapwood import EngineError, SamplingParams
from sapwood.text.from_gguf import tokenizer_from_gguf
from sapwood.text.stream import TextStream
from sapwood.text.tokenizer import Tokenizer
from sapwood.weights.gguf import read_gguf
from tests.support.data import public_files
from tests.support.tiny import train_tokenizer

TOKENIZER = Tokenizer(train_tokenizer())


def stream(text, tokenizer=TOKENIZER, **params):
    """The pieces that a client would get, and what stopped them."""
    pieces, out = [], TextStream(tokenizer, SamplingParams(**params))
    for token_id in tokenizer.encode(text, add_special_tokens=False):
        pieces.append(out.push(token_id))
        if out.stopped_by:
            break
    return [*pieces, out.flush()], out.stopped_by


@given(st.text())
def test_pieces_join_to_the_text(text):
    assert "".join(stream(text)[0]) == text


def test_a_character_waits_for_all_of_its_bytes():
    assert stream("a🌲語")[0] == ["a", "", "", "", "🌲", "", "", "語", ""]


@pytest.mark.parametrize("path", public_files("gguf-vocab/*llama-spm.gguf"))
def test_sentencepiece_spaces_and_byte_tokens(path):
    pieces, _ = stream("Hi  there\n🦩", tokenizer_from_gguf(read_gguf(path).metadata))
    assert "".join(pieces) == " Hi  there\n🦩"  # A reply follows a prompt, so its space is real.


words = st.text("the 🌲", min_size=1, max_size=4)


@settings(max_examples=300)
@given(st.text("the 🌲", max_size=30), st.lists(words, min_size=1, max_size=3), st.booleans())
def test_the_stop_that_ends_first_wins_and_none_of_it_leaks(text, stops, keep):
    pieces, stopped_by = stream(text, stop=stops, include_stop_str_in_output=keep)
    found = [(text.find(x) + len(x), text.find(x), x) for x in stops if x in text]
    end, start, stop = min(found, default=(len(text), len(text), None))
    assert ("".join(pieces), stopped_by) == (text[: end if keep else start], stop)


def test_text_is_held_only_while_it_could_become_a_stop():
    assert stream("XAB-ABC", stop="ABC")[0] == ["X", "", "", "AB-", "", "", "", ""]


@pytest.mark.parametrize("pattern", [r"\d{3}", r"(?<=Q)X+Y", r"\n[A-Z]:", r"never"])
def test_stop_patterns(pattern):
    text = "12 XY QXX QXXY 345\nA: B"
    match = re.search(pattern, text)
    pieces, stopped_by = stream(text, stop_regex=pattern)
    assert ("".join(pieces), stopped_by) == (
        (text[: match.start()], pattern) if match else (text, None)
    )


def test_a_pattern_that_backtracks_without_end_fails_its_request():
    with pytest.raises(EngineError, match="stop_regex takes too long"):
        stream("Z" * 200, stop_regex=r"(Z|ZZ|Z{1,3})+\1[XY]")
