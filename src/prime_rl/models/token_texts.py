"""Single tokens as a person reads them. A token can hold a part of a character, and then shows those bytes."""

import codecs
import re
from collections.abc import Iterable

from prime_rl.models.tokenizer import Tokenizer, encode

BYTE = re.compile(r"<0x([89A-F][0-9A-F])>")  # as SentencePiece names its tokens of one byte
# A byte-level vocabulary spells each byte that is visible in Latin-1 as itself, and the others from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
_UNSEEN = [byte for byte in range(256) if byte not in _VISIBLE]
_BYTES = {chr(byte): byte for byte in _VISIBLE} | {chr(256 + at): byte for at, byte in enumerate(_UNSEEN)}
_ESCAPES = {0xDC00 + byte: f"<0x{byte:02X}>" for byte in range(128, 256)}  # for what "surrogateescape" leaves


class TokenTexts(dict[int, str]):
    """The text of each id, decoded when it is first looked up."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Many tokenizers drop the space that the first token of a text begins with, so each is decoded after another.
        self._lead = encode(tokenizer, "a")
        self._skipped = len(tokenizer.decode(self._lead))

    def __missing__(self, token: int) -> str:
        text = str(self._tokenizer.decode([*self._lead, token], clean_up_tokenization_spaces=False))[self._skipped :]
        if "\ufffd" in text:
            text = str(self._tokenizer.convert_ids_to_tokens(token))
            if not BYTE.fullmatch(text) and set(text) <= _BYTES.keys():
                text = bytes(map(_BYTES.__getitem__, text)).decode(errors="surrogateescape").translate(_ESCAPES)
        return self.setdefault(token, text)


def as_characters(texts: Iterable[str]) -> list[str]:
    """The texts of successive tokens, with each split character whole in the token that completes it.

    Bytes that make no character stay as they are.
    """
    decoder, shown = codecs.getincrementaldecoder("utf-8")("surrogateescape"), list[str]()
    for text in texts:
        content = BYTE.sub(lambda match: chr(0xDC00 + int(match[1], 16)), text).encode(errors="surrogateescape")
        if shown and not BYTE.match(text):  # it can't complete what the last token began
            shown[-1] += decoder.decode(b"", final=True)
        shown.append(decoder.decode(content))
    if shown:
        shown[-1] += decoder.decode(b"", final=True)
    return [text.translate(_ESCAPES) for text in shown]
