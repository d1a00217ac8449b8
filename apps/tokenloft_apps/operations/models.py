"""Who is running. Each process rewrites its own row, so nothing here needs a backup."""

from django.db import models
from django.db.models import JSONField


class Replica(models.Model):
    id = models.CharField(primary_key=True, max_length=32)  # the ledger's server id
    address = models.TextField()
    version = models.CharField(max_length=40)
    state = models.CharField(max_length=10)  # loading, ready, draining or failed
    started_at = models.DateTimeField()
    seen_at = models.DateTimeField()
    memory_bytes = models.PositiveBigIntegerField()
    engines = JSONField(default=list)  # see `replicas.engine_figures`
    models = JSONField(default=dict)  # by name: how far each wanted model has come, or why it failed

    def __str__(self) -> str:
        return self.address


class WorkerSighting(models.Model):
    """One row: when a task last made the whole way from Celery's schedule through the broker to a worker."""

    seen_at = models.DateTimeField()

    def __str__(self) -> str:
        return str(self.seen_at)
