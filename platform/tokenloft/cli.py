"""The `tokenloft` command: Django's management utility with this project's settings."""

import logging
import os
import sys
from collections.abc import Sequence

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import execute_from_command_line

from tokenloft_apps import __version__


def main(args: Sequence[str] | None = None) -> None:
    """Run one command. `args` leaves out the program's name and defaults to the command line."""
    arguments = list(sys.argv[1:] if args is None else args)
    if arguments in (["--version"], ["version"]):  # Django would answer with its own
        print(__version__)
        return
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tokenloft.settings")
    logging.captureWarnings(True)  # or they would break a log of JSON lines
    try:
        settings.INSTALLED_APPS  # noqa: B018 (loads them: Django would bury a mistake under a traceback)
    except ImproperlyConfigured as error:
        sys.exit(str(error))
    execute_from_command_line(["tokenloft", *arguments])
