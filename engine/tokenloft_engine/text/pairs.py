"""Tokenizes a query and a document as one input of a cross-encoder."""

from tokenizers import Encoding
from tokenizers import Tokenizer as RustTokenizer

from tokenloft_engine.text.tokenizer import Tokenizer


class PairEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._rust = RustTokenizer.from_str(tokenizer.to_json())
        self._rust.encode_special_tokens = True  # a "[SEP]" in a document stays text
        sample = self._rust.encode("a", "b")
        self.added_tokens: int = self._rust.num_special_tokens_to_add(True)
        has_types = any(sample.type_ids) and "token_type_ids" in tokenizer.pretrained.model_input_names
        # The last token of the first type, for a model that is told which text each token belongs to.
        self.separator: int | None = sample.ids[sample.type_ids.index(1) - 1] if has_types else None

    def encode(self, text: str, limit: int | None = None) -> Encoding:
        """One text of a pair, or its first `limit` tokens."""
        (encoding,) = self._rust.encode_batch_fast([text], add_special_tokens=False)
        if limit is not None and len(encoding) > limit:
            encoding.truncate(limit)
        return encoding

    def join(self, query: Encoding, document: Encoding) -> tuple[int, ...]:
        return tuple(self._rust.post_process(query, document).ids)
