"""One attempt at a batch line: runs it through the inference pipeline, and stores the answer in its row."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from django.db import Error

from tokenloft_apps import database
from tokenloft_apps.batches import lines
from tokenloft_apps.batches.lines import Answer, Claim
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference import pipeline
from tokenloft_apps.inference.calls.base import Call, StreamingCall, Usage
from tokenloft_apps.inference.calls.chat import ChatCall
from tokenloft_apps.inference.calls.completions import CompletionCall
from tokenloft_apps.inference.calls.embeddings import EmbeddingCall
from tokenloft_apps.inference.queues import Ticket, get_queues
from tokenloft_apps.inference.wire.parsing import invalid, parse
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.responses.call import ResponseCall
from tokenloft_engine import Delta

logger = logging.getLogger(__name__)

CALL_TYPES: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/embeddings": EmbeddingCall,
    "/v1/responses": ResponseCall,
}
MAX_FAILURES = 5
RETRY_SECONDS = 1.0


class Attempt:
    def __init__(self, claim: Claim, on_admission: Callable[[], None] | None) -> None:
        self._claim, self._on_admission = claim, on_admission
        self._admitted = False

    async def run(self) -> float:
        """Returns how long the batch should wait before it starts another line."""
        try:
            with get_queues().enter(f"{self._claim.batch.caller.project_id}/batch") as ticket:
                await self._answer(ticket)
        except ApiError as error:
            return await self._refused(error)
        except Error:
            raise
        except Exception:
            request_id = self._claim.request_id
            logger.exception("Request %s of %s failed", request_id, self._claim.batch.id)
            return await self._refused(ApiError(500, f"The server failed. Its log has more on {request_id}."))
        return 0

    async def _answer(self, ticket: Ticket) -> None:
        claim, call_type = self._claim, CALL_TYPES[self._claim.batch.endpoint]
        if claim.failures >= MAX_FAILURES:
            raise ApiError(500, f"The server stopped {claim.failures} times while it ran this request.")
        claim.batch.caller.require_scope("inference")
        ticket.reserve(len(claim.body))
        call = call_type(await parse(claim.body, call_type.body_type, ticket), claim.request_id)
        call.in_batch = True
        if isinstance(call, StreamingCall) and call.body.stream:
            raise invalid("stream", "a request in a batch cannot be streamed.")
        await call.look_up(claim.batch.caller)
        async with pipeline.run(claim.batch.caller, claim.request_id, call, ticket) as run:
            self._admitted = True
            if self._on_admission:
                self._on_admission()
            outputs = await run.outputs()
            answer = await ticket.off_the_loop(self._encode, call, outputs, run.usage)
            await run.deliver(partial(lines.answer, claim, answer, call))

    def _encode(self, call: Call, outputs: Sequence[Delta], usage: Usage) -> Answer:
        answer = Answer.of(self._claim, 200, call.reply(outputs, usage))
        return answer._replace(usage=usage, reasoning_tokens=call.reasoning_tokens(outputs))

    async def _refused(self, error: ApiError) -> float:
        claim = self._claim
        is_our_fault = error.status == 500 or (error.status > 500 and self._admitted and not get_runtime().draining)
        if error.kind == "insufficient_quota":
            await database.write(lines.stop, claim.batch.id, error)
        elif is_our_fault and claim.failures + 1 < MAX_FAILURES:
            await database.write(lines.release, claim.line_id, claim.request_id, True)
            return 0
        elif is_our_fault or not _is_temporary(error):
            await database.write(lines.answer, claim, Answer.of(claim, error.status, error.body()))
            return 0
        await database.write(lines.release, claim.line_id, claim.request_id)
        if error.kind == "insufficient_quota":
            return 0
        return float(error.headers.get("retry-after-ms", 0)) / 1000 or RETRY_SECONDS


def _is_temporary(error: ApiError) -> bool:
    """A rate, a full queue, or a model that is loading or that only other replicas hold."""
    return error.status in (429, 503) and error.headers.get("x-should-retry") != "false"
