from collections.abc import Sequence
from functools import partial
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest
from django.template.loader import render_to_string
from django.utils.html import format_html
from unfold import widgets

from tokenloft_apps.dashboard import cells, live
from tokenloft_apps.dashboard.base import AdminBase, Command, actor_of
from tokenloft_apps.dashboard.fields import Dollars, MultilineText, Names, Text
from tokenloft_apps.dashboard.forms import RowForm, changes_in
from tokenloft_apps.registry import services
from tokenloft_apps.registry.models import DTYPES, PRICE_COLUMNS, ServedModel
from tokenloft_apps.registry.prices import MAX_PRICE, PRICE_DECIMALS, Prices, dollars_per_million
from tokenloft_apps.registry.runtime import get_runtime
from tokenloft_apps.tenants.models import ApiKey, Project
from tokenloft_apps.usage.models import Entry, Rollup
from tokenloft_apps.usage.rollups import DAY

_price = partial(Dollars, PRICE_DECIMALS, MAX_PRICE)


class ModelForm(RowForm):
    source = Text(max_length=1000, help_text="A hub id, such as Qwen/Qwen3-0.6B, or a folder on the server.")
    name = Text(required=False, help_text="What requests and the ledger call it. By default, the source.")
    aliases = Names(label="Other names", required=False, help_text="With commas between.")
    max_model_len = forms.IntegerField(
        label="Context length",
        required=False,
        min_value=1,
        max_value=services.MAX_CONTEXT_LENGTH,
        widget=widgets.UnfoldAdminIntegerFieldWidget,
        help_text="A cap, in tokens. Empty: the model's own.",
    )
    dtype = forms.ChoiceField(
        required=False,
        choices=[("", "The server's default"), *zip(DTYPES, DTYPES, strict=True)],
        widget=widgets.UnfoldAdminSelectWidget,
    )
    chat_template = MultilineText(
        required=False,
        strip=False,
        widget=widgets.UnfoldAdminTextareaWidget({"rows": 5, "class": "code"}),
        help_text="Jinja text. Empty: the model's own.",
    )
    input_price = _price(label="Input")
    cached_input_price = _price(label="Cached input", help_text="Empty: the same as input.")
    output_price = _price(label="Output")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if self.instance.cached_input_price == self.instance.input_price:
            self.initial["cached_input_price"] = None

    def _post_clean(self) -> None:
        """The service fills the row and checks it."""


def _update(request: HttpRequest, model: ServedModel, form: forms.Form, *, news: str, **changes: Any) -> str:
    services.update_model(actor_of(request), model, **changes)
    return f"The model “{model}” is {news}."


def _remove(request: HttpRequest, model: ServedModel, form: forms.Form) -> str:
    services.remove_model(actor_of(request), model)
    return f"The model “{model}” is deleted."


def _as_columns(form: forms.BaseForm, values: dict[str, Any]) -> dict[str, Any]:
    """What the services take. They replace all of a model's prices together."""
    if [values.pop(column) for column in PRICE_COLUMNS if column in values]:
        prices = zip(Prices._fields, map(form.cleaned_data.get, PRICE_COLUMNS), strict=True)
        values["prices"] = {part: dollars_per_million(price) for part, price in prices if price is not None}
    return values


def _was_used(model: ServedModel) -> bool:
    """Whether it has answered a request, or a project's or key's list of models names it."""
    ledger = Rollup.objects.filter(seconds=DAY), Entry.objects.filter(rolled_up=False)
    lists = Project.objects.values_list("model_ids", flat=True), ApiKey.objects.values_list("allowed_models", flat=True)
    is_listed = any(model.name in (names or ()) for column in lists for names in column)
    return is_listed or any(rows.filter(model=model.name).exists() for rows in ledger)


def _is_wanted_here(request: HttpRequest, model: ServedModel) -> bool:
    return model.enabled and not services.is_left_over(model)


@admin.register(ServedModel)
class ModelAdmin(AdminBase):
    form = ModelForm
    list_display = ["model_and_source", "status", "prices"]
    search_fields = ["name", "source"]
    ordering = ["created_at"]
    fieldsets = [
        (None, {"fields": ["source", "name", "aliases"]}),
        (
            "Loading",
            {
                "fields": ["max_model_len", "dtype", "chat_template"],
                "description": "A change here, or of the source, reloads the model.",
            },
        ),
        ("Prices, in USD a million tokens", {"fields": PRICE_COLUMNS}),
    ]
    add_label = "Add model"
    when_empty = "Add a model by its hub id or its folder. It loads while the server runs."
    commands = [
        Command(
            label="Load",
            explanation="Every replica loads the model, now and at each start.",
            run=partial(_update, news="loading", enabled=True),
            offered=lambda request, model: not _is_wanted_here(request, model),
        ),
        Command(
            label="Reload",
            explanation="Every replica reads the model's files again. If there is memory for both, the present copy "
            "serves until the new one is ready.",
            run=partial(_update, news="reloading", reload=True),
            offered=_is_wanted_here,
        ),
        Command(
            label="Unload",
            explanation="New requests for it and its adapters get 404. Running ones finish, and then its memory is "
            "returned. Its settings are kept.",
            run=partial(_update, news="unloading", enabled=False),
            offered=_is_wanted_here,
        ),
        Command(
            label="Delete",
            explanation="The model is unloaded, and its settings and prices are forgotten. Its files, its adapters "
            "and its usage stay. One that is given by a flag comes back at the next start.",
            run=_remove,
            dangerous=True,
            in_list=False,
        ),
    ]

    def get_readonly_fields(self, request: HttpRequest, obj: ServedModel | None = None) -> Sequence[str]:
        return [] if obj is None else ["name", "source"] if obj.name in get_runtime().flag_models else ["name"]

    def save_model(self, request: HttpRequest, obj: ServedModel, form: forms.BaseForm, change: bool) -> None:
        actor, changes = actor_of(request), _as_columns(form, changes_in(form))
        name_was_source = change and "source" in changes and obj.name == obj.source
        if not change:
            obj.name = changes.pop("name", changes["source"])
            services.add_model(actor, obj.name, **changes)
        elif name_was_source and not _was_used(obj):  # a mistyped source must not live on as the name
            services.remove_model(actor, obj)
            obj.name = changes["source"]
            fields = _as_columns(form, {name: value for name, value in form.cleaned_data.items() if value is not None})
            services.add_model(actor, obj.name, enabled=obj.enabled, **fields)
        elif changes:
            services.update_model(actor, obj, **changes)
            if name_was_source:
                messages.warning(request, f"It keeps the name “{obj}”, which is in use. You can add other names.")

    def panel(self, request: HttpRequest, row: ServedModel) -> str:
        return render_to_string("dashboard/model_panel.html", {"status": self.status(row), "model": row})

    @admin.display(description="Model", ordering="name")
    def model_and_source(self, model: ServedModel) -> str:
        notes = [] if model.source == model.name else [model.source]
        notes += [f"also {', '.join(model.names[1:])}"] if model.names[1:] else []
        notes += ["given by flag"] if model.from_flag else []
        return cells.two_lines(model.name, " · ".join(notes))

    def status(self, model: ServedModel) -> str:
        return format_html('<div data-live="model:{}">{}</div>', model.name, live.model_status(model.name))

    @admin.display(description="USD / 1M tokens")
    def prices(self, model: ServedModel) -> str:
        if not any(model.prices):
            return "Free"
        sent, cached, made = (f"{dollars_per_million(price).normalize():f}" for price in model.prices)
        return cells.two_lines(f"{sent} in, {made} out", f"{cached} cached")
