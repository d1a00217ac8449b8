"""Pages for projects, keys and the audit log. They save through the services, which validate and audit."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.response import TemplateResponse

from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants import services
from tokenloft_apps.tenants.audit import Actor
from tokenloft_apps.tenants.caller import SCOPES, Limits
from tokenloft_apps.tenants.models import ApiKey, AuditEvent, Project

LIMIT_FIELDS = [field.name for field in fields(Limits)]


def _changes(form: forms.BaseForm) -> dict[str, Any]:
    return {name: form.cleaned_data[name] for name in form.changed_data}


def _apply_to_each(request: HttpRequest, rows: QuerySet[Any], service: Callable[[Actor, Any], None]) -> None:
    for row in rows:
        try:
            service(Actor.of_user(request.user), row)
        except ApiError as refusal:
            messages.error(request, refusal.message)


@admin.register(Project)
class ProjectAdmin(admin.ModelAdmin[Project]):
    list_display = ["name", "id", "status", "weight", "created_at"]
    search_fields = ["name", "id"]
    ordering = ["-created_at"]
    fields = ["name", "weight", *LIMIT_FIELDS]
    actions = ["archive"]

    def has_change_permission(self, request: HttpRequest, obj: Project | None = None) -> bool:
        return super().has_change_permission(request, obj) and not (obj and obj.archived_at)

    def has_delete_permission(self, request: HttpRequest, obj: Project | None = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, obj: Project, form: forms.BaseForm, change: bool) -> None:
        if change:
            services.update_project(Actor.of_user(request.user), obj, **_changes(form))
        else:
            services.create_project(Actor.of_user(request.user), id=obj.id, **form.cleaned_data)

    @admin.action(description="Archive: stop all their keys for good", permissions=["change"])
    def archive(self, request: HttpRequest, queryset: QuerySet[Project]) -> None:
        _apply_to_each(request, queryset, services.archive_project)


class ApiKeyForm(forms.ModelForm[ApiKey]):
    # Required: admin keys come from the API or the command, so that the right to add keys cannot make one.
    project = forms.ModelChoiceField(Project.objects.filter(archived_at=None).order_by("name"))
    scopes = forms.MultipleChoiceField(
        choices=[(scope, scope) for scope in SCOPES], widget=forms.CheckboxSelectMultiple, initial=list(SCOPES)
    )


@admin.register(ApiKey)
class ApiKeyAdmin(admin.ModelAdmin[ApiKey]):
    form = ApiKeyForm
    list_display = ["name", "redacted_value", "project", "state", "last_used_at", "created_at"]
    list_select_related = ["project"]
    search_fields = ["name", "id", "prefix"]
    ordering = ["-created_at"]
    fields = ["project", "name", "scopes", "expires_at", *LIMIT_FIELDS]
    actions = ["revoke"]

    def get_readonly_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> Sequence[str]:  # type: ignore[override]
        return ["project"] if obj else []

    def has_change_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        editable = obj is None or (obj.state == "active" and obj.project is not None)
        return super().has_change_permission(request, obj) and editable

    def has_delete_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        return False

    def save_model(self, request: HttpRequest, obj: ApiKey, form: forms.BaseForm, change: bool) -> None:
        actor = Actor.of_user(request.user)
        if change:  # `obj` already holds the form's values, and the service judges the key as it is stored
            services.update_key(actor, ApiKey.objects.get(id=obj.id), **_changes(form))
        else:
            request.META["issued_key"] = services.create_key(actor, id=obj.id, **form.cleaned_data)

    def response_add(self, request: HttpRequest, obj: ApiKey, post_url_continue: str | None = None) -> HttpResponse:
        """Shows the value in this reply alone. A message would carry it through a cookie or the session table."""
        context = {**self.admin_site.each_context(request), "title": "Your new key"}
        return TemplateResponse(request, "tenants/new_key.html", {**context, "issued": request.META.pop("issued_key")})

    @admin.action(description="Revoke", permissions=["change"])
    def revoke(self, request: HttpRequest, queryset: QuerySet[ApiKey]) -> None:
        _apply_to_each(request, queryset, services.revoke_key)


@admin.register(AuditEvent)
class AuditEventAdmin(admin.ModelAdmin[AuditEvent]):
    list_display = ["effective_at", "type", "resource_id", "project_name", "actor_id"]
    search_fields = ["resource_id", "actor_id"]
    ordering = ["-id"]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: AuditEvent | None = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: AuditEvent | None = None) -> bool:
        return False
