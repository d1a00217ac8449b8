"""POST /v1/chat/completions"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from tokenloft_apps.inference.calls.base import GenerationCall, Json
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.messages import Messages, Tool, Tools, encode_rendered, render, starts_a_new_turn
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_engine import Delta, Request
from tokenloft_engine.text import reasoning
from tokenloft_engine.text.reply import ReplyParser
from tokenloft_engine.text.tool_parser import CallDelta, ToolParser

if TYPE_CHECKING:
    from tokenloft_engine import Engine
    from tokenloft_engine.sampling.guided import Grammar


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class NamedChoice(msgspec.Struct):
    name: str


class ToolChoice(msgspec.Struct):
    function: NamedChoice | None = None
    allowed_tools: AllowedTools | None = None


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
    reasoning_effort: str | None = None

    chat_template: Any = None
    functions: Any = None
    audio: Any = None
    web_search_options: Any = None

    def encode(self, engine: "Engine", text: str) -> list[int]:
        return encode_rendered(engine, text, self.add_special_tokens)

    def callable_tools(self) -> tuple[dict[str, Any], bool, bool]:
        """The parameters of each function that may be called, whether one must be, and whether several may."""
        offered, choice = {tool.function.name: tool.function.parameters for tool in self.tools}, self.tool_choice
        if isinstance(choice, str):
            names, forced, many = [] if choice == "none" else list(offered), choice == "required", True
        elif choice.function:
            names, forced, many = [choice.function.name], True, False
        elif allowed := choice.allowed_tools:
            names, forced, many = [tool.function.name for tool in allowed.tools], allowed.mode == "required", True
        else:
            raise invalid("tool_choice", "it must name a function.")
        if unknown := [name for name in names if name not in offered]:
            raise invalid("tool_choice", f"the function {unknown[0][:140]!r} is not in tools.")
        if forced and not names:
            raise invalid("tool_choice", "a call is required, but there are no tools.")
        return {name: _without_extras(offered[name]) for name in names}, forced, many and self.parallel_tool_calls


def _without_extras(parameters: dict[str, Any] | None) -> dict[str, Any] | None:
    """JSON Schema allows properties that it does not name, but a function cannot take them, and models add them."""
    if not parameters or not parameters.keys() <= {"type", "properties", "required", "title", "description", "$defs"}:
        return parameters
    named, required = parameters.get("properties"), parameters.get("required", [])
    names_all = isinstance(named, dict) and isinstance(required, list) and all(str(name) in named for name in required)
    return parameters | {"additionalProperties": False} if names_all else parameters


class ChatCall(GenerationCall):
    body: ChatBody
    body_type, prompt_field = ChatBody, "messages"
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def prepare(self) -> list[Request]:
        body, engine = self.body, self.target.base.engine
        body.refuse("audio", "web_search_options")
        body.refuse("functions", instead=" Use tools.")
        if body.top_logprobs and not body.logprobs:
            raise invalid("top_logprobs", "it needs logprobs to be true.")
        if body.reasoning_effort:
            body.chat_template_kwargs = {"reasoning_effort": body.reasoning_effort} | body.chat_template_kwargs

        prompt, last = render(engine, body.messages, body), body.messages[-1]
        ids = body.token_ids(engine, prompt, "messages", self.target.virtual_tokens + (body.token_limit or 1))
        self._role = get_runtime().options.response_role if starts_a_new_turn(body) else last.role
        self._echo = last.text if body.echo and last.role == self._role else ""
        self._begun: set[int] = set()

        tool_format = engine.chat_template.tool_format
        tools, forced, many = body.callable_tools()
        grammar, tools = self._grammar(tools, forced, many)
        self._thinking_at_start = not grammar and prompt.rstrip().endswith(reasoning.OPENER)
        self._may_think = not grammar
        self.parsers = [
            ReplyParser(
                None if grammar else reasoning.ReasoningParser(prompt),  # a grammar leaves no room for thinking
                ToolParser(tool_format, tools, None if many else 1) if tools else None,
            )
            for _ in range(body.n)
        ]
        markup = {reasoning.OPENER, reasoning.CLOSER, *(tool_format.markup if tools else ())}
        params = body.sampling(
            engine,
            max_tokens=body.token_limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            kept_special_tokens=frozenset(
                engine.tokenizer.added_ids[text] for text in markup & engine.tokenizer.added_ids.keys()
            ),
        )
        return [Request("", ids, params, grammar=grammar)]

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
        total = 0
        for output in outputs if self._may_think else ():
            if self._thinking_at_start or output.text.lstrip().startswith(reasoning.OPENER):
                spellings = list(map(self.target.base.engine.tokenizer.token_bytes, output.token_ids))
                thinking, closer, _ = b"".join(spellings).partition(reasoning.CLOSER.encode())
                total += bisect_left([0, *accumulate(map(len, spellings))], len(thinking + closer))
        return total

    def _grammar(self, tools: dict[str, Any], forced: bool, many: bool) -> tuple["Grammar | None", dict[str, Any]]:
        """The output's grammar, and the tools that can still be called under it."""
        engine, guidance = self.target.base.engine, self.body.guidance()
        grammar = engine.grammars.compile(*guidance) if guidance else None
        if forced or (tools and guidance and guidance.kind == "json"):
            otherwise = guidance.source if guidance and not forced else None
            return engine.grammars.compile_calls(engine.chat_template.tool_format, tools, many, otherwise), tools
        return grammar, {} if grammar else tools

    def _read(self, index: int, delta: Delta) -> tuple[Json, Json]:
        """What `delta` adds to the message, and the rest of its choice."""
        parser = self.parsers[index]
        piece = parser.feed(delta.text, delta.finish_reason)
        change = {
            "content": piece.content,
            "reasoning_content": piece.reasoning,
            "tool_calls": list(map(self._call, piece.calls)),
        }
        return {key: value for key, value in change.items() if value}, {
            "index": index,
            "logprobs": self.logprob_writer.for_chat(delta.logprobs) if self.body.logprobs else None,
            "finish_reason": "tool_calls"
            if delta.finish_reason == "stop" and parser.has_calls
            else delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _call(self, call: CallDelta) -> Json:
        if call.name is None:
            return {"index": call.number, "function": {"arguments": call.arguments}}
        call_id = self.target.base.engine.chat_template.tool_format.new_id()
        return {
            "index": call.number,
            "id": call_id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
