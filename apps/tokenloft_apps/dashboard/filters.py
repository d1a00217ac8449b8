"""Filters for lists. Each offers only what the user may see."""

from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from typing import Any

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import QuerySet
from django.http import HttpRequest

from tokenloft_apps.tenants.users import projects_of

Choices = Iterable[tuple[str, str]]


class ColumnFilter(admin.SimpleListFilter):
    """Keeps the rows in which the column `parameter_name` has the chosen value."""

    def has_output(self) -> bool:
        return len(self.lookup_choices) > 1 or self.value() is not None

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(**{str(self.parameter_name): self.value()}) if self.value() else queryset


class ProjectFilter(ColumnFilter):
    title, parameter_name = "project", "project_id"

    def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
        return projects_of(request.user).values_list("id", "name")


def day_filters(column: str) -> list[type[admin.SimpleListFilter]]:
    """A first and a last UTC day, both included."""

    class FirstDay(admin.SimpleListFilter):
        title, parameter_name, lookup, days_later = "from", "from", "gte", 0
        template = "dashboard/day_filter.html"

        def lookups(self, request: HttpRequest, model_admin: Any) -> Choices:
            return ()

        def has_output(self) -> bool:
            return True

        def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
            if not (text := self.value()):
                return queryset
            try:
                bound = datetime.combine(date.fromisoformat(text), time(), UTC) + timedelta(self.days_later)
            except (ValueError, OverflowError) as error:
                raise IncorrectLookupParameters(error) from None
            return queryset.filter(**{f"{column}__{self.lookup}": bound})

    class LastDay(FirstDay):
        title, parameter_name, lookup, days_later = "to", "to", "lt", 1

    return [FirstDay, LastDay]
