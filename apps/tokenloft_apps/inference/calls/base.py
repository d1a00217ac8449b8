"""What the pipeline needs from a kind of request."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import msgspec

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.images import RequestImages
from tokenloft_apps.inference.targets import Target
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.lines import encode_line, encode_lines
from tokenloft_apps.inference.wire.logprobs import LogprobWriter, encoded_entries
from tokenloft_apps.inference.wire.prompts import PromptBody
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.tenants.caller import Caller
from tokenloft_engine import Delta, Request

Json = dict[str, Any]
Deltas = list[tuple[int, Delta]]  # each with the index of its sequence

_ECHOED_TOKEN_BYTES = 16  # its id or its text as JSON, twice while the reply's parts are joined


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
    kind: ClassVar[Literal["completions", "embeddings"]] = "completions"  # in the ledger
    prompt_field: ClassVar[str] = "prompt"
    target: Target  # set by the pipeline before `prepare`
    in_batch = False
    is_small = False  # whether its body was only a few lines of text
    stores = False  # whether `store` has anything to do
    extra_bytes = 0  # memory that the pipeline cannot tell from the engine's requests; set it by the end of `prepare`

    def __init__(self, body: PromptBody, request_id: str) -> None:
        self.body, self.request_id = body, request_id
        self.images = RequestImages()

    @property
    def reply_id(self) -> str:
        """The `id` in the reply, if it has one, by which the ledger can find the request."""
        return ""

    @property
    def choices(self) -> int:
        """Sequences for each prompt. Sequence i belongs to prompt i // choices."""
        return 1

    @property
    def model_name(self) -> str | None:
        """The base model's, once it is resolved, and until then what the caller wrote."""
        return self.target.base.name if hasattr(self, "target") else self.body.model

    @property
    def is_quick(self) -> bool:
        """Whether `prepare` surely takes less time than a trip to a thread does, so that it runs on the event loop."""
        return False

    @property
    def end_user(self) -> str:
        """Who the project says is behind the request, for usage reports."""
        return self.body.end_user

    @property
    def streams(self) -> bool:
        return False

    @property
    def refers_to_stored(self) -> bool:
        """Whether `look_up` may read much more than the body holds."""
        return False

    async def look_up(self, caller: Caller) -> None:  # noqa: B027
        """Fetches what the body refers to. Comes before the pipeline."""

    @abstractmethod
    def prepare(self) -> list[Request]:
        """A request for each prompt, to which the pipeline adds its id and owner. It may run on any thread."""

    def prepared(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """Called just before admission, with the requests from `prepare` as the engine will get them."""

    @abstractmethod
    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        """The whole reply, from each sequence's merged deltas."""

    def token_count(self) -> Json:
        """The reply of this kind's counting route, if it has one. Runs off the event loop, in place of `prepare`."""
        raise NotImplementedError

    def reasoning_tokens(self, outputs: Sequence[Delta]) -> int:
        return 0

    def store(self) -> None:  # noqa: B027
        """Saves the finished reply, inside a transaction, before the client has all of it."""

    def store_failed(self) -> None:  # noqa: B027
        """The reply is paid for, so it is sent all the same."""


class StreamingCall(Call):
    body: GenerationBody
    typed_events: ClassVar[bool] = False  # each is named by its `type`, and no [DONE] follows the last
    keeps_stream: ClassVar[bool] = True  # whether what was streamed stays in memory until the end

    @property
    def streams(self) -> bool:
        return self.body.stream

    @abstractmethod
    def events(self, index: int, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def closing_events(self, usage: Usage) -> list[Json]: ...

    def failure_events(self, error: ApiError) -> list[Json]:
        return [error.body()]

    def encode(self, events: Sequence[Json]) -> bytes:
        if self.typed_events:
            return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), encode_line(each)) for each in events)
        return encode_lines(events, b"data: ", b"\n\n")

    def encode_deltas(self, deltas: Deltas, usage: Callable[[], Usage]) -> bytes:
        """The events of all the deltas that are ready. `usage` gives the request's, these deltas included."""
        return self.encode([event for index, delta in deltas for event in self.events(index, delta)])


class GenerationCall(StreamingCall):
    """A choice of a whole reply and one of a stream come from the same method, given a larger or smaller delta."""

    keeps_stream = False
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    takes_many_prompts: ClassVar[bool] = False  # so what is said about a prompt stands in each of its choices

    def __init__(self, body: PromptBody, request_id: str) -> None:
        super().__init__(body, request_id)
        self._created = int(time.time())
        self._id = f"{self.id_prefix}-{request_id.removeprefix('req_')}"
        self._wants_usage = bool(self.body.stream_options and self.body.stream_options.include_usage)
        self._wants_running_usage = bool(self.body.stream_options and self.body.stream_options.continuous_usage_stats)
        self._logprob_writer: LogprobWriter | None = None
        self._around_choice: tuple[bytes, bytes] | None = None

    @property
    def reply_id(self) -> str:
        return self._id

    @property
    def choices(self) -> int:
        return self.body.n

    @property
    def logprob_writer(self) -> LogprobWriter:
        if self._logprob_writer is None:
            as_ids = self.body.return_tokens_as_token_ids
            as_ids = get_runtime().options.return_tokens_as_token_ids if as_ids is None else as_ids
            self._logprob_writer = LogprobWriter(self.target.base.engine.tokenizer, as_ids, encoded_entries)
        return self._logprob_writer

    @abstractmethod
    def choice(self, index: int, delta: Delta) -> Json: ...

    def stream_choices(self, index: int, delta: Delta) -> list[Json]:
        return [self.choice(index, delta)] if delta.text or delta.logprobs or delta.finish_reason else []

    def prepared(self, requests: Sequence[Request]) -> None:
        self._prompts = [request.prompt for request in requests]
        self._has_extras = self.body.return_token_ids or requests[0].params.prompt_logprobs is not None
        self._unsent: dict[int, Json] = {}  # by choice: extras that wait for a chunk, since not every delta makes one
        if self.body.return_token_ids or self.body.echo:
            self.extra_bytes += self.choices * sum(map(len, self._prompts)) * _ECHOED_TOKEN_BYTES

    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        # Each choice is encoded at once, so that the objects of only one's logprobs exist at a time.
        choices = encoded_entries(self._whole_choice(*pair) for pair in enumerate(outputs))
        reply = self._envelope(self.whole_object, choices) | {"usage": usage.json()}
        return reply if self.takes_many_prompts else reply | self._about_prompt(0, outputs[0])

    def events(self, index: int, delta: Delta) -> list[Json]:
        chunks = [self._envelope(self.chunk_object, [choice]) for choice in self.stream_choices(index, delta)]
        if self._has_extras:
            self._add_extras(index, delta, chunks)
        return chunks

    def encode_deltas(self, deltas: Deltas, usage: Callable[[], Usage]) -> bytes:
        if self._wants_running_usage:
            so_far = {"usage": usage().json()}
            return self.encode([event | so_far for index, delta in deltas for event in self.events(index, delta)])
        if self._has_extras:
            return super().encode_deltas(deltas, usage)
        # Such chunks differ only in their choice, so all the rest is encoded once for the whole stream.
        if self._around_choice is None:
            before, _, after = self.encode([self._envelope(self.chunk_object, [])]).rpartition(b"[]")
            self._around_choice = before + b"[", b"]" + after
        choices = [choice for index, delta in deltas for choice in self.stream_choices(index, delta)]
        return encode_lines(choices, *self._around_choice)

    def closing_events(self, usage: Usage) -> list[Json]:
        return [self._envelope(self.chunk_object, []) | {"usage": usage.json()}] if self._wants_usage else []

    def _whole_choice(self, index: int, delta: Delta) -> Json:
        choice = self.choice(index, delta)
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice | self._about_prompt(index, delta) if self.takes_many_prompts else choice

    def _about_prompt(self, index: int, delta: Delta) -> Json:
        fields: Json = {"prompt_token_ids": self._prompts[index // self.choices]} if self.body.return_token_ids else {}
        if delta.prompt_logprobs:
            fields["prompt_logprobs"] = self.logprob_writer.for_prompt(delta.prompt_logprobs)
        return fields

    def _add_extras(self, index: int, delta: Delta, chunks: list[Json]) -> None:
        """What is said about the prompt goes in a choice's first chunk, and token ids with their text."""
        if (unsent := self._unsent.get(index)) is None:
            unsent = self._unsent[index] = self._about_prompt(index, delta)
        if self.body.return_token_ids:
            unsent["token_ids"] = [*unsent.get("token_ids", ()), *delta.token_ids]
        if chunks:
            if self.body.return_token_ids:
                chunks[-1]["choices"][0]["token_ids"] = unsent.pop("token_ids")
            (chunks[0]["choices"][0] if self.takes_many_prompts else chunks[0]).update(unsent)
            unsent.clear()

    def _envelope(self, kind: str, choices: Sequence[Json | msgspec.Raw]) -> Json:
        envelope = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self.target.name,
            "choices": choices,
        }
        if self._wants_usage:
            envelope["usage"] = None
        return envelope
