"""`/v1/organization/models`: adding, loading, pricing and unloading models."""

from decimal import Decimal
from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from tokenloft_apps.paging import PageQuery, list_of, page_by_age
from tokenloft_apps.registry import services
from tokenloft_apps.registry.models import DTYPES, ServedModel
from tokenloft_apps.registry.prices import MAX_PRICE, PRICE_DECIMALS, Prices, dollars_per_million
from tokenloft_apps.schemas import ClosedSchema, Deleted, Schema, UnixTime, constant, texts
from tokenloft_apps.tenants.permissions import request_actor


def _price() -> serializers.DecimalField:
    return serializers.DecimalField(13, PRICE_DECIMALS, min_value=Decimal(0), max_value=MAX_PRICE, required=False)


class PricesObject(ClosedSchema):
    """US dollars a million tokens. Sent whole: a missing price is 0, but `cached_input` follows `input`."""

    input = _price()
    cached_input = _price()
    output = _price()

    def to_representation(self, instance: Prices) -> dict[str, Any]:
        return {name: dollars_per_million(price) for name, price in instance._asdict().items()}


class ModelChange(Schema):
    """A new `source`, `max_model_len`, `dtype` or `chat_template` reloads the model. Null resets the last three."""

    source = serializers.CharField(required=False, max_length=1000, help_text="A hub id, or a folder on the server.")  # type: ignore[assignment]
    aliases = texts(required=False, help_text="Its other names, sent whole.")
    max_model_len = serializers.IntegerField(
        min_value=1, max_value=services.MAX_CONTEXT_LENGTH, required=False, allow_null=True
    )
    dtype = serializers.ChoiceField(DTYPES, required=False, allow_null=True)
    chat_template = serializers.CharField(required=False, allow_null=True, trim_whitespace=False, help_text="Jinja.")
    prices = PricesObject(required=False)
    enabled = serializers.BooleanField(required=False, help_text="False unloads the model, and keeps its settings.")
    reload = serializers.BooleanField(default=False, help_text="Load it anew, also after a failure.")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        return attrs | {name: attrs[name] or "" for name in ("dtype", "chat_template") if name in attrs}


class NamedModelChange(ModelChange):
    name = serializers.CharField(required=False, help_text="By default, the source.")

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if attrs.setdefault("name", attrs.get("source")) is None:
            raise serializers.ValidationError({"source": ["Send a hub id or a folder."]})
        return super().validate(attrs)


class ModelObject(Schema):
    """`status` and the three fields after it are those of the replica that answers."""

    object = constant("organization.model")
    id = serializers.CharField(source="name")
    name = serializers.CharField()
    aliases = texts()
    source = serializers.CharField()  # type: ignore[assignment]
    max_model_len = serializers.IntegerField(allow_null=True)
    dtype = serializers.CharField(allow_null=True)
    chat_template = serializers.CharField(allow_null=True)
    prices = PricesObject()
    enabled = serializers.BooleanField()
    from_flag = serializers.BooleanField(help_text="Served only by processes that are given its flag.")
    created_at = UnixTime()
    status = serializers.CharField(read_only=True, help_text="`loading`, `ready`, `failed` or `disabled`.")
    stage = serializers.CharField(read_only=True, allow_null=True, help_text="Such as `downloading` or `draining`.")
    progress = serializers.FloatField(read_only=True, allow_null=True, help_text="Of the stage, from 0 to 1.")
    reason = serializers.CharField(read_only=True, allow_null=True, help_text="Why it failed.")

    def to_representation(self, instance: ServedModel) -> dict[str, Any]:
        settings = {"dtype": instance.dtype or None, "chat_template": instance.chat_template or None}
        status = services.status_of(instance.name)
        return {**super().to_representation(instance), "aliases": instance.names[1:], **settings, **status}


def _update(request: Request, name: str, change: dict[str, Any]) -> Response:
    model = services.find_model(name)
    services.update_model(request_actor(request), model, **change)
    return Response(ModelObject(model).data)


class ModelsView(APIView):
    @extend_schema(operation_id="models_list", parameters=[PageQuery], responses=list_of(ModelObject))
    def get(self, request: Request) -> Response:
        return page_by_age(ModelObject, ServedModel.objects.all(), PageQuery.read_query(request))

    @extend_schema(request=NamedModelChange, responses=ModelObject)
    def post(self, request: Request) -> Response:
        """With a `source` it adds a model, and answers while that loads. Without one it changes the named model."""
        change = NamedModelChange.read_body(request)
        if "source" not in change:
            return _update(request, change.pop("name"), change)
        del change["reload"]
        return Response(ModelObject(services.add_model(request_actor(request), **change)).data)


@extend_schema(responses=ModelObject)
class ModelView(APIView):
    def get(self, request: Request, name: str) -> Response:
        return Response(ModelObject(services.find_model(name)).data)

    @extend_schema(operation_id="models_update", request=ModelChange)
    def post(self, request: Request, name: str) -> Response:
        return _update(request, name, ModelChange.read_body(request))

    @extend_schema(responses=Deleted)
    def delete(self, request: Request, name: str) -> Response:
        """Unloads the model once its running requests have ended, and forgets its settings."""
        model = services.find_model(name)
        services.remove_model(request_actor(request), model)
        return Response(Deleted({"object": "organization.model.deleted", "id": model.name}).data)
