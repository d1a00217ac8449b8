"""Tokenizes a query and a document as one input of a cross-encoder."""

from collections.abc import Sequence
from typing import NamedTuple

from tokenloft_engine.text.tokenizer import Tokenizer


class _Frame(NamedTuple):
    """The special tokens of a pair, such as [CLS] query [SEP] document [SEP]."""

    before: list[int]
    between: list[int]
    after: list[int]


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer.reading_special_tokens_as_text()  # so a "[SEP]" in a document stays text
        sample = tokenizer.pretrained.backend_tokenizer.encode("a", "b")
        ids = sample.ids
        first, second = ([at for at, text in enumerate(sample.sequence_ids) if text == which] for which in (0, 1))
        self._frame = _Frame(ids[: first[0]], ids[first[-1] + 1 : second[0]], ids[second[-1] + 1 :])
        self.added_tokens = sum(map(len, self._frame))
        has_types = any(sample.type_ids) and "token_type_ids" in tokenizer.pretrained.model_input_names
        # The last token of the first type, for a model that is told which text each token belongs to.
        self.separator: int | None = ids[sample.type_ids.index(1) - 1] if has_types else None

    def encode(self, text: str, limit: int, keep_end: bool = False) -> list[int]:
        """The first, or last, `limit` tokens of one text of a pair. Little more than those is encoded."""
        ids = self._tokenizer.encode(self._tokenizer.clip(text, limit, keep_end), add_special_tokens=False)
        return ids[max(len(ids) - limit, 0) :] if keep_end else ids[:limit]

    def join(self, query: Sequence[int], document: Sequence[int]) -> tuple[int, ...]:
        before, between, after = self._frame
        return self._tokenizer.share([*before, *query, *between, *document, *after])
