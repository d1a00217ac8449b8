"""The first page: charts, the top consumers, budgets that are nearly spent, and the engines."""

from datetime import UTC, datetime, time
from typing import Any, NamedTuple
from urllib.parse import urlencode

from django import forms
from django.db.models import Q
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone

from tokenloft_apps.dashboard import cells, charts, gauges, live
from tokenloft_apps.dashboard.base import is_operator
from tokenloft_apps.registry import replicas
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.tenants.models import ApiKey, Project
from tokenloft_apps.tenants.users import projects_of
from tokenloft_apps.usage.models import Entry, Rollup
from tokenloft_apps.usage.reports import ceil_to
from tokenloft_apps.usage.rollups import DAY, HOUR, MINUTE

LONGEST_DAYS = 731
TOP = 8
_RANGES = {
    "1h": ("Last hour", HOUR),
    "24h": ("Last 24 hours", DAY),
    "7d": ("Last 7 days", 7 * DAY),
    "30d": ("Last 30 days", 30 * DAY),
    "90d": ("Last 90 days", 90 * DAY),
}
_CHARTS = {
    "tokens": "Tokens",
    "requests": "Requests",
    "cost": "Cost",
    "errors": "Errors",
    "first_token": "Mean time to first token",
    "duration": "Mean duration",
}


class Span(NamedTuple):
    start: int
    end: int
    width: int


class ViewForm(forms.Form):
    range = forms.ChoiceField(choices=[*((key, label) for key, (label, _) in _RANGES.items()), ("days", "Chosen days")])
    first = forms.DateField(label="From", required=False, widget=forms.DateInput({"type": "date"}))
    last = forms.DateField(label="To", required=False, widget=forms.DateInput({"type": "date"}))
    by = forms.ChoiceField(choices=[("project_id", "By project"), ("key_id", "By key"), ("model", "By model")])
    project = forms.ModelChoiceField(Project.objects.none(), required=False, empty_label="All projects")

    def clean(self) -> None:
        first, last = self.cleaned_data.get("first"), self.cleaned_data.get("last")
        is_sound = first and last and 0 <= (last - first).days < LONGEST_DAYS and 1970 <= first.year < 9000
        if self.cleaned_data.get("range") == "days" and not is_sound:
            raise forms.ValidationError("Choose a first day and a last one, at most two years later.")

    def span(self) -> Span:
        """Whole buckets, of which the last may be the present one."""
        chosen = self.cleaned_data
        if chosen["range"] == "days":
            seconds = ((chosen["last"] - chosen["first"]).days + 1) * DAY
            last_second = int(datetime.combine(chosen["last"], time.max, UTC).timestamp())
        else:
            seconds, last_second = _RANGES[chosen["range"]][1], int(timezone.now().timestamp())
        width = MINUTE if seconds <= HOUR else HOUR if seconds <= 3 * DAY else DAY
        end = ceil_to(last_second + 1, width)
        return Span(end - seconds, end, width)


def context_for(request: HttpRequest) -> dict[str, Any]:
    projects, today = projects_of(request.user), timezone.now().date()
    defaults = {"range": "24h", "first": today, "last": today, "by": "project_id" if len(projects) > 1 else "key_id"}
    form = ViewForm(defaults | request.GET.dict())
    project_field: Any = form.fields["project"]
    project_field.queryset = projects
    visible = Q() if is_operator(request) else Q(project_id__in=[project.id for project in projects])

    context: dict[str, Any] = {"title": "Overview", "form": form, "projects": projects}
    if is_operator(request):
        context["engines"] = live.engines(replicas.alive())
    if not (Entry.objects.filter(visible).exists() or Rollup.objects.filter(visible, seconds=DAY).exists()):
        has_key = ApiKey.objects.filter(project__in=projects, revoked_at=None, for_playground=False).exists()
        return context | {
            "first_steps": {"model": get_runtime().models and get_runtime().models[0].name, "has_key": has_key}
        }
    if form.is_valid():
        if project := form.cleaned_data["project"]:
            visible, projects = Q(project_id=project.id), projects.filter(id=project.id)
        context |= _usage(form.span(), visible, form.cleaned_data["by"])
        context["near_budget"] = _near_budget(list(projects.filter(archived_at=None)))
    return context


def _usage(span: Span, matching: Q, column: str) -> dict[str, Any]:
    groups = charts.groups_of(*span, matching, column)
    total = sum((group.total for group in groups), charts.Sums())
    totals = [f"{total.tokens:,}", f"{total.requests:,}", cells.money(total.cost), f"{total.errors:,}"]
    totals += map(cells.duration, [total.mean_first_token_ms, total.mean_duration_ms])
    top = [
        {
            "name": group.name,
            "url": f"{reverse('admin:usage_entry_changelist')}?{urlencode({column: group.id})}",
            "tokens": cells.meter(group.total.tokens, total.tokens or 1, f"{group.total.tokens:,}"),
            "requests": f"{group.total.requests:,}",
            "cost": cells.money(group.total.cost),
        }
        for group in groups[:TOP]
    ]
    cards = list(zip(_CHARTS, _CHARTS.values(), totals, strict=True))
    return {"cards": cards, "chart_data": charts.chart_data(*span, groups), "top": top}


def _near_budget(projects: list[Project]) -> list[dict[str, str]]:
    budgeted = ~Q(tokens_per_day=None, tokens_per_month=None, spend_limit_cents=None)
    keys = ApiKey.objects.filter(budgeted, project__in=projects, revoked_at=None).select_related("project")
    found = gauges.budget_gauges([*projects, *(key for key in keys if key.state == "active")])
    near = sorted((each for each in found if each.share >= gauges.NEARLY_SPENT), key=lambda each: -each.share)
    return [
        {
            "name": f"{each.owner.project}: {each.owner}" if isinstance(each.owner, ApiKey) else each.owner.name,
            "url": reverse(f"admin:tenants_{each.owner._meta.model_name}_change", args=[each.owner.id]),
            "bar": each.bar(),
        }
        for each in near[:TOP]
    ]
