"""`/v1/models`"""

from typing import Any

from tokenloft_apps.inference import targets
from tokenloft_apps.inference.consumers.base import GetConsumer
from tokenloft_apps.inference.targets import Target


class ModelsConsumer(GetConsumer):
    async def handle(self, body: bytes) -> None:
        caller = await self.caller(scope=None)
        if name := self.scope["url_route"]["kwargs"].get("name"):
            await self.send_json(_model_object(await targets.resolve(caller, name)))
        else:
            await self.send_json(
                {"object": "list", "data": [_model_object(each) for each in await targets.visible_to(caller)]}
            )


def _model_object(target: Target) -> dict[str, Any]:
    created = target.adapter.created if target.adapter else target.base.created
    generates = target.base.engine.generates
    permission = {
        "object": "model_permission",
        "allow_sampling": generates,
        "allow_logprobs": generates,
        "allow_view": True,
    }
    return {
        "id": target.name,
        "object": "model",
        "created": created,
        "owned_by": (target.adapter and target.adapter.project_id) or "tokenloft",
        "root": target.name if target.adapter else target.base.source,
        "parent": target.base.name if target.adapter else None,
        "max_model_len": target.base.engine.max_model_len,
        "permission": [{"id": f"modelperm-{target.name}", "created": created, **permission}],
    }
