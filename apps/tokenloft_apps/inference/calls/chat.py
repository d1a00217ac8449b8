"""POST /v1/chat/completions"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from tokenloft_apps.inference.calls.base import GenerationCall, Json
from tokenloft_apps.inference.images import PromptImages
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.messages import Message, Messages, image_urls, render, starts_a_new_turn
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.prompts import refuse_fields
from tokenloft_apps.inference.wire.tools import ToolChoice, Tools, call_rules
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_engine import Delta, Request
from tokenloft_engine.text.pieces import CallDelta
from tokenloft_engine.text.reply import ReplyParser

if TYPE_CHECKING:
    from tokenloft_engine.text.chat import ChatTemplate, Prompt

# No template has a variable for this, so the model is told in words.
_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


class Reasoning(msgspec.Struct):
    """OpenRouter's form of reasoning_effort."""

    effort: str | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: Any = None


class Thinking(msgspec.Struct):
    """DeepSeek's and Anthropic's switch."""

    type: str | None = None


class ChatBody(GenerationBody, kw_only=True):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0
    tools: Tools = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] = []
    verbosity: Literal["low", "medium", "high"] = "medium"

    reasoning_effort: str | None = None
    include_reasoning: bool = True
    reasoning: Reasoning | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None

    # These are refused.
    chat_template: Any = None
    functions: Any = None
    function_call: Any = None
    audio: Any = None
    modalities: list[str] = []
    moderation: Any = None
    web_search_options: Any = None
    separate_reasoning: bool = True
    reasoning_format: str = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        reasoning, kind = self.reasoning or Reasoning(), self.thinking.type if self.thinking else None
        switches = (self.enable_thinking, reasoning.enabled, kind != "disabled" if kind else None)
        switched = next(("medium" if on else "none" for on in switches if on is not None), None)
        self.reasoning_effort = self.reasoning_effort or reasoning.effort or switched
        self.include_reasoning = self.include_reasoning and not reasoning.exclude

    def check(self, template: "ChatTemplate") -> None:
        refuse_fields(self, "audio", "moderation", "web_search_options")
        refuse_fields(self, "functions", instead=" Use tools.")
        if self.function_call not in ("auto", "none"):
            refuse_fields(self, "function_call", instead=" Use tool_choice.")
        if set(self.modalities) - {"text"}:
            refuse_fields(self, "modalities", instead=" Replies are text.")
        if not template.reads("documents"):
            refuse_fields(self, "documents", instead=" This model's template shows none, so put them in a message.")
        if self.reasoning and self.reasoning.max_tokens:
            raise invalid("reasoning", "max_tokens is not supported. Use effort.")
        if not self.separate_reasoning or self.reasoning_format in ("none", "raw", "deepseek-legacy"):
            param = "reasoning_format" if self.separate_reasoning else "separate_reasoning"
            raise invalid(param, "reasoning always comes apart from the content, as reasoning_content.")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true.")


class ChatCall(GenerationCall):
    body: ChatBody
    body_type, prompt_field = ChatBody, "messages"
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def prepare(self) -> list[Request]:
        body, engine, template = self.body, self.target.base.engine, self.target.chat_template
        prompt, images = self._prompt(template)
        ids = body.token_ids(
            engine,
            prompt.text,
            "messages",
            self.target.virtual_tokens + (body.token_limit or 1),
            lambda start, end: prompt.encode(start, end, bool(body.add_special_tokens)),
        )
        last = body.messages[-1]
        self._role = get_runtime().options.response_role if starts_a_new_turn(body) else last.role
        self._echo = last.text if body.echo and last.role == self._role else ""
        self._begun: set[int] = set()
        self._in_custom_call: dict[int, bool] = {}  # by choice

        rules, constraint = call_rules(body.tools, body.tool_choice, body.parallel_tool_calls), body.constraint()
        if constraint and constraint.kind != "json" and not rules.required:
            rules = replace(rules, tools={})  # a call could not be told from an answer that looks like one
        self._form = form = replace(prompt.reply_format, rules=rules, guided=bool(constraint) or rules.need_grammar)
        self.parsers = [ReplyParser(form) for _ in range(body.n)]
        params = body.sampling(
            self.target,
            template.end_ids,
            max_tokens=body.token_limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            kept_special_tokens=template.markup_ids(form),
        )
        grammar = engine.grammars.compile_reply(form, constraint) if form.guided else None
        return [images.add_to(Request("", ids, params, grammar=grammar))]

    def count_tokens(self) -> int:
        """Of the prompt, whether or not it fits the context. It takes the place of `prepare`."""
        prompt, _ = self._prompt(self.target.chat_template)
        return len(prompt.encode(add_special_tokens=bool(self.body.add_special_tokens)))

    def new_call_id(self) -> str:
        return self._form.tools.new_id()

    def is_custom(self, name: str) -> bool:
        """Whether a call to this tool carries free text in place of JSON."""
        return name in self._form.rules.tools and self._form.rules.tools[name].custom

    def choice(self, index: int, delta: Delta) -> Json:
        change, choice = self._read(index, delta)
        content = self._echo + change.get("content", "")
        message = {
            "role": self._role,
            **change,
            "content": content or (None if "tool_calls" in change else ""),
            "refusal": None,
        }
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice | {"message": message}

    def stream_choices(self, index: int, delta: Delta) -> list[Json]:
        choices: list[Json] = []
        if index not in self._begun:
            self._begun.add(index)
            opening = {"role": self._role, "content": self._echo}
            choices.append({"index": index, "delta": opening, "logprobs": None, "finish_reason": None})
        change, choice = self._read(index, delta)
        if change or delta.logprobs or delta.finish_reason:
            choices.append(choice | {"delta": change})
        return choices

    def reasoning_tokens(self, outputs: Sequence[Delta]) -> int:
        """The tokens of each choice's thinking, with its tags."""
        total, tags = 0, self._form.thinking
        for output in outputs:
            if tags and (self._form.stage == "thinking" or output.text.lstrip().startswith(tags.opener)):
                spellings = list(map(self.target.base.engine.tokenizer.token_bytes, output.token_ids))
                thinking, closer, _ = b"".join(spellings).partition(tags.closer.encode())
                total += bisect_left([0, *accumulate(map(len, spellings))], len(thinking + closer))
        return total

    def _prompt(self, template: "ChatTemplate") -> tuple["Prompt", PromptImages]:
        body, messages = self.body, self.body.messages
        body.check(template)
        images = self.images.for_prompt(self.target.base.engine, image_urls(messages))
        if body.documents:
            body.chat_template_kwargs = {"documents": body.documents} | body.chat_template_kwargs
        if instruction := _VERBOSITY.get(body.verbosity):
            leading = next((at for at, each in enumerate(messages) if each.role not in ("system", "developer")), 0)
            messages = [*messages[:leading], Message("system", instruction), *messages[leading:]]
        return render(template, messages, body, images.expand), images

    def _read(self, index: int, delta: Delta) -> tuple[Json, Json]:
        """What `delta` adds to the message, and the rest of its choice."""
        parser = self.parsers[index]
        piece = parser.feed(delta.text, delta.finish_reason)
        change = {
            "content": piece.content,
            "reasoning_content": piece.reasoning if self.body.include_reasoning else "",
            "tool_calls": [self._call(index, call) for call in piece.calls],
        }
        return {key: value for key, value in change.items() if value}, {
            "index": index,
            "logprobs": self.logprob_writer.for_chat(delta.logprobs) if self.body.logprobs else None,
            "finish_reason": parser.finish_reason(delta.finish_reason),
            "stop_reason": delta.stop_reason,
        }

    def _call(self, choice: int, call: CallDelta) -> Json:
        if call.name is not None:
            self._in_custom_call[choice] = self.is_custom(call.name)
        kind, field = ("custom", "input") if self._in_custom_call[choice] else ("function", "arguments")
        if call.name is None:
            return {"index": call.number, kind: {field: call.arguments}}
        details = {"name": call.name, field: call.arguments}
        return {"index": call.number, "id": self.new_call_id(), "type": kind, kind: details}
