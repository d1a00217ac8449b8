"""The audit log. A service records each change in the transaction that makes it."""

import getpass
import json
import os
from dataclasses import dataclass
from typing import Any, Literal, Self

from django.core.serializers.json import DjangoJSONEncoder

from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.tenants.models import AuditEvent, Project


@dataclass(frozen=True)
class Actor:
    type: Literal["api_key", "session", "command"]
    id: str
    email: str = ""

    @classmethod
    def of_caller(cls, caller: Caller) -> Self:
        return cls("api_key", caller.key_id)

    @classmethod
    def of_user(cls, user: Any) -> Self:
        return cls("session", f"user:{user.get_username()}", user.email)

    @classmethod
    def of_command(cls) -> Self:
        try:
            return cls("command", f"command:{getpass.getuser()}")
        except (KeyError, OSError):  # a container's user may have no name
            return cls("command", f"command:{os.getuid()}")


def record(actor: Actor, event: str, resource_id: str, *, project: Project | None = None, **details: Any) -> None:
    """`event` is like "api_key.created". By OpenAI's custom the details are `data` or `changes_requested`."""
    AuditEvent.objects.create(
        type=event,
        actor_type=actor.type,
        actor_id=actor.id,
        actor_email=actor.email,
        project_id=project.id if project else "",
        project_name=project.name if project else "",
        resource_id=resource_id,
        details=json.loads(json.dumps(details, cls=DjangoJSONEncoder)),
    )
