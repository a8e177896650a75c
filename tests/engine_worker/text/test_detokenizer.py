import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, normalizers

from engine_worker.text.detokenizer import MOST_UNDECODED, Detokenizer
from engine_worker.text.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


def deltas(tokenizer, content, stops=(), context=b""):
    detokenizer = Detokenizer(tokenizer, list(context), stops)
    result = []
    for token in content:
        result.append(detokenizer.add(token))
        if detokenizer.stopped:
            break
    return [*result, detokenizer.finish()]


def test_half_a_character_is_held_back(tokenizer):
    assert deltas(tokenizer, "a€".encode()) == ["a", "", "", "€", ""]


def test_only_what_may_begin_a_stop_is_held_back(tokenizer):
    assert deltas(tokenizer, b"a<b<", ["<e"]) == ["a", "", "<b", "", "<"]


def test_a_prompt_that_ends_inside_a_character_does_not_leak_into_the_answer(tokenizer):
    assert "".join(deltas(tokenizer, b"ok", context=b"ab\xe2\x82")).lstrip("\ufffd") == "ok"


@given(st.lists(st.sampled_from([*b"ab ", *"é€😀\ufffd".encode()])).map(bytes))
def test_any_bytes_give_the_text_of_decoding_them_at_once(tokenizer, content):
    assert "".join(deltas(tokenizer, content)) == content.decode(errors="replace")


@pytest.mark.parametrize("unit", [b"\xff", b"\xe2\x82", "\ufffd".encode(), b"\xf0\x9f\x98"])
def test_a_long_run_of_broken_characters_is_released_as_it_goes(tokenizer, unit):
    for count in range(30, 50):
        content = unit * count + "😀".encode()
        result = deltas(tokenizer, content)
        assert "".join(result) == content.decode(errors="replace") and max(map(len, result)) <= MOST_UNDECODED + 1


@given(st.text("abé", max_size=20), st.lists(st.text("abé", min_size=1, max_size=4), max_size=3))
def test_the_text_ends_before_the_first_stop_to_be_completed(tokenizer, text, stops):
    matches = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(deltas(tokenizer, text.encode(), stops)) == (text[: min(matches)[1]] if matches else text)


def test_added_runs_of_spaces_as_gemma_has_them(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    inner.decoder = tokenizers.decoders.Replace("▁", " ")
    inner.add_tokens(["▁▁"])
    inner.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path).token_bytes(1) == b"  "


def test_token_bytes(tokenizer):
    assert b"".join(map(tokenizer.token_bytes, range(258))) == bytes(range(256)) + b"<s></s>"


@pytest.fixture(scope="module")
def sentence_piece(tmp_path_factory):
    pieces = ["</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    inner.decoder = decoders.Sequence(steps)
    inner.add_special_tokens(["</s>"])
    folder = tmp_path_factory.mktemp("pieces")
    inner.save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


@pytest.mark.parametrize("prompt", ["Hi 🙂\n", "🙂é", "a\ufffd", "a" + "</s>" * 5, "a"])
def test_a_continuation_keeps_its_first_space_however_the_prompt_ends(sentence_piece, prompt):
    context, tokens = (sentence_piece.encode(text, add_special_tokens=False) for text in (prompt, "there é"))
    assert "".join(deltas(sentence_piece, tokens, context=context)) == " there é"
    assert "".join(deltas(sentence_piece, tokens[1:], context=context)) == "there é"
