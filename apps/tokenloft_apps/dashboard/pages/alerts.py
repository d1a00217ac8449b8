"""The alerts that were raised."""

from datetime import timedelta
from typing import Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html, format_html_join

from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import ProjectAdminBase, ReadOnly, is_operator
from tokenloft_apps.dashboard.filters import ProjectFilter, day_filters
from tokenloft_apps.usage.models import Alert

LATEST, LATEST_DAYS = 20, 31

_DELIVERY_TONES: dict[str, cells.Tone] = {"sent": "good", "failed": "bad"}


def latest(matching: Q) -> list[str]:
    """For the overview."""
    recent = Alert.objects.filter(matching, created_at__gte=timezone.now() - timedelta(LATEST_DAYS))
    return [cells.two_lines(alert.text, cells.when(alert.created_at)) for alert in recent.order_by("-id")[:LATEST]]


@admin.register(Alert)
class AlertAdmin(ReadOnly, ProjectAdminBase):
    list_display = ["time", "level", "message"]
    list_display_links = None
    list_filter = [ProjectFilter, *day_filters("created_at")]
    ordering = ["-id"]
    view_fields = list_display
    when_empty = "An alert is raised at 80% and at 100% of a key's or project's budget, and at each spend threshold."

    def get_queryset(self, request: HttpRequest) -> QuerySet[Alert]:
        return super().get_queryset(request).prefetch_related("deliveries")

    def columns(self, request: HttpRequest) -> list[Any]:
        """A delivery's error may name the operator's mail server or webhook, so members do not see it."""
        return [*self.list_display, *(["delivery"] if is_operator(request) else [])]

    @admin.display(description="Time (UTC)")
    def time(self, alert: Alert) -> str:
        return cells.when(alert.created_at)

    def level(self, alert: Alert) -> str:
        if alert.spend_alert_id:
            return cells.badge("threshold", "busy")
        return cells.badge(f"{alert.percent}%", "bad" if alert.percent == 100 else "busy")

    @admin.display(description="Alert")
    def message(self, alert: Alert) -> str:
        if not alert.project_id:
            return alert.text
        page = "apikey" if alert.key_id else "project"
        url = reverse(f"admin:tenants_{page}_change", args=[alert.key_id or alert.project_id])
        return format_html('{} <a class="link" href="{}">{}</a>', alert.text, url, "Key" if alert.key_id else "Project")

    def delivery(self, alert: Alert) -> str:
        lines = [
            (cells.badge(str(each), _DELIVERY_TONES.get(each.state, "busy")), "" if each.sent_at else each.error)
            for each in alert.deliveries.all()
        ]
        html = '<div class="status">{}<small class="reason">{}</small></div>'
        return format_html_join("", html, lines) or "Only shown here"
