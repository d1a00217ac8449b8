"""Logprobs in the formats of completions and of chat."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenloft_engine import TokenLogprob

if TYPE_CHECKING:
    from tokenloft_engine.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class LogprobWriter:
    tokenizer: "Tokenizer"
    as_ids: bool
    # A long reply names the same tokens again and again, and its entries share these objects.
    _spellings: dict[int, tuple[str, list[int]]] = field(default_factory=dict)

    def for_completion(self, entries: Sequence[TokenLogprob]) -> dict[str, Any]:
        return {
            "tokens": [self._spelled(entry.token_id)[0] for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [self._top_and_chosen(entry) for entry in entries],
            "text_offset": [entry.offset for entry in entries],
        }

    def for_chat(self, entries: Sequence[TokenLogprob]) -> dict[str, Any]:
        def described(token: int, logprob: float | None) -> dict[str, Any]:
            name, spelling = self._spelled(token)
            return {"token": name, "logprob": logprob, "bytes": spelling}

        content = [
            described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*best) for best in entry.top]}
            for entry in entries
        ]
        return {"content": content, "refusal": None}

    def for_prompt(self, entries: Sequence[TokenLogprob]) -> list[dict[int, Any] | None]:
        """vLLM's `prompt_logprobs`: for each token but the first, itself and the best alternatives, by id."""
        return [None if entry.logprob is None else self._ranked(entry) for entry in entries]

    def _ranked(self, entry: TokenLogprob) -> dict[int, Any]:
        ranked = [(entry.token_id, entry.logprob, entry.rank)]
        ranked += [(token, logprob, rank) for rank, (token, logprob) in enumerate(entry.top, 1)]
        return {
            token: {"logprob": logprob, "rank": rank, "decoded_token": self._spelled(token)[0]}
            for token, logprob, rank in ranked
        }

    def _top_and_chosen(self, entry: TokenLogprob) -> dict[str, float] | None:
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token, logprob in (*entry.top, (entry.token_id, entry.logprob)):
            top.setdefault(self._spelled(token)[0], logprob)
        return top

    def _spelled(self, token: int) -> tuple[str, list[int]]:
        if token not in self._spellings:
            self._spellings[token] = self.name(token), list(self.tokenizer.token_bytes(token))
        return self._spellings[token]

    def name(self, token: int) -> str:
        """A part of a character is written as its bytes, so that different parts stay distinct."""
        spelling = self.tokenizer.token_bytes(token)
        if self.as_ids or not spelling:
            return f"token_id:{token}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
