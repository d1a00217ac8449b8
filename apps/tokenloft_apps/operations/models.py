from django.db import models


class WorkerSighting(models.Model):
    """One row: when a task last made the whole way from Celery's schedule through the broker to a worker."""

    seen_at = models.DateTimeField()

    def __str__(self) -> str:
        return str(self.seen_at)
