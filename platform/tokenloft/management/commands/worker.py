"""tokenloft worker"""

from typing import Any

from celery import beat
from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser, call_command

from tokenloft.celery import Schedule, app
from tokenloft_apps import database


class Command(BaseCommand):
    help = "Runs Celery's worker and schedule. Any number may run, and replicas do the work while none does."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--concurrency", type=int, default=4, help="Tasks to run at once. Default: 4.")

    def handle(self, *args: Any, concurrency: int, **options: Any) -> None:
        if not settings.CELERY_BROKER_URL:
            raise CommandError("A worker needs REDIS_URL. Without it, `tokenloft serve` runs the schedule itself.")
        if concurrency < 1:
            raise CommandError("--concurrency must be positive.")
        call_command("migrate", verbosity=0, interactive=False)
        database.patience_seconds = 15 * settings.DATABASE_TIMEOUT_SECONDS  # no caller waits for a task

        # Threads, for the tasks and for the schedule: they only wait on I/O, and a killed worker leaves no child.
        worker = app.Worker(
            pool_cls="threads",
            concurrency=concurrency,
            quiet=True,
            without_gossip=True,
            without_mingle=True,
            without_heartbeat=True,
        )
        beat.EmbeddedService(app, thread=True, scheduler_cls=Schedule).start()
        worker.start()
        if worker.exitcode:
            raise SystemExit(worker.exitcode)
