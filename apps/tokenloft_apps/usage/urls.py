from django.urls import path

from tokenloft_apps.usage import api

urlpatterns = [
    path("v1/organization/usage/completions", api.UsageView.as_view()),
    path("v1/organization/usage/embeddings", api.UsageView.as_view(kind="embeddings")),
    path("v1/organization/usage/export", api.ExportView.as_view()),
    path("v1/organization/costs", api.CostsView.as_view()),
]
