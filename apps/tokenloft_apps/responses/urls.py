from django.urls import path

from tokenloft_apps.responses import api

urlpatterns = [
    path("v1/responses/<str:response_id>", api.ResponseView.as_view()),
    path("v1/responses/<str:response_id>/input_items", api.InputItemsView.as_view()),
]
