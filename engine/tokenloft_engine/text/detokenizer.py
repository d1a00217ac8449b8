"""Tokens to text, one at a time."""

import codecs
from collections.abc import Collection, Iterator, Sequence

from tokenloft_engine.text.tokenizer import Tokenizer


class Detokenizer:
    """Holds back a part of a character until it is whole. Bytes that never become one are dropped."""

    def __init__(self, tokenizer: Tokenizer, hidden_ids: Collection[int] = ()) -> None:
        self._tokenizer, self._hidden_ids = tokenizer, hidden_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
        self._holds_bytes = False

    def add(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if data.isascii() and not self._holds_bytes:
            return data.decode()
        text, self._holds_bytes = self._decoder.decode(data), bool(self._decoder.getstate()[0])
        return text


def locate_tokens(tokenizer: Tokenizer, token_ids: Sequence[int], text: str) -> Iterator[int]:
    """Where each token starts in the text that it came from. One that the tokenizer added, like BOS, takes no room."""
    detokenizer, offset = Detokenizer(tokenizer), 0
    for token in token_ids:
        yield offset
        piece = detokenizer.add(token)
        if text.startswith(piece, offset):
            offset += len(piece)
        elif token not in tokenizer.special_ids:  # a space that SentencePiece put in front, or normalized text
            offset = min(len(text), offset + len(piece.removeprefix(" ") if offset == 0 else piece))
