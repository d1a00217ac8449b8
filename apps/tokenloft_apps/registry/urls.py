from django.urls import path

from tokenloft_apps.registry import api

urlpatterns = [
    path("v1/organization/models", api.ModelsView.as_view()),
    path("v1/organization/models/<path:name>", api.ModelView.as_view()),
]
