"""A replica's own record now says that it is alive.

The table must go, not linger: a version 1 replica that could still read it would take the newer ones for dead, and
close their requests. Without it, such a replica goes on serving and only logs that its heartbeat fails.
"""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("usage", "0001_initial")]

    operations = [migrations.DeleteModel("Heartbeat")]
