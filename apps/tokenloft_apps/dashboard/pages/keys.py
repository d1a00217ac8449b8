from collections.abc import Sequence
from datetime import datetime
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db.models import F, QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.template.response import TemplateResponse
from django.urls import URLPattern
from django.utils import timezone
from unfold import widgets

from tokenloft_apps.dashboard import cells, gauges, snippets
from tokenloft_apps.dashboard.base import Command, ProjectAdminBase, actor_of, is_operator
from tokenloft_apps.dashboard.fields import LIMITS_FIELDSET, LimitsForm, Names, Text, changes_in
from tokenloft_apps.dashboard.filters import ProjectFilter
from tokenloft_apps.tenants import services
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.tenants.caller import SCOPES
from tokenloft_apps.tenants.models import ApiKey
from tokenloft_apps.tenants.users import projects_of


class KeyForm(LimitsForm):
    scopes = forms.MultipleChoiceField(
        label="May be used for",
        choices=[(scope, scope) for scope in SCOPES],
        widget=widgets.UnfoldAdminCheckboxSelectMultipleWidget,
        initial=list(SCOPES),
    )
    allowed_models = Names(
        label="Only these models", required=False, help_text="With commas between. Empty: all that its project may use."
    )
    expires_at = forms.DateTimeField(
        label="Expires, in UTC",
        required=False,
        widget=forms.DateTimeInput({"type": "datetime-local", "class": "control"}, "%Y-%m-%dT%H:%M:%S"),
    )

    def clean_allowed_models(self) -> list[str] | None:
        return self.cleaned_data["allowed_models"] or None

    def clean_expires_at(self) -> datetime | None:
        moment: datetime | None = self.cleaned_data["expires_at"]
        if moment and moment <= timezone.now():
            raise forms.ValidationError("This time has passed. To stop a key now, revoke it.")
        return moment


class RotationForm(forms.Form):
    grace_seconds = forms.TypedChoiceField(
        label="The old value stops working",
        choices=[(0, "Now"), (3600, "In an hour"), (86400, "In a day"), (7 * 86400, "In a week")],
        coerce=int,
        widget=widgets.UnfoldAdminSelectWidget,
    )


class AdminKeyForm(forms.Form):
    name = Text(max_length=200)


def _reveal(request: HttpRequest, issued: services.IssuedKey) -> HttpResponse:
    """Shows the value in this reply alone. A message would carry it through a cookie or the session table."""
    snippet = snippets.first_call(request, caller_of(issued.key), issued.value)
    context = {"title": f"The key “{issued.key}”", "issued": issued, "snippet": snippet}
    return TemplateResponse(request, "dashboard/new_key.html", admin.site.each_context(request) | context)


def _revoke(request: HttpRequest, key: ApiKey, form: forms.Form) -> str:
    services.revoke_key(actor_of(request), key)
    return f"The key “{key}” is revoked."


def _rotate(request: HttpRequest, key: ApiKey, form: RotationForm) -> HttpResponse:
    return _reveal(request, services.rotate_key(actor_of(request), key, **form.cleaned_data))


_ADD_ADMIN_KEY = Command(
    label="Add admin key",
    explanation="An admin key manages every project, key and model through the API. It cannot run inference.",
    run=lambda request, _, form: _reveal(request, services.create_key(actor_of(request), None, **form.cleaned_data)),
    form=AdminKeyForm,
)


@admin.register(ApiKey)
class KeyAdmin(ProjectAdminBase):
    form = KeyForm
    list_display = ["key", "owner", "status", "fullest_limit", "last_used"]
    list_filter = [ProjectFilter]
    list_select_related = ["project"]
    search_fields = ["name", "id", "prefix"]
    ordering = [F("revoked_at").desc(nulls_first=True), "-created_at"]
    fieldsets = [(None, {"fields": ["name", "project", "scopes", "allowed_models", "expires_at"]}), LIMITS_FIELDSET]
    view_fields = ["key", "id", "owner", "status", "last_used"]
    add_label = "Add key"
    when_empty = "A key lets a program call the API at its project's cost."
    commands = [
        Command(
            label="Rotate",
            explanation="The key gets a new value, and keeps its limits and its history.",
            run=_rotate,
            offered=lambda request, key: key.state == "active" and not key.from_flag,
            form=RotationForm,
        ),
        Command(
            label="Revoke",
            explanation="New requests with this key are refused within a second. This cannot be undone.",
            run=_revoke,
            offered=lambda request, key: key.state == "active",
            dangerous=True,
        ),
    ]

    def has_change_permission(self, request: HttpRequest, obj: ApiKey | None = None) -> bool:
        editable = obj is None or (obj.state == "active" and obj.project is not None)
        return editable and super().has_change_permission(request, obj)

    def get_queryset(self, request: HttpRequest) -> QuerySet[ApiKey]:
        return super().get_queryset(request).filter(for_playground=False)

    def get_readonly_fields(self, request: HttpRequest, obj: ApiKey | None = None) -> Sequence[str]:
        return ["project"] if obj else []

    def formfield_for_foreignkey(self, db_field: Any, request: HttpRequest, **options: Any) -> forms.Field:
        """Required, because a key with no project is an admin key."""
        projects = projects_of(request.user).filter(archived_at=None)
        only = projects[0] if len(projects) == 1 else None
        return forms.ModelChoiceField(projects, initial=only, empty_label="", widget=widgets.UnfoldAdminSelectWidget)

    def save_model(self, request: HttpRequest, obj: ApiKey, form: forms.BaseForm, change: bool) -> None:
        if not change:
            fields = {name: value for name, value in form.cleaned_data.items() if value is not None}
            request.META["issued_key"] = services.create_key(actor_of(request), id=obj.id, **fields)
        elif form.has_changed():  # `obj` holds the form's values already, and the service judges what is stored
            services.update_key(actor_of(request), ApiKey.objects.get(id=obj.id), **changes_in(form))

    def response_add(self, request: HttpRequest, obj: ApiKey, post_url_continue: str | None = None) -> HttpResponse:
        return _reveal(request, request.META.pop("issued_key"))

    def get_urls(self) -> list[URLPattern]:
        return [self.route("add-admin-key/", self._add_admin_key, "add_admin_key"), *super().get_urls()]

    def list_links(self, request: HttpRequest) -> dict[str, str]:
        return {_ADD_ADMIN_KEY.label: self.url("add_admin_key")} if is_operator(request) else {}

    def panel(self, request: HttpRequest, row: ApiKey) -> str:
        if row.project is None:
            return ""
        groups = {"This key's limits": gauges.gauges_of(row), "Its project's limits": gauges.gauges_of(row.project)}
        return render_to_string("dashboard/gauges.html", {"groups": groups, "usage": f"key_id={row.id}"})

    @admin.display(ordering="name")
    def key(self, key: ApiKey) -> str:
        return cells.two_lines(key.name, "given by flag" if key.from_flag else key.redacted_value)

    @admin.display(description="Project", ordering="project__name")
    def owner(self, key: ApiKey) -> str:
        return key.project.name if key.project else cells.badge("admin key", "busy")

    def status(self, key: ApiKey) -> str:
        return cells.badge(key.state, "good" if key.state == "active" else "idle")

    def fullest_limit(self, key: ApiKey) -> str:
        return gauges.fullest_bar(key) if key.project and key.state == "active" else cells.NONE

    @admin.display(ordering="last_used_at")
    def last_used(self, key: ApiKey) -> str:
        return cells.when(key.last_used_at)

    def _add_admin_key(self, request: HttpRequest) -> HttpResponse:
        if not is_operator(request):
            raise PermissionDenied
        return self.command_page(request, _ADD_ADMIN_KEY)
