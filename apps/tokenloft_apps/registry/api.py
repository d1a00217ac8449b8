"""`/v1/organization/models`: the served models and their prices."""

from decimal import Decimal
from typing import Any

from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from tokenloft_apps.errors import ApiError
from tokenloft_apps.paging import PageQuery, list_of, page_by_age
from tokenloft_apps.registry import services
from tokenloft_apps.registry.models import ServedModel
from tokenloft_apps.registry.prices import MAX_PRICE, PRICE_DECIMALS, Prices, dollars_per_million
from tokenloft_apps.schemas import ClosedSchema, Schema, UnixTime, constant, texts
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
    prices = PricesObject(required=False)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if self.initial_data.get("source") is not None:
            message = "Models cannot be loaded through the API. Give the source to `tokenloft serve --model`."
            raise ApiError(400, message, param="source", code="unsupported_parameter")
        return attrs


class NamedModelChange(ModelChange):
    name = serializers.CharField()


class ModelObject(Schema):
    object = constant("organization.model")
    id = serializers.CharField(source="name")
    name = serializers.CharField()
    aliases = texts()
    source = serializers.CharField()  # type: ignore[assignment]
    status = serializers.SerializerMethodField(help_text="`loading`, `ready`, `failed` or `disabled`.")
    prices = PricesObject()
    created_at = UnixTime()

    def get_status(self, model: ServedModel) -> str:
        return services.status_of(model.name)


def _apply(request: Request, name: str, change: dict[str, Any]) -> Response:
    model = services.find_model(name)
    if "prices" in change:
        services.set_prices(request_actor(request), model, change["prices"])
    return Response(ModelObject(model).data)


class ModelsView(APIView):
    @extend_schema(operation_id="models_list", parameters=[PageQuery], responses=list_of(ModelObject))
    def get(self, request: Request) -> Response:
        return page_by_age(ModelObject, ServedModel.objects.all(), PageQuery.read_query(request))

    @extend_schema(request=NamedModelChange, responses=ModelObject)
    def post(self, request: Request) -> Response:
        change = NamedModelChange.read_body(request)
        return _apply(request, change["name"], change)


@extend_schema(responses=ModelObject)
class ModelView(APIView):
    def get(self, request: Request, name: str) -> Response:
        return Response(ModelObject(services.find_model(name)).data)

    @extend_schema(operation_id="models_update", request=ModelChange)
    def post(self, request: Request, name: str) -> Response:
        return _apply(request, name, ModelChange.read_body(request))


urlpatterns = [path("models", ModelsView.as_view()), path("models/<path:name>", ModelView.as_view())]
