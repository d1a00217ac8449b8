"""Gives the table of members, which Django made by itself, a model of its own. The table does not change."""

from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("tenants", "0001_initial")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name="Membership",
                    fields=[
                        (
                            "id",
                            models.BigAutoField(
                                auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                            ),
                        ),
                        ("project", models.ForeignKey("tenants.project", models.CASCADE, related_name="memberships")),
                        (
                            "user",
                            models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="memberships"),
                        ),
                    ],
                    options={"db_table": "tenants_project_members", "unique_together": {("project", "user")}},
                ),
                migrations.AlterField(
                    model_name="project",
                    name="members",
                    field=models.ManyToManyField(
                        settings.AUTH_USER_MODEL, blank=True, related_name="projects", through="tenants.Membership"
                    ),
                ),
            ]
        )
    ]
