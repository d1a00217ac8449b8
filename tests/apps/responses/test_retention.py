from datetime import timedelta

from django.utils import timezone

from tokenloft_apps.responses import storage, tasks
from tokenloft_apps.responses.models import StoredResponse


def test_a_response_is_gone_after_its_days_even_before_the_sweep(project, settings):
    settings.RESPONSE_RETENTION_DAYS = 2
    old, young = (f"resp_{digit * 32}" for digit in "01")
    for response_id, hours in ((old, 49), (young, 47)):
        storage.save(project.id, {"id": response_id}, [])
        StoredResponse.objects.filter(id=response_id).update(created_at=timezone.now() - timedelta(hours=hours))
    assert (storage.find(project.id, old), storage.find(project.id, young)) == (None, ({"id": young}, []))
    tasks.delete_expired_responses()
    assert [row.id for row in StoredResponse.objects.all()] == [young]
