from django.urls import include, path

from tokenloft_apps.usage.api import billing, reports, requests, spend_alerts

_ROUTES = [
    path("usage/completions", reports.UsageView.as_view()),
    path("usage/embeddings", reports.UsageView.as_view(kind="embeddings")),
    path("usage/export", reports.ExportView.as_view()),
    path("costs", reports.CostsView.as_view()),
    path("billing", billing.BillView.as_view()),
    path("billing/export", billing.BillExportView.as_view()),
    path("requests/<str:identifier>", requests.RequestView.as_view()),
    path("spend_alerts", spend_alerts.SpendAlertsView.as_view()),
    path("spend_alerts/<str:alert_id>", spend_alerts.SpendAlertView.as_view()),
    path("projects/<str:project_id>/spend_alerts", spend_alerts.ProjectSpendAlertsView.as_view()),
    path("projects/<str:project_id>/spend_alerts/<str:alert_id>", spend_alerts.ProjectSpendAlertView.as_view()),
]

urlpatterns = [path("v1/organization/", include(_ROUTES))]
