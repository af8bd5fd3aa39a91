"""Tokenise a conversation turn by turn, without doing its history again for each turn."""

import re
from collections.abc import Collection
from itertools import chain

from prime_rl.models.tokenizer import Tokenizer, encode


class GrowingText:
    """Gives exactly what `encode` gives, and encodes only the pieces that the text before did not have.

    A tokenizer first cuts a text at its added tokens, and merges nothing across them. So a piece that begins with an
    end token has the same ids alone as in the whole.
    """

    def __init__(self, tokenizer: Tokenizer, end_token_ids: Collection[int]) -> None:
        self.tokenizer = tokenizer
        marks = "|".join(map(re.escape, _always_cut_before(tokenizer, end_token_ids)))
        self._cuts = re.compile(f"(?={marks})") if marks else None
        self._known: dict[str, list[int]] = {}

    def encode(self, text: str) -> list[int]:
        pieces = self._cuts.split(text) if self._cuts else [text]
        self._known = {piece: self._known.get(piece) or encode(self.tokenizer, piece) for piece in pieces}
        return list(chain.from_iterable(self._known[piece] for piece in pieces))


def _always_cut_before(tokenizer: Tokenizer, token_ids: Collection[int]) -> list[str]:
    """The text of each of these tokens that the tokenizer finds wherever it stands, whatever is around it."""
    if type(tokenizer).__name__ != "TokenizersBackend" or tokenizer.split_special_tokens:
        return []
    added = tokenizer.added_tokens_decoder
    if any("<" in each.content[1:] or each.lstrip or each.single_word for each in added.values()):
        return []  # one of them could reach across a cut
    tokens = (added[token] for token in token_ids if token in added)
    return [each.content for each in tokens if each.content.startswith("<") and not each.normalized]
