"""POST /v1/responses: translated into a chat request."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import chain, count
from typing import ClassVar

import msgspec
from django.conf import settings
from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.calls.base import Json, Usage
from tokenloft_apps.inference.calls.chat import ChatCall
from tokenloft_apps.inference.calls.translated import TranslatedCall
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.responses import conversation, storage
from tokenloft_apps.responses.body import ResponseBody
from tokenloft_apps.responses.items import as_stored, bounded, referred_id, require_calls_for_outputs
from tokenloft_apps.responses.output import Output
from tokenloft_apps.responses.tools import Toolbox
from tokenloft_apps.tenants.caller import Caller
from tokenloft_engine import ContextLengthError, Delta, Request, merge

_COPIES = 6  # of a stored conversation's bytes, for its objects, its messages and its prompt


class ResponseCall(TranslatedCall):
    body: ResponseBody
    body_type, prompt_field = ResponseBody, "input"
    own_names: ClassVar[dict[str, str]] = {
        "messages": "input",
        "response_format": "text.format",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }

    def __init__(self, body: ResponseBody, request_id: str) -> None:
        super().__init__(body, request_id)
        body.refuse_unsupported()
        self.stores = body.store and settings.STORE_RESPONSES
        self._id, self._created = f"resp_{request_id.removeprefix('req_')}", int(time.time())
        self._earlier: list[Json] = []
        self._referenced: dict[str, Json] = {}
        self._deltas: list[Delta] = []
        self._numbers = count()

    @property
    def reply_id(self) -> str:
        return self._id

    @property
    def refers_to_stored(self) -> bool:
        return bool(self.body.previous_response_id) or any(referred_id(item) is not None for item in self.body.items)

    async def look_up(self, caller: Caller) -> None:
        self._project_id = caller.project_id or ""
        references = {each for each in map(referred_id, self.body.items) if each is not None}
        try:
            if previous_id := self.body.previous_response_id:
                if not (found := await database.read(storage.find, caller.project_id, previous_id)):
                    message = f"There is no response {previous_id[:80]!r}. {_why_missing()}"
                    raise ApiError(400, message, param="previous_response_id", code="previous_response_not_found")
                self._earlier = [*found[1], *found[0]["output"]]
            self._bytes_held = await database.read(storage.bytes_held, self._project_id) if self.stores else 0
            if references:
                items = await database.read(bounded, storage.find_items(caller.project_id, references))
                self._referenced = {item["id"]: item for item in items}
        except Error as error:
            raise database.unavailable() from error
        if missing := references - self._referenced.keys():
            raise invalid("input", f"there is no item {min(missing)[:80]!r} to refer to. {_why_missing()}")

    def prepare(self) -> list[Request]:
        with self.naming_own_fields():
            self._gather_items()
            self.chat = self._as_chat(self._items)
            [request] = self.chat.prepare()
        self.extra_bytes += self.chat.extra_bytes
        if self.stores:
            storage.require_room(self._bytes_held, self._sent_bytes)
        self._output = Output(self._id, self.chat.parsers[0], self.chat.logprob_writer, self._call_fields)
        self._response: Json = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "model": self.target.name,
            "output": [],
            "usage": None,
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "background": False,
            "store": self.stores,
            **self.body.echoed(),
        }
        return [request]

    def token_count(self) -> Json:
        with self.naming_own_fields():
            self._gather_items()
            return {"object": "response.input_tokens", "input_tokens": self._as_chat(self._items).count_tokens()}

    def reply(self, outputs: Sequence[Delta], usage: Usage) -> Json:
        self.events(0, outputs[0])
        self.closing_events(usage)
        return self._response

    def events(self, index: int, delta: Delta) -> list[Json]:
        stages = () if self._deltas else ("created", "in_progress")
        self._deltas.append(delta)
        return self._numbered([*map(self._stage_event, stages), *self._output.read(delta)])

    def closing_events(self, usage: Usage) -> list[Json]:
        whole = merge(self._deltas)
        if self._output.is_complete:
            ending: Json = {"status": "completed", "completed_at": int(time.time())}
        else:
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        tokens = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens([whole])},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        self._response = self._response | ending | {"output": self._output.items, "usage": tokens}
        return self._numbered([self._stage_event(ending["status"])])

    def failure_events(self, error: ApiError) -> list[Json]:
        self._output.close("incomplete")
        failure = {"code": "server_error", "message": error.message}
        self._response = self._response | {"status": "failed", "error": failure, "output": self._output.items}
        self.store_failed()
        # The event's type has flat fields, but the SDK raises only if it also finds `error`.
        event = {"type": "error", "code": error.code, "message": error.message, "param": error.param, **error.body()}
        return self._numbered([*self._output.take_events(), event, self._stage_event("failed")])

    def store(self) -> None:
        storage.save(self._project_id, self._response, self._items)

    def store_failed(self) -> None:
        self._response["store"] = False

    def _gather_items(self) -> None:
        """Earlier turns, referred items and new ones, cut to fit if the request allows it."""
        sent = bounded(
            as_stored(item, self._id, index) if (target := referred_id(item)) is None else self._referenced[target]
            for index, item in enumerate(self.body.items)
        )
        self._items = bounded(chain(self._earlier, sent))
        self._sent_bytes = len(msgspec.json.encode(sent))
        self.extra_bytes = _COPIES * len(msgspec.json.encode([*self._earlier, *self._referenced.values()]))
        require_calls_for_outputs(self._items)
        self._toolbox = Toolbox(self.body.tools, conversation.loaded_tools(self._items))
        if self.body.truncation == "auto" and not self._fits(self._items):
            self._items = self._latest_turns()

    def _as_chat(self, items: list[Json]) -> ChatCall:
        if not (messages := conversation.as_messages(self.body.instructions, items)):
            raise invalid("input", "it is required, and may not be empty.")
        return self.chat_for(self.body.for_chat(messages, self._toolbox, conversation.updates(items)))

    def _call_fields(self, name: str) -> Json:
        return {"call_id": self.chat.new_call_id(), **self._toolbox.call_fields(name)}

    def _fits(self, items: list[Json]) -> bool:
        try:
            [request] = self._as_chat(items).prepare()
        except ContextLengthError:
            return False
        needed = self.target.virtual_tokens + len(request.prompt) + (request.params.max_tokens or 1)
        return needed <= self.target.base.engine.max_model_len

    def _latest_turns(self) -> list[Json]:
        """Drops whole turns from the start, so that no call loses its output. System texts and the last turn stay."""

        def starting_at(start: int) -> list[Json]:
            rules = [item for item in self._items[:start] if conversation.outlasts_its_turn(item)]
            return rules + self._items[start:]

        starts = [index for index, item in enumerate(self._items) if item.get("role") == "user"] or [0]
        first_to_fit = bisect_left(starts, True, hi=len(starts) - 1, key=lambda start: self._fits(starting_at(start)))
        return starting_at(starts[first_to_fit])

    def _stage_event(self, stage: str) -> Json:
        return {"type": f"response.{stage}", "response": self._response}

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]


def _why_missing() -> str:
    if not settings.STORE_RESPONSES:
        return "This server stores no responses, so send the whole conversation as input."
    return f"A response is kept for {settings.RESPONSE_RETENTION_DAYS} days, unless it was made with store false."
