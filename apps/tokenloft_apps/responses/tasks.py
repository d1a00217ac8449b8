from celery import shared_task

from tokenloft_apps import database
from tokenloft_apps.responses import storage
from tokenloft_apps.responses.models import StoredResponse

_ROWS_AT_A_TIME = 200


@shared_task  # type: ignore[untyped-decorator]
def delete_expired_responses() -> None:
    expired = StoredResponse.objects.filter(created_at__lte=storage.oldest_kept())
    while ids := list(expired.values_list("id", flat=True)[:_ROWS_AT_A_TIME]):
        database.queue_write(StoredResponse.objects.filter(id__in=ids).delete).result()
