"""Indexes for finding a request by its id, its reply's id or its end user."""

from django.db import migrations
from django.db.models import Index, Q

from tokenloft_apps.usage.migrations._online import AddIndexOnline


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("usage", "0004_entry_details")]

    operations = [
        AddIndexOnline("entry", Index(name="usage_entry_request", fields=["request_id"])),
        AddIndexOnline(
            "entry", Index(name="usage_entry_reply", fields=["reply_id"], condition=Q(reply_id__isnull=False))
        ),
        AddIndexOnline(
            "entry",
            Index(name="usage_entry_user_time", fields=["end_user", "started_at"], condition=Q(end_user__isnull=False)),
        ),
    ]
