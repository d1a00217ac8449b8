"""Whether Celery is doing the scheduled work."""

from datetime import timedelta

from django.conf import settings
from django.utils import timezone

from tokenloft_apps.operations.models import WorkerSighting


def record_sighting() -> None:
    WorkerSighting.objects.update_or_create(id=1, defaults={"seen_at": timezone.now()})


def is_alive() -> bool:
    recently = timezone.now() - timedelta(seconds=settings.LEASE_SECONDS)
    return bool(settings.CELERY_BROKER_URL) and WorkerSighting.objects.filter(seen_at__gt=recently).exists()
