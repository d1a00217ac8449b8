"""Reads from the audit log who created or last rotated each existing key."""

from typing import Any

from django.db import migrations


def fill_issued_by(apps: Any, schema_editor: Any) -> None:
    alias = schema_editor.connection.alias
    keys, events = (apps.get_model("tenants", name).objects.using(alias) for name in ("ApiKey", "AuditEvent"))
    issuers = {}
    for event in events.filter(type__in=["api_key.created", "api_key.updated"]).order_by("id").iterator():
        if event.type == "api_key.created" or event.details.get("changes_requested", {}).get("rotated"):
            issuers[event.resource_id] = event.actor_id
    for key_id, actor_id in issuers.items():
        keys.filter(id=key_id, from_flag=False).update(issued_by=actor_id)


class Migration(migrations.Migration):
    dependencies = [("tenants", "0003_single_sign_on")]

    operations = [migrations.RunPython(fill_issued_by, migrations.RunPython.noop)]
