import json
from typing import Any

from django.contrib import admin
from django.http import HttpRequest
from django.utils.html import format_html

from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import AdminBase, ReadOnly
from tokenloft_apps.dashboard.filters import Choices, ColumnFilter, ProjectFilter, day_filters
from tokenloft_apps.tenants.models import AuditEvent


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

    @admin.display(description="Time (UTC)")
    def time(self, event: AuditEvent) -> str:
        return cells.when(event.effective_at, "%Y-%m-%d %H:%M:%S")

    def event(self, event: AuditEvent) -> str:
        return event.type

    def subject(self, event: AuditEvent) -> str:
        name = event.details.get("data", {}).get("name")
        return cells.two_lines(name, event.resource_id) if name else event.resource_id

    def project(self, event: AuditEvent) -> str:
        return event.project_name or cells.NONE

    def actor(self, event: AuditEvent) -> str:
        return event.actor_id

    @admin.display(description="Details")
    def particulars(self, event: AuditEvent) -> str:
        return format_html('<pre class="code">{}</pre>', json.dumps(event.details, indent=2, ensure_ascii=False))
