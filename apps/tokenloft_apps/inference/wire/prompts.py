"""The fields of every request that runs a model, and prompts given as text, token ids or a list of either."""

from typing import TYPE_CHECKING, Annotated

import msgspec

from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_engine import ContextLengthError

if TYPE_CHECKING:
    from tokenloft_engine import Engine

MAX_PROMPTS = 2048
_CHARACTERS_A_TOKEN = 100  # at the very most: a text beyond that is refused without the cost of tokenizing it

Prompts = str | list[str | int | list[int]]


class PromptBody(msgspec.Struct, kw_only=True):
    model: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None  # -1: as many as fit
    priority: int = 0
    cache_salt: Annotated[str, msgspec.Meta(max_length=1024)] = ""

    def token_ids(self, engine: "Engine", prompt: str | list[int], param: str, spare: int = 0) -> tuple[int, ...]:
        """`spare` is the room that the prompt should leave in the context, if it may be truncated to fit."""
        if not prompt:
            raise invalid(param, "a prompt is empty.")
        if self.truncate_prompt_tokens == 0:
            raise invalid("truncate_prompt_tokens", "it must be at least 1, or -1 for as many as fit.")
        if isinstance(prompt, str):
            if len(prompt) > engine.max_model_len * _CHARACTERS_A_TOKEN and not self.truncate_prompt_tokens:
                limit = f"This model's maximum context length is {engine.max_model_len} tokens"
                raise ContextLengthError(f"{limit}, but {param} has {len(prompt)} characters.", param)
            prompt = self.encode(engine, prompt)
        if self.truncate_prompt_tokens:
            prompt = prompt[
                -(
                    max(1, engine.max_model_len - spare)
                    if self.truncate_prompt_tokens < 0
                    else self.truncate_prompt_tokens
                ) :
            ]
        engine.tokenizer.check_ids(prompt, param)
        return tuple(prompt)

    def encode(self, engine: "Engine", text: str) -> list[int]:
        return engine.tokenizer.encode(text, self.add_special_tokens is not False)


def each_prompt(prompts: Prompts, param: str) -> list[str | list[int]]:
    if isinstance(prompts, str):
        return [prompts]
    ids = [item for item in prompts if isinstance(item, int)]
    if len(ids) == len(prompts):
        return [ids]
    if ids:
        raise invalid(param, "it mixes token ids with whole prompts.")
    if len(prompts) > MAX_PROMPTS:
        raise invalid(param, f"it has {len(prompts)} prompts, and the limit is {MAX_PROMPTS}.")
    return [item for item in prompts if not isinstance(item, int)]
