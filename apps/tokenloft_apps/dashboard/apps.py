from django.contrib.admin import apps


class AdminConfig(apps.AdminConfig):
    """Stands in for `django.contrib.admin`, so that `admin.site` is the dashboard."""

    default = False
    default_site = "tokenloft_apps.dashboard.site.DashboardSite"
