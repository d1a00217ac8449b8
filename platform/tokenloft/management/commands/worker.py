"""tokenloft worker"""

from typing import Any

from celery import beat, signals
from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser, call_command

from tokenloft.celery import Schedule, app
from tokenloft_apps import database
from tokenloft_apps.finetuning.tasks import QUEUE as TRAINING
from tokenloft_apps.finetuning.tasks import train_next

DEFAULT = "celery"  # Celery's name for the queue of tasks that name none


class Command(BaseCommand):
    help = "Runs Celery's worker and schedule. Any number may run, and replicas do the work while none does."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--concurrency", type=int, default=4, help="Tasks to run at once. Default: 4.")
        parser.add_argument(
            "--queues",
            "-Q",
            default=DEFAULT,
            help=f"{DEFAULT} for the scheduled tasks, {TRAINING} for fine-tuning, or both with a comma. "
            f"Default: {DEFAULT}.",
        )

    def handle(self, *args: Any, concurrency: int, queues: str, **options: Any) -> None:
        if not settings.CELERY_BROKER_URL:
            raise CommandError("A worker needs REDIS_URL. Without it, `tokenloft serve` runs the schedule itself.")
        if concurrency < 1:
            raise CommandError("--concurrency must be positive.")
        if not (names := {name.strip() for name in queues.split(",")}) <= {DEFAULT, TRAINING}:
            raise CommandError(f"--queues must be {DEFAULT}, {TRAINING} or {DEFAULT},{TRAINING}.")
        call_command("migrate", verbosity=0, interactive=False)
        database.patience_seconds = 15 * settings.DATABASE_TIMEOUT_SECONDS  # no caller waits for a task

        if TRAINING in names:
            concurrency += 1  # the thread that supervises a job is taken for as long as the job trains
            signals.worker_shutting_down.connect(_stop_training)
        # Threads, for the tasks and for the schedule: they only wait on I/O, and a killed worker leaves no child.
        worker = app.Worker(
            pool_cls="threads",
            concurrency=concurrency,
            queues=sorted(names),
            quiet=True,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        beat.EmbeddedService(app, thread=True, scheduler_cls=_schedule_for(names)).start()
        worker.start()
        if worker.exitcode:
            raise SystemExit(worker.exitcode)


def _schedule_for(queues: set[str]) -> type[Schedule]:
    """A worker sends tasks only to the queues that it reads, so none pile up in a queue that no worker reads."""
    entries = dict(settings.CELERY_BEAT_SCHEDULE) if DEFAULT in queues else {}
    if TRAINING in queues:
        seconds = settings.LEASE_SECONDS / 5
        entries["training"] = {"task": train_next.name, "schedule": seconds, "options": {"expires": seconds}}

    class OfTheseQueues(Schedule):
        def merge_inplace(self, configured: dict[str, Any]) -> None:
            super().merge_inplace(entries)

    return OfTheseQueues


def _stop_training(**details: Any) -> None:
    """Celery waits for running tasks before it exits, and a job could take hours."""
    train_next.trainer.stopping.set()
