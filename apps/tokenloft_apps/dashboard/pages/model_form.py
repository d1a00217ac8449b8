"""The form that adds or changes a model."""

import json
from functools import partial
from typing import Any

from django import forms
from unfold import widgets

from tokenloft_apps.dashboard.fields import Dollars, Lines, MultilineText, Names, Text
from tokenloft_apps.dashboard.forms import RowForm
from tokenloft_apps.registry import services, validation
from tokenloft_apps.registry.models import DEFAULT_IDLE_SECONDS
from tokenloft_apps.registry.prices import MAX_PRICE, PRICE_DECIMALS, dollars_per_million

_PRICES = {f"{part}_price": part for part in ("input", "cached_input", "output", "training")}
_price = partial(Dollars, PRICE_DECIMALS, MAX_PRICE)

FIELDSETS: Any = [
    (None, {"fields": ["source", "name", "aliases"]}),
    ("Prices, in USD a million tokens", {"fields": list(_PRICES)}),
    ("Where and when it is loaded", {"fields": ["on_demand", "idle_seconds", "replica_groups"]}),
    (
        "Engine",
        {
            "fields": [
                *("revision", "max_model_len", "dtype", "quantization", "model_impl"),
                *("chat_template", "tool_call_parser", "reasoning_parser"),
            ],
            "description": "A change here, or of the source, reloads the model.",
        },
    ),
    ("Sampling and adapters", {"fields": ["sampling_defaults", "stands_in_for", "trainable"]}),
]


def _choice(column: str, unset: str = "The server's default", **options: Any) -> forms.ChoiceField:
    choices = [("", unset), *((value, value) for value in validation.CHOICES[column])]
    return forms.ChoiceField(required=False, choices=choices, widget=widgets.UnfoldAdminSelectWidget, **options)


class _AutoOrJson(Text):
    def prepare_value(self, value: Any) -> Any:
        return json.dumps(value) if isinstance(value, dict) else value

    def to_python(self, value: Any) -> Any:
        if (text := super().to_python(value)) in ("", "auto"):
            return text or None
        try:
            return json.loads(text or "")
        except ValueError:
            raise forms.ValidationError('Write auto, or JSON such as {"temperature": 0.6}.') from None

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool((data or "").strip() != (self.prepare_value(initial) or ""))


class ModelForm(RowForm):
    source = Text(max_length=1000, help_text=validation.SOURCE_HELP)
    name = Text(required=False, help_text="What requests and the ledger call it. By default, the source.")
    aliases = Names(label="Other names", required=False, help_text="With commas between.")

    input_price = _price(label="Input")
    cached_input_price = _price(label="Cached input", help_text="Empty: the same as input.")
    output_price = _price(label="Output")
    training_price = _price(label="Training")

    on_demand = forms.BooleanField(
        label="Load on demand",
        required=False,
        widget=widgets.UnfoldBooleanSwitchWidget,
        help_text="Its first request waits for it to load, and it gives way to other on-demand models.",
    )
    idle_seconds = forms.IntegerField(
        initial=DEFAULT_IDLE_SECONDS,
        required=False,
        help_text="On demand, it is unloaded after so long without a request. Empty: only to make room.",
    )
    replica_groups = Names(required=False, help_text="With commas between. Empty: every replica loads it.")

    revision = Text(required=False, help_text="A commit, tag or branch on the hub.")
    max_model_len = forms.IntegerField(
        label="Context length",
        required=False,
        min_value=1,
        max_value=services.MAX_CONTEXT_LENGTH,
        help_text="A cap, in tokens. Empty: the model's own.",
    )
    dtype = _choice("dtype")
    quantization = _choice("quantization", help_text="At load. A quantized checkpoint needs no setting.")
    model_impl = _choice("model_impl", label="Implementation", help_text="auto prefers Tokenloft's to transformers'.")
    chat_template = MultilineText(
        required=False,
        strip=False,
        widget=widgets.UnfoldAdminTextareaWidget({"rows": 5, "class": "code"}),
        help_text="Jinja text. Empty: the model's own.",
    )
    tool_call_parser = _choice("tool_call_parser", "Read from the chat template", label="Format of tool calls")
    reasoning_parser = _choice("reasoning_parser", "Read from the chat template", label="Format of reasoning")

    sampling_defaults = _AutoOrJson(
        required=False, help_text='auto for those of generation_config.json, or JSON such as {"temperature": 0.6}.'
    )
    stands_in_for = Lines(
        required=False,
        help_text="For a quantized copy: its original's name, source or fingerprint, one to a line. It then serves "
        "that model's adapters too.",
    )
    trainable = forms.NullBooleanField(
        label="Projects may fine-tune it",
        required=False,
        widget=widgets.UnfoldAdminSelectWidget(
            choices=[("", "Only if this install is one machine"), (True, "Yes"), (False, "No")]
        ),
    )

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.initial["stands_in_for"] = self.instance.stands_in_for
        if self.instance.cached_input_price == self.instance.input_price:
            self.initial["cached_input_price"] = None
        if not self.instance.training_price:
            self.initial["training_price"] = None

    def for_services(self, values: dict[str, Any]) -> dict[str, Any]:
        """The services take prices in dollars, and replace all of a model's prices together."""
        if not values.keys() & _PRICES:
            return values
        given = {part: price for column, part in _PRICES.items() if (price := self.cleaned_data[column]) is not None}
        others = {name: value for name, value in values.items() if name not in _PRICES}
        return others | {"prices": {part: dollars_per_million(price) for part, price in given.items()}}

    def _post_clean(self) -> None:
        """The service fills the row and checks it."""
