"""A model's tokenizer, safe to use from several threads."""

import json
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer as RustTokenizer

from tokenloft_engine.errors import ModelError, RequestError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, pretrained: Any, vocab_size: int, eos_ids: Iterable[int] = ()) -> None:
        """`pretrained` is a fast tokenizer of transformers; `vocab_size` is the model's, which may be padded."""
        self.pretrained, self.vocab_size = pretrained, vocab_size
        self.eos_ids = frozenset(
            token for token in (*eos_ids, pretrained.eos_token_id) if token is not None and 0 <= token < vocab_size
        )
        # Used directly, because transformers changes its settings on every call, which threads cannot share.
        self._rust: RustTokenizer = pretrained.backend_tokenizer
        self._rust.no_truncation()
        self._rust.no_padding()
        self.known_tokens: int = self._rust.get_vocab_size()

        added = self._rust.get_added_tokens_decoder()
        self.added_ids: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        self._bytes: dict[int, bytes] = {token_id: text.encode() for text, token_id in self.added_ids.items()}
        decoder = json.dumps(json.loads(self._rust.decoder.__getstate__())) if self._rust.decoder else ""
        self._byte_level, self._byte_fallback = '"ByteLevel"' in decoder, '"ByteFallback"' in decoder
        self._anchor: list[int] = self.encode("a", add_special_tokens=False)[-1:]

    @classmethod
    def load(cls, folder: Path, vocab_size: int, eos_ids: Iterable[int]) -> "Tokenizer":
        from transformers import AutoTokenizer

        if not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
            raise ModelError(f"{folder} has no tokenizer files.")
        pretrained = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not hasattr(pretrained, "backend_tokenizer"):
            raise ModelError(f"The tokenizer in {folder} has no fast form: add a tokenizer.json.")
        return cls(pretrained, vocab_size, eos_ids)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # The batch form, because it releases the GIL.
        ids: list[int] = self._rust.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, token_ids: Sequence[int]) -> str:
        text: str = self._rust.decode(list(token_ids), skip_special_tokens=False)
        return text

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be a part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def check_ids(self, token_ids: Iterable[int], param: str) -> None:
        for token in token_ids:
            if not 0 <= token < self.vocab_size:
                raise RequestError(f"{param} has token id {token}; this model's are 0 to {self.vocab_size - 1}.", param)

    def to_json(self) -> str:
        text: str = self._rust.to_str()
        return text

    def _spell(self, token_id: int) -> bytes:
        piece: str | None = self._rust.id_to_token(token_id)
        if piece is None:  # padding of the model's vocabulary
            return b""
        if self._byte_level and set(piece) <= _byte_level_alphabet().keys():
            return bytes(_byte_level_alphabet()[character] for character in piece)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # After another token, because decoders drop the leading space of a text.
        return self.decode([*self._anchor, token_id]).removeprefix(self.decode(self._anchor)).encode()


@cache
def _byte_level_alphabet() -> dict[str, int]:
    """GPT-2's: a printable byte stands for itself, and the others take the code points from 256 up."""
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    return {chr(256 + hidden.index(byte) if byte in hidden else byte): byte for byte in range(256)}
