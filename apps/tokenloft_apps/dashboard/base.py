"""What the admin classes share: who sees which rows, and how a service's refusal gets onto the page."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.utils import quote, unquote
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.loader import render_to_string
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from unfold.admin import ModelAdmin

from tokenloft_apps.dashboard import cells
from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants.audit import Actor
from tokenloft_apps.tenants.users import projects_of


def actor_of(request: HttpRequest) -> Actor:
    return Actor.of_user(request.user)


def is_operator(request: HttpRequest) -> bool:
    return bool(getattr(request.user, "is_superuser", False))


def show_refusal(form: forms.BaseForm, refusal: ApiError) -> None:
    form.add_error(refusal.param if refusal.param in form.fields else None, refusal.message)


@dataclass(frozen=True, kw_only=True)
class Command:
    """A button on a row. It leads to a page that says what will happen, and a POST from there does it."""

    label: str
    explanation: str
    run: Callable[[HttpRequest, Any, Any], HttpResponse | str]  # (request, row, form): a page, or a message
    offered: Callable[[HttpRequest, Any], bool] = lambda request, row: True
    form: Callable[..., forms.BaseForm] = forms.Form
    dangerous: bool = False
    in_list: bool = True

    @property
    def slug(self) -> str:
        return self.label.lower().replace(" ", "-")


class AdminBase(ModelAdmin):
    """For operators only. Django's per-model permissions play no part: a user is an operator or a member."""

    commands: list[Command] = []
    view_fields: list[str] = []  # shown in place of the form to one who may not change the row
    when_empty = "There is nothing here yet."
    add_label = "Add"
    actions = None
    show_facets = admin.ShowFacets.NEVER
    list_per_page = 50
    empty_value_display = cells.NONE
    change_list_template = "dashboard/list.html"
    change_form_template = "dashboard/row.html"

    def has_module_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return is_operator(request)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.has_view_permission(request)

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False  # Django would delete the row itself. A command calls the service.

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest) -> bool:
        """Django would filter on any column, and so let a key's digest be guessed letter by letter."""
        offered = [getattr(each, "parameter_name", each) for each in self.get_list_filter(request)]
        return lookup.partition("__")[0] in offered and super().lookup_allowed(lookup, value, request)

    def get_object(self, request: HttpRequest, object_id: str, from_field: str | None = None) -> Any:
        row = super().get_object(request, object_id, from_field) if self.has_view_permission(request) else None
        if row is None:
            raise Http404
        return row

    def get_fieldsets(self, request: HttpRequest, obj: Any = None) -> Any:
        if obj and self.view_fields and not self.has_change_permission(request, obj):
            return [(None, {"fields": self.view_fields})]
        return super().get_fieldsets(request, obj)

    def get_list_display(self, request: HttpRequest) -> list[Any]:
        @admin.display(description="")
        def buttons(row: Any) -> str:
            offered = [each for each in self._buttons(request, row) if each["command"].in_list]
            return render_to_string("dashboard/buttons.html", {"buttons": offered})

        return [*self.columns(request), *([buttons] if any(each.in_list for each in self.commands) else [])]

    def columns(self, request: HttpRequest) -> list[Any]:
        return list(self.list_display)

    def list_links(self, request: HttpRequest) -> dict[str, str]:
        """URLs by label, for buttons above the list."""
        return {}

    def changelist_view(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> Any:
        return super().changelist_view(request, {"list_links": self.list_links(request), **(extra_context or {})})

    def panel(self, request: HttpRequest, row: Any) -> str:
        """HTML to stand above a row's form."""
        return ""

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], **options: Any) -> Any:
        context |= {"show_save_and_continue": False, "show_save_and_add_another": False}
        if options.get("change"):
            context |= {"buttons": self._buttons(request, options["obj"]), "panel": self.panel(request, options["obj"])}
        return super().render_change_form(request, context, **options)

    def changeform_view(self, request: HttpRequest, *args: Any, **options: Any) -> Any:
        """If the service refuses to save, the transaction is undone and the form comes back with the reason."""
        try:
            return super().changeform_view(request, *args, **options)
        except ApiError as refusal:
            request.META["refusal"] = refusal
            return super().changeform_view(request, *args, **options)

    def get_form(self, request: HttpRequest, obj: Any = None, **options: Any) -> Any:
        form = super().get_form(request, obj, **options)
        if refusal := request.META.get("refusal"):
            return type(form.__name__, (form,), {"clean": lambda form: show_refusal(form, refusal)})
        return form

    def save_related(self, request: HttpRequest, form: Any, formsets: Any, change: bool) -> None:
        """`save_model` saves all through the services, so that all is audited."""

    def get_urls(self) -> list[URLPattern]:
        views = [(command.slug, partial(self._command_view, command)) for command in self.commands]
        return [*(self.route(f"<path:object_id>/{slug}/", view, slug) for slug, view in views), *super().get_urls()]

    def route(self, pattern: str, view: Callable[..., Any], name: str) -> URLPattern:
        guarded: Callable[..., HttpResponse] = self.admin_site.admin_view(view)
        return path(pattern, guarded, name=f"{self._url_prefix}_{name}")

    def url(self, name: str, row: Any = None) -> str:
        return reverse(f"admin:{self._url_prefix}_{name}", args=[quote(row.pk)] if row else [])

    def command_page(self, request: HttpRequest, command: Command, row: Any = None) -> HttpResponse:
        form = command.form(request.POST, request.FILES) if request.method == "POST" else command.form()
        if fit := getattr(form, "fit_to", None):
            fit(request, row)
        if form.is_valid():
            try:
                outcome = command.run(request, row, form)
            except ApiError as refusal:
                show_refusal(form, refusal)
            else:
                if isinstance(outcome, HttpResponse):
                    return outcome
                messages.success(request, outcome)
                return redirect(self.url("changelist"))
        title = f"{command.label} “{row}”" if row else command.label
        context = {"title": title, "command": command, "form": form, "back": self.url("changelist")}
        return TemplateResponse(request, "dashboard/command.html", self.admin_site.each_context(request) | context)

    @property
    def _url_prefix(self) -> str:
        return f"{self.opts.app_label}_{self.opts.model_name}"

    def _buttons(self, request: HttpRequest, row: Any) -> list[dict[str, Any]]:
        return [
            {"command": each, "url": self.url(each.slug, row)} for each in self.commands if each.offered(request, row)
        ]

    def _command_view(self, command: Command, request: HttpRequest, object_id: str) -> HttpResponse:
        row = self.get_object(request, unquote(object_id))
        if not command.offered(request, row):
            messages.warning(request, f"“{command.label}” is not possible for “{row}”.")
            return redirect(self.url("changelist"))
        return self.command_page(request, command, row)


class ProjectAdminBase(AdminBase):
    """Open to members too, who find only their projects' rows. Lists, counts and direct URLs all start from here."""

    project_field = "project_id"

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return request.user.is_authenticated

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows: QuerySet[Any] = super().get_queryset(request)
        if is_operator(request):
            return rows
        return rows.filter(**{f"{self.project_field}__in": [project.id for project in projects_of(request.user)]})


class ReadOnly:
    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False
