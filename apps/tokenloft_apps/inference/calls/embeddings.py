"""POST /v1/embeddings"""

import base64
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tokenloft_apps.inference.calls.base import Call, Json, Usage
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.prompts import PromptBody, Prompts, each_prompt
from tokenloft_engine import ContextLengthError, Delta, Request, RequestError

_FOREIGN_IDS = (
    " Token ids must come from this model's tokenizer. LangChain's OpenAIEmbeddings sends tiktoken's, unless it is "
    "given check_embedding_ctx_length=False."
)


class EmbeddingBody(PromptBody, kw_only=True):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class EmbeddingCall(Call):
    body: EmbeddingBody
    body_type = EmbeddingBody
    kind = "embeddings"

    def prepare(self) -> list[Request]:
        body, engine = self.body, self.target.base.engine
        width = engine.embedding_size
        if body.dimensions is not None and not 1 <= body.dimensions <= width:
            raise invalid("dimensions", f"it must be between 1 and {width} for this model.")
        try:
            prompts = [
                body.token_ids(engine, each, "input", self.target.virtual_tokens)
                for each in each_prompt(body.input, "input")
            ]
        except ContextLengthError:
            raise
        except RequestError as error:
            raise RequestError(f"{error}{_FOREIGN_IDS}", error.param) from None
        return [Request("", ids, embed=True) for ids in prompts]

    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": self._encode(output.embedding)}
                for index, output in enumerate(outputs)
            ],
            "model": self.target.name,
            "usage": {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.prompt_tokens},
        }

    def _encode(self, embedding: tuple[float, ...]) -> str | list[float]:
        vector = np.array(embedding[: self.body.dimensions], "<f4")
        if self.body.dimensions:  # as OpenAI does: shortened, then back to unit length
            vector /= np.linalg.norm(vector) or 1
        return base64.b64encode(vector.tobytes()).decode() if self.body.encoding_format == "base64" else vector.tolist()
