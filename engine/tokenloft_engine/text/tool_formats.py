"""How the families of chat templates write tool calls, and grammars that force one."""

import json
import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolFormat:
    """The layouts are strings and placeholders: "NAME", "ARGUMENTS", and in `layout`, "CALLS"."""

    opener: str
    closer: str | None
    call: tuple[str, ...]
    separator: str
    layout: tuple[str, ...] = ("CALLS",)
    bare: bool = False  # a reply that starts with "{" may be a call, with no opener
    short_ids: bool = False  # the template insists on ids of nine letters and digits

    @property
    def markup(self) -> set[str]:
        """Strings that a tokenizer may have as special tokens, which must reach the parser."""
        return {self.opener, self.closer or self.opener, "[ARGS]", "[CALL_ID]"}

    def new_id(self) -> str:
        code = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9 if self.short_ids else 24))
        return code if self.short_ids else f"call_{code}"

    def grammar(self, schemas: Mapping[str, Mapping[str, Any]], many: bool, token_ids: Mapping[str, int]) -> str:
        """Lark rules for `calls`: one, or one and more, to the functions that `schemas` describes by name."""

        def spell(parts: Sequence[str], **placeholders: str) -> str:
            return " ".join(
                placeholders.get(part) or (f"<[{token_ids[part]}]>" if part in token_ids else json.dumps(part))
                for part in parts
            )

        calls = f"call ({spell([self.separator])} call)*" if self.separator else "call+"
        rules = [f"calls: {spell(self.layout, CALLS=calls if many else 'call')}"]
        rules.append("call: " + " | ".join(f"call{index}" for index in range(len(schemas))))
        for index, (name, schema) in enumerate(schemas.items()):
            rules.append(f"call{index}: {spell(self.call, NAME=json.dumps(name), ARGUMENTS=f'arguments{index}')}")
            rules.append(f"arguments{index}: %json {json.dumps(schema)}")
        return "\n".join(rules)


def _object(key: str) -> tuple[str, ...]:
    return '{"name": "', "NAME", f'", "{key}": ', "ARGUMENTS", "}"


HERMES = ToolFormat(
    "<tool_call>", "</tool_call>", ("<tool_call>", "\n", *_object("arguments"), "\n", "</tool_call>"), "\n"
)
LLAMA3 = ToolFormat("<|python_tag|>", None, _object("parameters"), "; ", bare=True)
MISTRAL = ToolFormat(
    "[TOOL_CALLS]", None, _object("arguments"), ", ", ("[TOOL_CALLS]", "[", "CALLS", "]"), short_ids=True
)
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", None, ("[TOOL_CALLS]", "NAME", "[ARGS]", "ARGUMENTS"), "", short_ids=True)


def native_format(template: str) -> ToolFormat | None:
    """The format that a template teaches its model, if it is one that the parser reads."""
    if "[TOOL_CALLS]" in template:
        return MISTRAL_NAMED if "[ARGS]" in template else MISTRAL
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return HERMES
    return LLAMA3 if "ipython" in template and "tools" in template else None
