"""The transactions of a line's life.

A claim only keeps two servers from doing the same work. What makes a line count once is `answer`: the first call
wins, and the ledger bills a line only inside the transaction of that call.
"""

from collections.abc import Collection
from typing import NamedTuple

from django.db.models import F
from django.utils import timezone

from tokenloft_apps.batches.models import Batch, Line
from tokenloft_apps.batches.validation import batch_error
from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.calls.base import Call, Usage
from tokenloft_apps.inference.wire.lines import encode_line
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.usage.models import Heartbeat

_KEY_STATES = {"revoked": "was revoked", "expired": "has expired", "archived": "belongs to an archived project"}


class Claim(NamedTuple):
    batch_id: str
    line_id: int
    request_id: str
    failures: int
    caller: Caller
    endpoint: str
    body: bytes


class Answer(NamedTuple):
    status: int
    response: bytes
    usage: Usage = Usage(0, 0, 0)
    reasoning_tokens: int = 0

    @classmethod
    def of(cls, claim: Claim, status: int, body: object) -> "Answer":
        return cls(status, encode_line({"status_code": status, "request_id": claim.request_id, "body": body}))


def claim_next(batch_id: str, server_id: str, request_id: str) -> Claim | None:
    """The key is read anew for each line, so that a revocation or a new limit binds a running batch."""
    runnable = Batch.objects.filter(status=Batch.Status.IN_PROGRESS, ending="", expires_at__gt=timezone.now())
    if (batch := runnable.select_related("key__project").filter(id=batch_id).first()) is None:
        return None
    waiting = Line.objects.filter(batch_id=batch_id, state=Line.State.WAITING)
    if (line := waiting.select_for_update(skip_locked=True).order_by("number").first()) is None:
        return None
    if problem := _KEY_STATES.get(batch.key.state):
        stop(batch_id, ApiError(401, f"The API key that made this batch {problem}.", code="invalid_api_key"))
        return None
    Line.objects.filter(id=line.id).update(state=Line.State.RUNNING, server_id=server_id, request_id=request_id)
    return Claim(
        batch_id, line.id, request_id, line.failures, caller_of(batch.key), batch.endpoint, bytes(line.content)
    )


def answer(claim: Claim, given: Answer, call: Call | None = None) -> bool:
    """False if the line has an answer already, or its batch takes no more."""
    if (batch := Batch.locked(claim.batch_id, Batch.Status.IN_PROGRESS)) is None:
        return False
    state = Line.State.COMPLETED if given.status == 200 else Line.State.FAILED
    unanswered = Line.objects.filter(id=claim.line_id, state__in=(Line.State.WAITING, Line.State.RUNNING))
    if not unanswered.update(state=state, content=given.response):
        return False
    if call and call.stores:
        call.store()
    batch.completed += state == Line.State.COMPLETED
    batch.failed += state == Line.State.FAILED
    batch.input_tokens += given.usage.prompt_tokens
    batch.cached_tokens += given.usage.cached_tokens
    batch.output_tokens += given.usage.completion_tokens
    batch.reasoning_tokens += given.reasoning_tokens
    if batch.completed + batch.failed < batch.total:
        batch.save(
            update_fields=("completed", "failed", "input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
        )
    else:
        batch.errors = []  # another server may have run the line that this batch was stopped for
        batch.move_to(Batch.Status.FINALIZING, ending=Batch.Status.COMPLETED)
    return True


def release(line_id: int, request_id: str, failed: bool = False) -> None:
    attempt = Line.objects.filter(id=line_id, state=Line.State.RUNNING, request_id=request_id)
    attempt.update(state=Line.State.WAITING, failures=F("failures") + int(failed))


def stop(batch_id: str, cause: ApiError) -> None:
    """No more lines start. Those that are running finish, and then the batch has failed."""
    if (batch := Batch.locked(batch_id, Batch.Status.IN_PROGRESS)) and not batch.ending:
        batch.ending, batch.errors = Batch.Status.FAILED, [batch_error(cause.code, cause.message)]
        batch.save()


def held_by(server_id: str, batch_ids: Collection[str]) -> list[tuple[int, str]]:
    """The id and the request id of each line."""
    running = Line.objects.filter(batch_id__in=batch_ids, state=Line.State.RUNNING, server_id=server_id)
    return list(running.values_list("id", "request_id"))


def release_from_dead_servers(batch_id: str) -> None:
    running = Line.objects.filter(batch_id=batch_id, state=Line.State.RUNNING)
    orphans = running.exclude(server_id__in=Heartbeat.objects.values("server_id"))
    orphans.update(state=Line.State.WAITING, failures=F("failures") + 1)
