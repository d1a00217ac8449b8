from celery import shared_task

from tokenloft_apps.operations import workers


@shared_task  # type: ignore[untyped-decorator]
def check_in() -> None:
    workers.record_sighting()
