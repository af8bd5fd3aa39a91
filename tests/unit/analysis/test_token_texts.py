"""Tokens that hold a part of a character."""

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from prime_rl.configs.shared import ModelConfig
from prime_rl.models.tokenizer import TokenTexts, as_characters, encode, load_tokenizer
from tests.conftest import SMOLLM2

TEXT = "a 潮汐表 🌊🙂, \ufffd é\n"


def with_byte_fallback():
    """As SentencePiece's tokenizers are."""
    vocabulary = {text: token for token, text in enumerate(["a", *(f"<0x{byte:02X}>" for byte in range(256))])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.parametrize("load", [lambda: load_tokenizer(ModelConfig(name=SMOLLM2)), with_byte_fallback])
def test_a_token_shows_its_bytes_and_the_running_text_its_characters(load):
    tokenizer = load()
    texts = list(map(TokenTexts(tokenizer).__getitem__, encode(tokenizer, TEXT)))
    assert "<0xF0>" in "".join(texts) and "".join(texts).count("\ufffd") <= 1
    assert "".join(as_characters(texts)) == TEXT


def test_bytes_that_make_no_character_stay_bytes():
    texts = ["<0xE6>", "a", " <0xE6><0xBD>", "<0xAE>", "<0xAE>", "<0xF0><0x9F>"]
    assert as_characters(texts) == ["<0xE6>", "a", " ", "潮", "<0xAE>", "<0xF0><0x9F>"]
