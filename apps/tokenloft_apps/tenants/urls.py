from django.urls import include, path

urlpatterns = [path("v1/organization/", include("tokenloft_apps.tenants.api.urls"))]
