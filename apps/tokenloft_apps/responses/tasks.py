from collections import defaultdict

from celery import shared_task

from tokenloft_apps import database
from tokenloft_apps.responses import storage
from tokenloft_apps.responses.models import StoredResponse

_ROWS_AT_A_TIME = 200


@shared_task  # type: ignore[untyped-decorator]
def delete_expired_responses() -> None:
    expired = StoredResponse.objects.filter(created_at__lte=storage.oldest_kept(), is_deleted=False)
    # Newest first, so that a conversation which has expired whole is deleted without being rewritten.
    while rows := list(expired.order_by("-created_at").values_list("project_id", "id")[:_ROWS_AT_A_TIME]):
        by_project = defaultdict(list)
        for project_id, response_id in rows:
            by_project[project_id].append(response_id)
        for project_id, response_ids in by_project.items():
            database.queue_write(storage.erase, project_id, response_ids).result()
