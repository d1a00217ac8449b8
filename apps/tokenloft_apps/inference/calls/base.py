"""What the pipeline needs from a kind of request."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.targets import Target
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.logprobs import LogprobWriter
from tokenloft_apps.inference.wire.prompts import PromptBody
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.tenants.caller import Caller
from tokenloft_engine import Delta, Request

Json = dict[str, Any]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    def json(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class Call(ABC):
    body_type: ClassVar[type[PromptBody]]
    kind: ClassVar[Literal["completions", "embeddings"]] = "completions"
    prompt_field: ClassVar[str] = "prompt"
    target: Target  # set by the pipeline before `prepare`
    in_batch = False
    stores = False  # whether `store` has anything to do

    def __init__(self, body: PromptBody, request_id: str) -> None:
        self.body, self.request_id = body, request_id

    @property
    def choices(self) -> int:
        """Sequences for each prompt. Sequence i belongs to prompt i // choices."""
        return 1

    async def look_up(self, caller: Caller) -> None:  # noqa: B027
        """Fetches what the body refers to. Comes before the pipeline."""

    @abstractmethod
    def prepare(self) -> list[Request]:
        """A request for each prompt, to which the pipeline adds its id and owner. Runs off the event loop."""

    @abstractmethod
    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        """The whole reply, from each sequence's merged deltas."""

    def reasoning_tokens(self, outputs: Sequence[Delta]) -> int:
        return 0

    def store(self) -> None:  # noqa: B027
        """Saves the finished reply, inside a transaction, before the client has all of it."""

    def store_failed(self) -> None:  # noqa: B027
        """The reply is paid for, so it is sent all the same."""


class StreamingCall(Call):
    body: GenerationBody
    typed_events: ClassVar[bool] = False  # each is named by its `type`, and no [DONE] follows the last

    @abstractmethod
    def events(self, index: int, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def closing_events(self, usage: Usage) -> list[Json]: ...

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.body()]


class GenerationCall(StreamingCall):
    """A choice of a whole reply and one of a stream come from the same method, given a larger or smaller delta."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: PromptBody, request_id: str) -> None:
        super().__init__(body, request_id)
        self._created = int(time.time())
        self._wants_usage = bool(self.body.stream_options and self.body.stream_options.include_usage)

    @property
    def choices(self) -> int:
        return self.body.n

    @property
    def logprob_writer(self) -> LogprobWriter:
        as_ids = self.body.return_tokens_as_token_ids
        as_ids = get_runtime().options.return_tokens_as_token_ids if as_ids is None else as_ids
        return LogprobWriter(self.target.base.engine.tokenizer, as_ids)

    @abstractmethod
    def choice(self, index: int, delta: Delta) -> Json: ...

    def stream_choices(self, index: int, delta: Delta) -> list[Json]:
        return [self.choice(index, delta)] if delta.text or delta.logprobs or delta.finish_reason else []

    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        choices = [self.choice(index, output) for index, output in enumerate(outputs)]
        return self._envelope(self.whole_object, choices) | {"usage": usage.json()}

    def events(self, index: int, delta: Delta) -> list[Json]:
        usage = {"usage": None} if self._wants_usage else {}
        return [self._envelope(self.chunk_object, [choice]) | usage for choice in self.stream_choices(index, delta)]

    def closing_events(self, usage: Usage) -> list[Json]:
        return [self._envelope(self.chunk_object, []) | {"usage": usage.json()}] if self._wants_usage else []

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        identity = f"{self.id_prefix}-{self.request_id.removeprefix('req_')}"
        return {"id": identity, "object": kind, "created": self._created, "model": self.target.name, "choices": choices}
