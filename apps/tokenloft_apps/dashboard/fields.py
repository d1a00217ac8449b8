"""Form fields that several pages use."""

from dataclasses import fields
from decimal import Decimal
from typing import Any

from django import forms
from django.core.validators import MaxValueValidator
from unfold import widgets

from tokenloft_apps.tenants.caller import Limits
from tokenloft_apps.tenants.models import MAX_LIMIT, MAX_SPEND_CENTS

_COUNTED_LIMITS = [field.name for field in fields(Limits) if field.name != "spend_limit_cents"]
LIMITS_FIELDSET = (
    "Limits",
    {
        "fields": [*_COUNTED_LIMITS, "spend_limit_cents"],
        "description": "A request must pass both its key's limits and its project's. Empty is no limit, and 0 lets "
        "nothing through. Days and months are those of UTC.",
    },
)


def changes_in(form: forms.BaseForm) -> dict[str, Any]:
    return {name: form.cleaned_data[name] for name in form.changed_data}


class Text(forms.CharField):
    widget = widgets.UnfoldAdminTextInputWidget


class Names(forms.CharField):
    """A list, written with commas between."""

    widget = widgets.UnfoldAdminTextInputWidget

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(value) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        return [name.strip() for name in (super().to_python(value) or "").split(",") if name.strip()]

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(self.to_python(data) != (initial or []))


class Dollars(forms.DecimalField):
    """Shown in dollars, and stored as a whole number of their smallest part."""

    widget = widgets.UnfoldAdminDecimalFieldWidget

    def __init__(self, decimals: int, highest: Decimal, **options: Any) -> None:
        super().__init__(min_value=Decimal(0), max_value=highest, decimal_places=decimals, required=False, **options)
        self._decimals = decimals

    def prepare_value(self, value: Any) -> Any:
        return f"{Decimal(value).scaleb(-self._decimals).normalize():f}" if isinstance(value, int) else value

    def clean(self, value: Any) -> int | None:
        amount = super().clean(value)
        return None if amount is None else int(amount.scaleb(self._decimals))

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.to_python(self.prepare_value(initial)), data)


class LimitsForm(forms.ModelForm[Any]):
    spend_limit_cents = Dollars(2, Decimal(MAX_SPEND_CENTS) / 100, label="Spend per month, in USD")

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        for name in self.fields.keys() & _COUNTED_LIMITS:
            self.fields[name].validators.append(MaxValueValidator(MAX_LIMIT))
