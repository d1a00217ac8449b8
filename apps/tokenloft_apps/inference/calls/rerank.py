"""POST /v1/rerank, as Cohere, Jina and vLLM define it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from msgspec import Meta

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.calls.base import Call, Json, Usage
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.prompts import MAX_PROMPTS, PromptBody, naming_prompt, refuse_fields
from tokenloft_engine import ContextLengthError, Delta, Request

if TYPE_CHECKING:
    from tokenloft_engine.text.pairs import PairEncoder

MAX_TOKENS = 2**22  # of all pairs together. The query is in each of them, so the body's size is no bound.


class Document(msgspec.Struct):
    text: str


class RerankBody(PromptBody, kw_only=True):
    query: Annotated[str, Meta(min_length=1)]
    documents: Annotated[list[str | Document], Meta(min_length=1, max_length=MAX_PROMPTS)]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    use_activation: bool = True

    # Other servers act on these, so ignoring them would silently give a wrong answer.
    rank_fields: Any = None
    max_chunks_per_doc: Any = None
    instruction: Any = None
    raw_scores: Any = None


class RerankCall(Call):
    body: RerankBody
    body_type = RerankBody
    kind = "embeddings"
    prompt_field = "documents"

    @property
    def reply_id(self) -> str:
        return f"rerank-{self.request_id.removeprefix('req_')}"

    def prepare(self) -> list[Request]:
        body, pairs = self.body, self.target.base.engine.pairs
        if pairs is None:
            raise invalid("model", f"{self.target.name!r} is not a reranker. Use a cross-encoder.")
        refuse_fields(body, "rank_fields", "max_chunks_per_doc", instead=" Give each document as one text.")
        refuse_fields(body, "instruction", instead=" Put it in the query.")
        refuse_fields(body, "raw_scores", instead=" Set use_activation to false.")
        if body.add_special_tokens is False:
            raise invalid("add_special_tokens", "a reranker needs them to tell the query from the document.")
        self._texts = [each if isinstance(each, str) else each.text for each in body.documents]
        self.extra_bytes = 2 * sum(map(len, self._texts)) if body.return_documents else 0

        query, requests, total = self._encode(pairs, body.query), [], 0
        for number, text in enumerate(self._texts):
            with naming_prompt("documents", number, len(self._texts)):
                pair = pairs.join(*self._fitted(pairs, query, self._encode(pairs, text, body.max_tokens_per_doc)))
            requests.append(Request("", pair, embed=True))
            total += len(pair)
            if total > MAX_TOKENS:
                message = f"The query and documents make more than {MAX_TOKENS:,} tokens. Send fewer documents."
                raise ApiError(413, message, param="documents", code="body_too_large")
        return requests

    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        # With two labels, the softmax of the second is the sigmoid of their difference.
        logits = [sum(output.embedding[-1:]) - sum(output.embedding[:-1]) for output in outputs]
        # By logit, since the sigmoids of two large ones may be the same number. Equal ones keep their order.
        best_first = sorted(range(len(logits)), key=lambda index: -logits[index])
        return {
            "id": self.reply_id,
            "model": self.target.name,
            "results": [self._result(index, logits[index]) for index in best_first[: self.body.top_n or None]],
            "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens},
        }

    def _result(self, index: int, logit: float) -> Json:
        result: Json = {"index": index, "relevance_score": _sigmoid(logit) if self.body.use_activation else logit}
        return result | {"document": {"text": self._texts[index]}} if self.body.return_documents else result

    def _encode(self, pairs: "PairEncoder", text: str, limit: int | None = None) -> list[int]:
        """One token more than the context is enough to know that a text is too long."""
        enough = self.target.base.engine.max_model_len + 1
        return pairs.encode(text, min(limit or enough, enough), keep_end=self.body.truncation_side == "left")

    def _fitted(self, pairs: "PairEncoder", query: list[int], document: list[int]) -> tuple[list[int], list[int]]:
        """Truncates as transformers' `longest_first` does: the longer text loses tokens until the two are level."""
        engine = self.target.base.engine
        kept = self.body.tokens_to_keep(engine, spare=0)
        if kept is not None:
            if (room := kept - pairs.added_tokens) < 2:
                raise invalid("truncate_prompt_tokens", f"a pair needs at least {pairs.added_tokens + 2} tokens.")
            of_query = min(len(query), max(room - len(document), (room + (len(query) > len(document))) // 2))
            if self.body.truncation_side == "left":
                query, document = query[-of_query:] if of_query else [], document[of_query - room :]
            else:
                query, document = query[:of_query], document[: room - of_query]
        if len(query) + len(document) + pairs.added_tokens > engine.max_model_len:
            limit = f"This model's maximum context length is {engine.max_model_len} tokens"
            raise ContextLengthError(f"{limit}, but the query and the document together have more.", "documents")
        return query, document


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))  # never overflows
    return (1 if logit >= 0 else small) / (1 + small)
