"""The Celery application: `celery --app tokenloft.celery worker --beat`."""

import os

from celery import Celery

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tokenloft.settings")

app = Celery("tokenloft")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()
