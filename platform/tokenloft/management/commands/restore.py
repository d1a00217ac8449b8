"""tokenloft restore FILE"""

from pathlib import Path
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser, call_command
from django.db import Error

from tokenloft_apps.operations.backups import BackupError, restore


class Command(BaseCommand):
    help = "Fills an empty install from a backup. Either may be on SQLite or PostgreSQL, a folder or S3."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", type=Path)
        parser.add_argument("--replace", action="store_true", help="Delete what the database holds now.")

    def handle(self, *args: Any, file: Path, replace: bool, **options: Any) -> None:
        call_command("migrate", verbosity=0, interactive=False)
        try:
            self.stdout.write(f"Restored {restore(file, replace)}.")
        except (BackupError, OSError, Error) as error:
            raise CommandError(error) from None
