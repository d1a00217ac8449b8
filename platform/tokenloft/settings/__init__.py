"""All settings, one module for each topic. What differs between installs comes from the environment."""

from typing import Any

from tokenloft.settings.adapters import *
from tokenloft.settings.alerts import *
from tokenloft.settings.batches import *
from tokenloft.settings.core import *
from tokenloft.settings.finetuning import *
from tokenloft.settings.limits import *
from tokenloft.settings.logins import *

_schedules: list[dict[str, dict[str, Any]]] = [
    ALERTS_SCHEDULE,
    BATCHES_SCHEDULE,
    CORE_SCHEDULE,
    LIMITS_SCHEDULE,
]
# While no worker runs this schedule, `tokenloft_apps.operations.schedule` runs it inside each server.
# A task expires when the next one is sent, so no backlog builds up.
CELERY_BEAT_SCHEDULE: dict[str, dict[str, Any]] = {
    name: job | {"options": {"expires": job["schedule"]}} for schedule in _schedules for name, job in schedule.items()
}
