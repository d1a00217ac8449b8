"""Django's `changepassword`, with an entry in the audit log."""

import getpass
from typing import Any

from django.contrib.auth.management.commands import changepassword
from django.contrib.auth.models import User

from tokenloft_apps.tenants import users
from tokenloft_apps.tenants.audit import Actor


class Command(changepassword.Command):
    def handle(self, *args: Any, **options: Any) -> str | None:
        outcome = super().handle(*args, **options)
        user = User.objects.get(username=options["username"] or getpass.getuser())
        users.record_password_change(Actor.of_command(), user)
        return outcome
