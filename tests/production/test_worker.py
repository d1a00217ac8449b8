from datetime import timedelta

import psycopg
import pytest
from celery import Celery
from django.core.management import CommandError, call_command
from django.utils import timezone

from tests.e2e.server import eventually
from tests.production.programs import query
from tests.production.replicas import manage, worker
from tokenloft.settings import CELERY_BROKER_TRANSPORT_OPTIONS
from tokenloft_apps.operations import schedule
from tokenloft_apps.operations.models import WorkerSighting
from tokenloft_apps.usage import rollups

ROWS = 3000
FILL_THE_LEDGER = """
from datetime import timedelta
from django.core.management import call_command
from django.utils import timezone
from tokenloft_apps.usage.models import Entry
call_command("migrate", verbosity=0)
now = timezone.now()
Entry.objects.bulk_create(
    Entry(started_at=now - timedelta(seconds=n), project_id=f"p{n % 3}", generated_tokens=n) for n in range(3000)
)
"""


def test_a_killed_worker_and_tasks_delivered_twice_leave_the_same_totals(postgres, redis, tmp_path):
    url = postgres.new_database()
    env = {"DATABASE_URL": url, "REDIS_URL": redis.url(1)}
    assert manage(tmp_path, env, "shell", "--command", FILL_THE_LEDGER).stderr == ""

    # The lock stops the task after it has added rows to the sums, and before it has marked them as added.
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND query LIKE '%SET \"rolled_up\"%'"
    with psycopg.connect(url) as blocker:
        blocker.execute("LOCK usage_entry IN SHARE MODE")
        with worker(tmp_path, env):
            eventually(lambda: query(url, waiting))

    with Celery(broker=redis.url(1), set_as_current=False) as sender:
        sender.conf.broker_transport_options = CELERY_BROKER_TRANSPORT_OPTIONS
        for _ in range(3):
            sender.send_task("tokenloft_apps.usage.tasks.roll_up", task_id="the same")
    with worker(tmp_path, env) as process:
        eventually(lambda: not query(url, "SELECT id FROM usage_entry WHERE NOT rolled_up"))

        with redis.down():
            query(url, "DELETE FROM operations_workersighting RETURNING id")
        eventually(lambda: query(url, "SELECT id FROM operations_workersighting"))
        process.terminate()
        assert process.wait(60) == 0
    assert not list(tmp_path.glob("celerybeat*"))  # its working folder may be read-only
    sums = query(url, "SELECT SUM(requests), SUM(generated_tokens) FROM usage_rollup GROUP BY seconds")
    assert sums == [(ROWS, sum(range(ROWS)))] * 3


@pytest.mark.parametrize(("seconds_ago", "runs"), [(None, 1), (1, 0), (60, 1)])
def test_a_replica_runs_the_schedule_only_while_no_worker_does(
    transactional_db, settings, monkeypatch, seconds_ago, runs
):
    settings.CELERY_BROKER_URL, calls = "redis://127.0.0.1:1", []
    monkeypatch.setattr(rollups, "roll_up_batch", lambda: calls.append(1) or 0)
    if seconds_ago:
        WorkerSighting.objects.create(seen_at=timezone.now() - timedelta(seconds=seconds_ago))
    schedule.run_unless_a_worker_does("tokenloft_apps.usage.tasks.roll_up")
    assert len(calls) == runs


def test_a_worker_says_that_it_needs_redis():
    with pytest.raises(CommandError, match="needs REDIS_URL"):
        call_command("worker")
