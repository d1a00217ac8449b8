from django.urls import path

from tokenloft_apps.batches.api import batches, files

urlpatterns = [
    path("v1/files", files.FilesView.as_view()),
    path("v1/files/<str:file_id>", files.FileView.as_view()),
    path("v1/files/<str:file_id>/content", files.FileContentView.as_view()),
    path("v1/batches", batches.BatchesView.as_view()),
    path("v1/batches/<str:batch_id>", batches.BatchView.as_view()),
    path("v1/batches/<str:batch_id>/cancel", batches.CancelView.as_view()),
]
