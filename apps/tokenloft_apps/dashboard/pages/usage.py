"""The ledger. No page counts its rows or sorts them by anything but time, so its size hardly matters."""

from typing import Any, get_args

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import BadRequest
from django.db.models import OuterRef, QuerySet, Subquery
from django.http import HttpRequest, StreamingHttpResponse
from django.urls import URLPattern
from unfold.paginator import InfinitePaginator

from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import ProjectAdminBase, ReadOnly
from tokenloft_apps.dashboard.filters import Choices, ColumnFilter, ProjectFilter, day_filters
from tokenloft_apps.dashboard.labels import key_labels
from tokenloft_apps.tenants.models import ApiKey
from tokenloft_apps.tenants.users import projects_of
from tokenloft_apps.usage import export
from tokenloft_apps.usage.ledger import Outcome
from tokenloft_apps.usage.models import IS_CLOSED, Entry, Rollup
from tokenloft_apps.usage.rollups import DAY

_TONES: dict[str, cells.Tone] = {"": "busy", "completed": "good", "cancelled": "idle"}


class KeyFilter(ColumnFilter):
    title, parameter_name = "key", "key_id"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return key_labels(request, request.GET.get("project_id")).items()


class ModelFilter(ColumnFilter):
    title, parameter_name = "model", "model"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        """From the sums by day, and the few entries that are not yet in them. DISTINCT would read all entries."""
        own, columns = set(projects_of(request.user).values_list("id", flat=True)), ("project_id", self.parameter_name)
        summed = Rollup.objects.filter(seconds=DAY).values_list(*columns).distinct()
        latest = Entry.objects.filter(rolled_up=False).order_by("-started_at").values_list(*columns)[:1000]
        return sorted({(name, name) for project_id, name in (*summed, *latest) if name and project_id in own})


class AdapterFilter(ModelFilter):
    title, parameter_name = "adapter", "adapter"

    def has_output(self) -> bool:
        return bool(self.lookup_choices or self.value())


class OutcomeFilter(ColumnFilter):
    title, parameter_name = "outcome", "outcome"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return [(outcome, outcome) for outcome in get_args(Outcome)]


@admin.register(Entry)
class UsageAdmin(ReadOnly, ProjectAdminBase):
    list_display = ["time", "who", "what", "result", "tokens_in", "tokens_out", "price", "latency"]
    list_filter = [ProjectFilter, KeyFilter, ModelFilter, AdapterFilter, OutcomeFilter, *day_filters("started_at")]
    search_fields = ["request_id__exact"]
    search_help_text = "Request id"
    ordering = ["-started_at", "-id"]
    sortable_by: list[str] = []
    paginator = InfinitePaginator
    show_full_result_count = False
    view_fields = ["request_id", "time", "kind", *list_display[1:]]
    when_empty = "Every request gets a line here: who sent it, its tokens and its cost, but none of its text."

    def get_queryset(self, request: HttpRequest) -> QuerySet[Entry]:
        key = Subquery(ApiKey.objects.filter(id=OuterRef("key_id")).values("name"))
        rows: QuerySet[Entry] = super().get_queryset(request).annotate(key_name=key)
        return rows

    def get_search_results(self, request: HttpRequest, queryset: QuerySet[Any], search_term: str) -> tuple[Any, bool]:
        return queryset.filter(request_id=search_term.strip()) if search_term.strip() else queryset, False

    def get_urls(self) -> list[URLPattern]:
        return [self.route("export/", self._export, "export"), *super().get_urls()]

    def list_links(self, request: HttpRequest) -> dict[str, str]:
        return {"Export CSV": f"{self.url('export')}?{request.GET.urlencode()}"}

    @admin.display(description="Time (UTC)")
    def time(self, entry: Entry) -> str:
        return cells.when(entry.started_at, "%Y-%m-%d %H:%M:%S")

    @admin.display(description="Key")
    def who(self, entry: Any) -> str:
        return cells.two_lines(entry.key_name or entry.key_id, entry.project_label or entry.project_id)

    @admin.display(description="Model")
    def what(self, entry: Entry) -> str:
        return cells.two_lines(entry.adapter or entry.model, f"on {entry.model}" if entry.adapter else "")

    @admin.display(description="Outcome")
    def result(self, entry: Entry) -> str:
        return cells.badge(entry.outcome or "running", _TONES.get(entry.outcome, "bad"))

    def tokens_in(self, entry: Entry) -> str:
        cached = f"{entry.cached_tokens:,} cached" if entry.cached_tokens else ""
        return cells.two_lines(f"{entry.prompt_tokens:,}", cached)

    def tokens_out(self, entry: Entry) -> str:
        return f"{entry.generated_tokens:,}"

    @admin.display(description="Cost")
    def price(self, entry: Entry) -> str:
        return cells.money(entry.cost)

    @admin.display(description="Duration")
    def latency(self, entry: Entry) -> str:
        first = "" if entry.first_token_ms is None else f"first token {cells.duration(entry.first_token_ms)}"
        return cells.two_lines(cells.duration(entry.duration_ms), first)

    def _export(self, request: HttpRequest) -> StreamingHttpResponse:
        """All the finished requests that the list's filters select."""
        try:
            listing = self.get_changelist_instance(request)
        except IncorrectLookupParameters:
            raise BadRequest("A filter is malformed.") from None
        if listing.problems:
            raise BadRequest(listing.problems[0])
        entries = listing.queryset.filter(IS_CLOSED)
        headers = {"content-disposition": 'attachment; filename="usage.csv"'}
        return StreamingHttpResponse(export.csv_chunks(entries), "text/csv; charset=utf-8", headers=headers)
