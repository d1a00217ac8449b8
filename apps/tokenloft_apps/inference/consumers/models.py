"""`/v1/models`"""

from typing import Any

from tokenloft_apps.inference import targets
from tokenloft_apps.inference.consumers.base import GetConsumer
from tokenloft_apps.inference.queues import get_queues
from tokenloft_apps.inference.targets import Meaning
from tokenloft_apps.registry import placement
from tokenloft_apps.tenants.caller import Caller


class ModelsConsumer(GetConsumer):
    async def handle(self, body: bytes) -> None:
        caller = await self.caller(scope=None)
        # Each call reads the database on the threads that check keys, so it takes its turn as a management call does.
        with get_queues().enter(f"{caller.project_id}/management") as ticket:
            async with ticket.queue.view_turns:
                reply = await _describe(caller, self.scope["url_route"]["kwargs"].get("name"))
            await self.send_json(reply)


async def _describe(caller: Caller, name: str | None) -> dict[str, Any]:
    if not name:
        return {"object": "list", "data": [_model_object(each) for each in await targets.visible_to(caller)]}
    meaning = await targets.meaning_of(caller, name)
    if not meaning.model.is_available:
        raise placement.not_available(meaning.model)
    return _model_object(meaning)


def _model_object(meaning: Meaning) -> dict[str, Any]:
    name, model, adapter = meaning
    created, generates = adapter.created if adapter else model.created, model.generates
    permission = {
        "object": "model_permission",
        "allow_sampling": generates,
        "allow_logprobs": generates,
        "allow_view": True,
    }
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": (adapter and adapter.project_id) or "tokenloft",
        "root": name if adapter else model.source,
        "parent": model.name if adapter else None,
        "max_model_len": model.facts and model.facts["max_model_len"],
        "permission": [{"id": f"modelperm-{name}", "created": created, **permission}],
    }
