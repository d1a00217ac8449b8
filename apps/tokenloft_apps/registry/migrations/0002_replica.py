"""The model Replica moves here from `operations`. Its table stays as it is."""

from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("registry", "0001_initial"), ("operations", "0002_move_replica")]

    operations = [
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.CreateModel(
                    name="Replica",
                    fields=[
                        ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                        ("address", models.TextField()),
                        ("version", models.CharField(max_length=40)),
                        ("state", models.CharField(max_length=10)),
                        ("started_at", models.DateTimeField()),
                        ("seen_at", models.DateTimeField()),
                        ("memory_bytes", models.PositiveBigIntegerField()),
                        ("engines", models.JSONField(default=list)),
                        ("models", models.JSONField(default=dict)),
                    ],
                    options={"db_table": "operations_replica"},
                ),
            ]
        )
    ]
