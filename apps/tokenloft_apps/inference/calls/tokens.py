"""POST /tokenize and /detokenize. They run no model, so they have no context limit and are not billed."""

from typing import TYPE_CHECKING, Any

import msgspec

from tokenloft_apps.inference.calls.base import Json
from tokenloft_apps.inference.wire.messages import Messages, Tools, encode_rendered, render
from tokenloft_apps.inference.wire.parsing import invalid

if TYPE_CHECKING:
    from tokenloft_engine import Engine


class TokenizeBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None

    messages: Messages | None = None
    tools: Tools = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: Any = None
    chat_template_kwargs: dict[str, Any] = {}

    def answer(self, engine: "Engine") -> Json:
        if self.prompt is not None and self.messages is None:
            tokens = engine.tokenizer.encode(self.prompt, self.add_special_tokens is not False)
        elif self.messages is not None and self.prompt is None:
            tokens = encode_rendered(engine, render(engine, self.messages, self), self.add_special_tokens)
        else:
            raise invalid("prompt", "send either prompt or messages.")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": engine.max_model_len}


class DetokenizeBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    tokens: list[int]

    def answer(self, engine: "Engine") -> Json:
        engine.tokenizer.check_ids(self.tokens, "tokens")
        return {"prompt": engine.tokenizer.decode(self.tokens)}
