"""Messages to a prompt, through the model's chat template."""

import hashlib
import inspect
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tokenloft_engine.errors import ModelError, RequestError
from tokenloft_engine.text.tokenizer import Tokenizer
from tokenloft_engine.text.tool_formats import HERMES, native_format

Message = dict[str, Any]  # as transformers takes them, with `content` always a string

_PLAIN = (
    "{{ bos_token if add_bos else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_TOOL_INSTRUCTIONS = """You can call these functions:
{tools}

To call one, reply in this form, once for each call:
<tool_call>
{{"name": "the function's name", "arguments": {{"parameter": "value"}}}}
</tool_call>"""


def read_template(file_or_text: str) -> str:
    """An operator's template: the text itself, in which \\n is a newline, or else the name of a file."""
    if "{{" in file_or_text or "{%" in file_or_text:
        return file_or_text.replace("\\n", "\n")
    try:
        data = Path(file_or_text).expanduser().read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"The chat template is not Jinja text, and cannot be read as a file: {error}") from None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        self._pretrained = tokenizer.pretrained
        own = override or self._pretrained.chat_template
        named: dict[str, Any] = own if isinstance(own, dict) else {"default": own}
        self.is_plain = not named.get("default")
        self._source: str = named.get("default") or _PLAIN
        self._source_for_tools: str = named.get("tool_use", self._source)
        self._native_format = native_format(self._source_for_tools)
        self.tool_format = self._native_format or HERMES
        self._variables = (
            {"add_bos": tokenizer.encode("")[:1] == [self._pretrained.bos_token_id]} if self.is_plain else {}
        )
        # Through these a client could send its own template, or change what the call returns.
        self._reserved = {"messages", *inspect.signature(self._pretrained.apply_chat_template).parameters} - {
            "documents"
        }
        try:
            self._apply(self._source, [{"role": "user", "content": "Hello"}])
        except jinja2.TemplateSyntaxError as error:
            raise ModelError(f"The chat template has an error in line {error.lineno}: {error.message}") from None
        except Exception:  # it may refuse this particular conversation and still be right
            pass

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] = (),
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The template writes any special tokens itself, so tokenize the result without adding more."""
        if reserved := sorted(self._reserved & set(variables or ())):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}.", "chat_template_kwargs")
        if not self._native_format:
            messages, tools = _tools_as_text(messages, tools), ()
        elif self.tool_format.short_ids:
            messages = [_with_short_ids(message) for message in messages]
        try:
            return self._apply(
                self._source_for_tools if tools else self._source,
                messages,
                tools=list(tools) or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **(variables or {}),
            )
        except Exception as error:  # a template is a program, and fails in any way on input that it did not expect
            raise RequestError(
                f"The model's chat template refused the messages: {str(error)[:300]}", "messages"
            ) from None

    def _apply(self, source: str, messages: Sequence[Message], **options: Any) -> str:
        options = self._variables | options
        return str(
            self._pretrained.apply_chat_template(list(messages), chat_template=source, tokenize=False, **options)
        )


def _tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a template that knows no tools: they, their calls and their results become ordinary turns."""
    turns: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        if message["role"] != "tool":
            calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
            lines = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            turn = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append(turn | {"content": "\n".join(filter(None, lines))})
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if previous.get("role") == "tool":  # one turn, since some templates insist that roles alternate
            turns[-1]["content"] += f"\n{result}"
        else:
            turns.append({"role": "user", "content": result})

    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = [turns.pop(0)["content"]] if turns[0]["role"] == "system" else []
        turns.insert(0, {"role": "system", "content": "\n\n".join([*system, _TOOL_INSTRUCTIONS.format(tools=listing)])})
    return turns


def _with_short_ids(message: Message) -> Message:
    def short(call_id: str) -> str:
        return call_id if len(call_id) == 9 else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return message | {"tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message
