from django.db import models


class WorkerSighting(models.Model):
    """One row: when a worker last received a task that Celery's schedule had sent through the broker."""

    seen_at = models.DateTimeField()

    def __str__(self) -> str:
        return str(self.seen_at)
