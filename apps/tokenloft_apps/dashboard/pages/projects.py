from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count, F, Q, QuerySet
from django.http import HttpRequest
from django.template.loader import render_to_string
from unfold import widgets

from tokenloft_apps.dashboard import cells, gauges
from tokenloft_apps.dashboard.base import Command, ProjectAdminBase, actor_of, is_operator
from tokenloft_apps.dashboard.fields import LIMITS_FIELDSET, LimitsForm, Names, changes_in
from tokenloft_apps.tenants import services, users
from tokenloft_apps.tenants.models import DEFAULT_PROJECT_ID, Project


class ProjectForm(LimitsForm):
    model_mode = forms.ChoiceField(
        label="May use",
        choices=[("deny_list", "Every model but those below"), ("allow_list", "Only the models below")],
        widget=widgets.UnfoldAdminSelectWidget,
    )
    model_ids = Names(label="Models", required=False, help_text="Names of models or adapters, with commas between.")


def _archive(request: HttpRequest, project: Project, form: forms.Form) -> str:
    services.archive_project(actor_of(request), project)
    return f"The project “{project}” is archived."


@admin.register(Project)
class ProjectAdmin(ProjectAdminBase):
    project_field = "id"
    form = ProjectForm
    list_display = ["name", "state", "people", "active_keys", "weight", "fullest_limit"]
    search_fields = ["name", "id"]
    ordering = [F("archived_at").asc(nulls_first=True), "name"]
    autocomplete_fields = ["members"]
    fieldsets = [
        (None, {"fields": ["name", "members", "weight"]}),
        LIMITS_FIELDSET,
        ("Models", {"fields": ["model_mode", "model_ids"]}),
    ]
    view_fields = ["name", "id", "state", "people", "weight"]
    add_label = "Add project"
    when_empty = "You are in no project yet. An operator can add you to one."
    commands = [
        Command(
            label="Archive",
            explanation="All its keys stop working, for good. Its usage stays in the ledger.",
            run=_archive,
            offered=lambda request, row: is_operator(request) and not row.archived_at and row.id != DEFAULT_PROJECT_ID,
            dangerous=True,
            in_list=False,
        )
    ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return is_operator(request)

    def has_change_permission(self, request: HttpRequest, obj: Project | None = None) -> bool:
        return is_operator(request) and not (obj and obj.archived_at)

    def get_queryset(self, request: HttpRequest) -> QuerySet[Project]:
        unrevoked = Count("keys", filter=Q(keys__revoked_at=None, keys__for_playground=False))
        rows: QuerySet[Project] = super().get_queryset(request).annotate(key_count=unrevoked)
        return rows.prefetch_related("members")

    def save_model(self, request: HttpRequest, obj: Project, form: forms.BaseForm, change: bool) -> None:
        actor, changes = actor_of(request), changes_in(form)
        changes.pop("members", None)
        if not change:
            obj = services.create_project(actor, id=obj.id, **changes)
        elif changes:
            services.update_project(actor, obj, **changes)
        members = set(form.cleaned_data["members"])
        for user in members ^ set(obj.members.all()):
            users.set_membership(actor, obj, user, user in members)

    def panel(self, request: HttpRequest, row: Project) -> str:
        groups = {"Use of its limits": gauges.gauges_of(row)}
        return render_to_string("dashboard/gauges.html", {"groups": groups, "usage": f"project_id={row.id}"})

    @admin.display(description="Status")
    def state(self, project: Project) -> str:
        return cells.badge(project.status, "idle" if project.archived_at else "good")

    @admin.display(description="Members")
    def people(self, project: Project) -> str:
        return ", ".join(sorted(user.username for user in project.members.all())) or cells.NONE

    @admin.display(description="Keys", ordering="key_count")
    def active_keys(self, project: Any) -> int:
        return int(project.key_count)

    def fullest_limit(self, project: Project) -> str:
        return cells.NONE if project.archived_at else gauges.fullest_bar(project)
