"""Limits on the wire, for keys and projects alike."""

from typing import Any

from django.conf import settings
from django.utils.module_loading import import_string
from rest_framework import serializers

from tokenloft_apps.schemas import ClosedSchema, Schema
from tokenloft_apps.tenants.models import MAX_LIMIT, MAX_SPEND_CENTS, ApiKey, Project


def _limit() -> serializers.IntegerField:
    return serializers.IntegerField(min_value=0, max_value=MAX_LIMIT, allow_null=True, default=None)


class LimitsObject(ClosedSchema):
    """Sent whole: a limit that is left out is removed."""

    requests_per_minute = _limit()
    tokens_per_minute = _limit()
    concurrent_requests = _limit()
    tokens_per_day = _limit()
    tokens_per_month = _limit()

    def to_representation(self, instance: Any) -> dict[str, Any]:
        return {name: limit for name, limit in super().to_representation(instance).items() if limit is not None}


class SpendLimitChange(Schema):
    threshold_amount = serializers.IntegerField(min_value=0, max_value=MAX_SPEND_CENTS, help_text="In US cents.")
    currency = serializers.ChoiceField(["USD"], default="USD")
    interval = serializers.ChoiceField(["month"], default="month")


class Enforcement(Schema):
    status = serializers.CharField(help_text="`enforcing` or `inactive`.")


class SpendLimit(SpendLimitChange):
    enforcement = Enforcement()


def spend_limit_of(owner: ApiKey | Project) -> dict[str, Any] | None:
    if (cents := owner.spend_limit_cents) is None:
        return None
    status = "enforcing" if import_string(settings.SPEND_LIMIT_CHECK)(owner.id, cents) else "inactive"
    return SpendLimit({"threshold_amount": cents, "enforcement": {"status": status}}).data


def refuse_unsupported(data: Any, *names: str) -> None:
    """For options of OpenAI's that promise something, such as where data is kept, which would be false here."""
    for name in names:
        if data.get(name) is not None:
            raise serializers.ValidationError({name: ["This server does not support it."]})
