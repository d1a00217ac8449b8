"""`/v1/models`"""

from typing import Any

from tokenloft_apps.inference import targets
from tokenloft_apps.inference.consumers.base import GetConsumer
from tokenloft_apps.inference.targets import Meaning
from tokenloft_apps.registry import placement


class ModelsConsumer(GetConsumer):
    async def handle(self, body: bytes) -> None:
        caller = await self.caller(scope=None)
        if name := self.scope["url_route"]["kwargs"].get("name"):
            meaning = await targets.meaning_of(caller, name)
            if not meaning.model.is_available:
                raise placement.not_available(meaning.model)
            await self.send_json(_model_object(meaning))
        else:
            await self.send_json(
                {"object": "list", "data": [_model_object(each) for each in await targets.visible_to(caller)]}
            )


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
