"""The people who log in to the dashboard. An operator manages everything; a member, the projects that list them."""

from collections.abc import Iterable
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet

from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants import audit
from tokenloft_apps.tenants.audit import Actor
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.tenants.models import ApiKey, Project


def projects_of(user: Any) -> QuerySet[Project]:
    projects = Project.objects.order_by("name", "created_at")
    return projects if user.is_superuser else projects.filter(members=user)


@transaction.atomic
def save_user(actor: Actor, user: User, changed: Iterable[str] = ()) -> None:
    """`changed` names the fields that differ from what is stored."""
    is_new = user.pk is None
    user.save()
    role = {"role": "owner" if user.is_superuser else "member"}
    if is_new:
        audit.record(actor, "user.added", _id_of(user), data=role)
    else:
        audit.record(actor, "user.updated", _id_of(user), changes_requested=role | {"fields": list(changed)})


@transaction.atomic
def delete_user(actor: Actor, user: User) -> None:
    """The keys that they made go on working."""
    audit.record(actor, "user.deleted", _id_of(user))
    user.delete()


@transaction.atomic
def set_membership(actor: Actor, project: Project, user: User, is_member: bool) -> None:
    if project.members.contains(user) != is_member:
        (project.members.add if is_member else project.members.remove)(user)
        audit.record(actor, "user.added" if is_member else "user.deleted", _id_of(user), project=project)


def playground_caller(user: User, project_id: str) -> Caller:
    """A user who chats in the dashboard, under the limits and at the cost of one of their projects."""
    if (project := projects_of(user).filter(id=project_id, archived_at=None).first()) is None:
        raise ApiError(404, "You are in no such project.", code="project_not_found")
    fields = {"project": project, "name": f"Playground ({user.username})", "scopes": ["inference"]}
    key, _ = ApiKey.objects.get_or_create(
        digest=f"playground:{project.id}:{user.pk}", for_playground=True, defaults=fields
    )
    return caller_of(key)


def _id_of(user: User) -> str:
    return Actor.of_user(user).id
