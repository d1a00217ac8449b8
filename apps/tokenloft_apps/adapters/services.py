"""Adding, replacing, rolling back and deleting adapters: the rules that every route and page shares."""

import secrets
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db import IntegrityError, transaction
from django.db.models import Max, QuerySet
from django.utils import timezone

from tokenloft_apps.adapters import lookup, residency, uploads
from tokenloft_apps.adapters.lookup import ResolvedAdapter
from tokenloft_apps.adapters.models import MAX_NAME_LENGTH, Adapter, AdapterVersion
from tokenloft_apps.adapters.uploads import AdapterFiles
from tokenloft_apps.errors import ApiError
from tokenloft_apps.registry.names import name_taken
from tokenloft_apps.registry.runtime import LoadedModel, get_runtime
from tokenloft_apps.tenants import audit
from tokenloft_apps.tenants.audit import Actor
from tokenloft_apps.tenants.models import Project
from tokenloft_engine import AdapterError
from tokenloft_engine.adapters.files import content_digest

VERSIONS_KEPT = 5
_TIME_TO_STORE = timedelta(hours=1)  # after which an upload that a crash cut short is swept up
_TIME_TO_SPREAD = timedelta(seconds=2)  # until no replica can start a request on a discarded version

_in_memory = threading.BoundedSemaphore(2)  # an upload is held whole while it is checked


def add_adapter(
    actor: Actor,
    project: Project | None,
    name: str,
    base: LoadedModel,
    read_files: Callable[[], AdapterFiles],
    *,
    replace: bool = False,
    kind: str | None = None,
) -> ResolvedAdapter:
    """With no project the adapter is shared. A refusal or a failure leaves everything as it was."""
    _check_name(name)
    _existing(project, name, replace)  # early, to spare the work; again below, where it counts
    with _in_memory:
        files, facts = _validate(base, read_files, kind)
        version = AdapterVersion.objects.create(
            name=name,
            config=files.config,
            weights_path=f"adapters/{facts['digest']}-{secrets.token_hex(4)}.safetensors",
            discard_after=timezone.now() + _TIME_TO_STORE,
            **facts,
        )
        try:
            default_storage.save(version.weights_path, ContentFile(files.weights))
            adapter = _make_current(actor, project, version, replace)
        except BaseException as error:
            residency.erase(version)
            if isinstance(error, IntegrityError):  # another request took the name in between
                raise name_taken(name) from None
            raise
    if project is None:
        lookup.flag_adapters.pop(name, None)
    lookup.forget()
    return ResolvedAdapter.of(adapter)


def add_flag_adapter(name: str, source: str, base: LoadedModel, kind: str) -> None:
    """A shared adapter for this run only, read from its source whenever it is needed."""
    _check_name(name)
    if name in lookup.flag_adapters:
        raise name_taken(name)
    _, facts = _validate(base, lambda: uploads.from_source(source), kind)
    lookup.flag_adapters[name] = ResolvedAdapter(
        id=f"adapter_flag_{name}",
        name=name,
        created=int(time.time()),
        files=lambda: uploads.from_source(source),
        **facts,
    )


def delete_adapter(actor: Actor, project: Project | None, name: str) -> ResolvedAdapter:
    """Returns at once. Running requests finish, and then `residency` frees the memory and the storage."""
    with transaction.atomic():
        adapter = _named(project, name).select_for_update().first() if lookup.NAME.fullmatch(name) else None
        deleted = lookup.flag_adapters.pop(name, None) if project is None else None
        if adapter:
            deleted = ResolvedAdapter.of(adapter)
            _discard(adapter.versions.all())
            adapter.delete()
        if deleted is None:
            raise no_such_adapter(name)
        audit.record(actor, "adapter.deleted", deleted.id, project=project, data={"name": name})
    lookup.forget()
    return deleted


def roll_back_adapter(actor: Actor, adapter: Adapter, number: int) -> None:
    """Points the name at a version that is still kept. The later ones stay, so this can be undone."""
    with transaction.atomic():
        locked = Adapter.objects.select_for_update().filter(id=adapter.id).first()
        if locked is None or (version := locked.versions.filter(number=number).first()) is None:
            message = f"Version {number} of {adapter.name!r} is not kept: only the last {VERSIONS_KEPT} are."
            raise ApiError(404, message, param="version", code="adapter_version_not_found")
        locked.current = version
        locked.save(update_fields=["current"])
        changes = {"name": adapter.name, "version": number, "digest": version.digest}
        audit.record(actor, "adapter.updated", adapter.id, project=adapter.project, changes_requested=changes)
    lookup.forget()


def no_such_adapter(name: str) -> ApiError:
    return ApiError(404, f"There is no adapter {name[:200]!r}.", param="name", code="adapter_not_found")


def _validate(
    base: LoadedModel, read_files: Callable[[], AdapterFiles], kind: str | None
) -> tuple[AdapterFiles, dict[str, Any]]:
    try:
        files = read_files()
        weights = base.engine.adapters.parse(*files)
        found = "prompt" if weights.virtual_count else "lora"
        if kind not in (None, found):
            raise AdapterError(f"This is a {found} adapter, where a {kind} adapter was expected.")
    except AdapterError as error:
        raise ApiError(400, str(error), code="invalid_adapter") from None
    return files, {
        "digest": content_digest(*files),
        "kind": found,
        "rank": weights.rank,
        "virtual_tokens": weights.virtual_count,
        "size": len(files.config) + len(files.weights),
        "base_model": base.name,
        "base_fingerprint": base.engine.fingerprint,
    }


@transaction.atomic
def _make_current(actor: Actor, project: Project | None, version: AdapterVersion, replace: bool) -> Adapter:
    if project:  # uploads take turns, so that the count holds
        Project.objects.select_for_update(no_key=True).get(id=project.id)
    adapter = _existing(project, version.name, replace)
    event = "adapter.updated" if adapter else "adapter.created"
    adapter = adapter or Adapter(project=project, name=version.name)
    adapter.current = version
    adapter.save()

    version.number = (adapter.versions.aggregate(last=Max("number"))["last"] or 0) + 1
    version.adapter, version.discard_after = adapter, None
    version.save(update_fields=["number", "adapter", "discard_after"])
    _discard(adapter.versions.filter(number__lte=version.number - VERSIONS_KEPT))
    details = {
        "name": version.name,
        "version": version.number,
        "digest": version.digest,
        "base_model": version.base_model,
    }
    audit.record(actor, event, adapter.id, project=project, data=details)
    return adapter


def _existing(project: Project | None, name: str, replace: bool) -> Adapter | None:
    """The adapter that would be replaced. Raises if this one may not be added."""
    adapter = _named(project, name).first()
    if not replace and (adapter or (project is None and name in lookup.flag_adapters)):
        raise name_taken(name)
    if project and not adapter and project.adapters.count() >= settings.MAX_ADAPTERS_PER_PROJECT:
        message = f"A project may have {settings.MAX_ADAPTERS_PER_PROJECT} adapters. Delete one first."
        raise ApiError(400, message, code="too_many_adapters")
    return adapter


def _named(project: Project | None, name: str) -> QuerySet[Adapter]:
    return Adapter.objects.filter(project=project, name=name)


def _discard(versions: QuerySet[AdapterVersion]) -> None:
    versions.update(adapter=None, discard_after=timezone.now() + _TIME_TO_SPREAD)


def _check_name(name: str) -> None:
    if not lookup.NAME.fullmatch(name):
        rule = f"up to {MAX_NAME_LENGTH} letters, digits and _ . : @ + - / signs, starting with a letter or digit"
        raise ApiError(400, f"Invalid adapter name {name[:200]!r}: use {rule}.", param="name")
    if get_runtime().find(name) or any(name in names for names in get_runtime().loading):
        raise name_taken(name, "is a base model's")


def refuse_name_of_adapter(name: str, param: str, **signal: Any) -> None:
    if name in lookup.flag_adapters or Adapter.objects.filter(name=name).exists():
        raise name_taken(name, "is an adapter's, which the model would hide", param)
