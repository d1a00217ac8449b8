"""Runs Celery's schedule inside the server whenever no worker does: with no broker, a dead one, or no worker.

Several replicas may then run one task at once, which every task allows.
"""

import asyncio
import logging
from collections.abc import Coroutine

from django.conf import settings
from django.db import Error, connection
from django.utils.module_loading import import_string

from tokenloft_apps.operations import tasks, workers

logger = logging.getLogger(__name__)


def loops() -> list[Coroutine[None, None, None]]:
    jobs = settings.CELERY_BEAT_SCHEDULE.values()
    return [_keep_running(job["task"], job["schedule"]) for job in jobs if job["task"] != tasks.check_in.name]


async def _keep_running(task_name: str, seconds: float) -> None:
    while True:
        try:
            await asyncio.to_thread(run_unless_a_worker_does, task_name)
        except Error as error:
            logger.warning("The task %s must wait for the database: %s", task_name, error)
        except Exception:
            logger.exception("The task %s failed", task_name)
        await asyncio.sleep(seconds)


def run_unless_a_worker_does(task_name: str) -> None:
    try:
        if not workers.is_alive():
            import_string(task_name)()
    finally:
        connection.close()
