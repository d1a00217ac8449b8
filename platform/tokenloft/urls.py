"""Django's routes. Those of `tokenloft_apps.inference.routing` go to Channels and never arrive here."""

from collections.abc import Callable

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import include, path
from django.views import defaults
from django.views.generic import RedirectView
from drf_spectacular.views import SpectacularJSONAPIView, SpectacularSwaggerView

from tokenloft.paths import is_api_path
from tokenloft_apps.errors import ApiError
from tokenloft_apps.rest import error_response

urlpatterns = [
    path("", RedirectView.as_view(url="/admin/")),
    path("admin/", admin.site.urls),
    path("openapi.json", SpectacularJSONAPIView.as_view(), name="schema"),
    path("docs", SpectacularSwaggerView.as_view()),
    path("v1/organization/", include("tokenloft_apps.tenants.api.urls")),
    path("v1/organization/", include("tokenloft_apps.registry.api")),
    path("v1/organization/", include("tokenloft_apps.usage.api")),
    path("", include("tokenloft_apps.adapters.urls")),
    path("", include("tokenloft_apps.responses.api")),
    path("", include("tokenloft_apps.batches.urls")),
]


def _error_view(status: int, message: str, page: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
    def view(request: HttpRequest, *args: Exception, **kwargs: Exception) -> HttpResponse:
        if not is_api_path(request.path):
            return page(request, *args, **kwargs)
        return error_response(ApiError(status, message.format(route=f"{request.method} {request.path}")))

    return view


handler400 = _error_view(400, "The request is malformed, or its Host header is not allowed.", defaults.bad_request)
handler403 = _error_view(403, "You may not use {route}.", defaults.permission_denied)
handler404 = _error_view(404, "There is no route {route}.", defaults.page_not_found)
handler500 = _error_view(500, "The server failed while handling {route}.", defaults.server_error)
