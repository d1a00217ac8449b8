"""Sets Django up on a new SQLite file that is deleted at exit. Import it before any model."""

import atexit
import os
import shutil
import tempfile

import django
from django.core.management import call_command

home = tempfile.mkdtemp(prefix="tokenloft-benchmark-")
atexit.register(shutil.rmtree, home, ignore_errors=True)
os.environ.update(TOKENLOFT_HOME=home, DATABASE_URL="", REDIS_URL="", DJANGO_SETTINGS_MODULE="tokenloft.settings")
django.setup()
call_command("migrate", verbosity=0, skip_checks=True)
