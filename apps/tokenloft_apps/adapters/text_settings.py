"""How an adapter's prompts are written and its replies end, where that differs from its base model."""

import msgspec


class TextSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """A field that is empty leaves the base model's setting in force."""

    chat_template: dict[str, str] = {}  # by name: "default", and perhaps "tool_use"
    special_tokens: dict[str, str] = {}  # the template's variables, such as eos_token
    end_token_ids: frozenset[int] = frozenset()  # these end a reply too
    sampling_defaults: dict[str, int | float] = {}  # under the names that SamplingParams has

    @classmethod
    def decode(cls, stored: bytes) -> "TextSettings":
        return msgspec.json.decode(stored, type=cls) if stored else cls()

    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="deterministic") if self.overrides else b""

    @property
    def overrides(self) -> list[str]:
        """The names of the fields that are set."""
        return [name for name in self.__struct_fields__ if getattr(self, name)]
