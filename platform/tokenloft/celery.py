"""The Celery application, which `tokenloft worker` runs."""

import os
from datetime import timedelta
from typing import Any

from celery import Celery, beat, signals

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tokenloft.settings")

app = Celery("tokenloft")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()


@signals.setup_logging.connect  # type: ignore[untyped-decorator]
def _keep_our_logging(**details: Any) -> None:
    """That this signal has a receiver stops Celery from setting up its own."""


class Schedule(beat.Scheduler):  # type: ignore[misc]
    """Keeps no file. Every task is due at the start instead, so that restarts cannot starve an hourly one."""

    def setup_schedule(self) -> None:
        super().setup_schedule()
        for entry in self.schedule.values():
            entry.last_run_at -= timedelta(days=1)
