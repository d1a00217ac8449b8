import json
from typing import Any

from django.contrib import admin
from django.db.models import OuterRef, QuerySet, Subquery
from django.db.models.functions import Coalesce
from django.http import HttpRequest
from django.utils.html import format_html

from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import AdminBase, ReadOnly
from tokenloft_apps.dashboard.filters import Choices, ColumnFilter, ProjectFilter, day_filters
from tokenloft_apps.tenants.models import ApiKey, AuditEvent, Project


class TypeFilter(ColumnFilter):
    title, parameter_name = "event", "type"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return [(name, name) for name in AuditEvent.objects.order_by("type").values_list("type", flat=True).distinct()]


@admin.register(AuditEvent)
class AuditAdmin(ReadOnly, AdminBase):
    list_display = ["time", "event", "subject", "project", "actor"]
    list_filter = [ProjectFilter, TypeFilter, *day_filters("effective_at")]
    search_fields = ["resource_id", "actor_id", "details"]
    ordering = ["-id"]
    view_fields = [*list_display, "particulars"]
    when_empty = "Every change to a project, key, user, model or adapter is recorded here."

    def get_queryset(self, request: HttpRequest) -> QuerySet[AuditEvent]:
        def name_of(model: type[ApiKey | Project], column: str) -> Subquery:
            return Subquery(model.objects.filter(id=OuterRef(column)).values("name"))

        subject = Coalesce(name_of(ApiKey, "resource_id"), name_of(Project, "resource_id"))
        rows: QuerySet[AuditEvent] = super().get_queryset(request)
        return rows.annotate(subject_name=subject, actor_name=name_of(ApiKey, "actor_id"))

    @admin.display(description="Time (UTC)")
    def time(self, event: AuditEvent) -> str:
        return cells.when(event.effective_at, "%Y-%m-%d %H:%M:%S")

    def event(self, event: AuditEvent) -> str:
        return event.type

    def subject(self, event: Any) -> str:
        name = event.subject_name or (event.details.get("data") or event.details.get("changes_requested", {})).get(
            "name"
        )
        return cells.two_lines(name, event.resource_id) if name else event.resource_id

    def project(self, event: AuditEvent) -> str:
        return event.project_name or cells.NONE

    def actor(self, event: Any) -> str:
        return cells.two_lines(event.actor_name, event.actor_id) if event.actor_name else event.actor_id

    @admin.display(description="Details")
    def particulars(self, event: AuditEvent) -> str:
        return format_html('<pre class="code">{}</pre>', json.dumps(event.details, indent=2, ensure_ascii=False))
