"""What explains a request. The columns allow null, so no row is rewritten, and older replicas can still insert."""

from django.db import migrations, models

from tokenloft_apps.usage.migrations._online import lock_ledger


class Migration(migrations.Migration):
    dependencies = [("usage", "0003_refusals_users_and_alerts")]

    operations = [
        migrations.RunPython(lock_ledger, migrations.RunPython.noop),
        migrations.AddField("entry", "reply_id", models.TextField(null=True)),
        migrations.AddField("entry", "end_user", models.TextField(null=True)),
        migrations.AddField("entry", "replica", models.TextField(null=True)),
        migrations.AddField("entry", "code", models.TextField(null=True)),
        migrations.AddField("entry", "queue_ms", models.BigIntegerField(null=True)),
    ]
