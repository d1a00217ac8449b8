from django.db import migrations, models


def _text(db_column: str | None = None) -> "models.TextField[str, str]":
    return models.TextField(blank=True, default="", db_default="", db_column=db_column)


class Migration(migrations.Migration):
    dependencies = [("registry", "0002_replica")]

    operations = [
        # The counter gives its name to the hub's revision. It keeps its column, which running replicas still read.
        migrations.SeparateDatabaseAndState(
            state_operations=[
                migrations.RenameField("servedmodel", "revision", "reloads"),
                migrations.AlterField(
                    "servedmodel", "reloads", models.PositiveIntegerField(default=0, db_column="revision")
                ),
            ]
        ),
        migrations.AddField("servedmodel", "revision", _text(db_column="hub_revision")),
        migrations.AddField("servedmodel", "quantization", _text()),
        migrations.AddField("servedmodel", "model_impl", _text()),
        migrations.AddField("servedmodel", "tool_call_parser", _text()),
        migrations.AddField("servedmodel", "reasoning_parser", _text()),
        migrations.AddField("servedmodel", "sampling_defaults", models.JSONField(null=True, blank=True)),
        migrations.AddField("servedmodel", "on_demand", models.BooleanField(default=False, db_default=False)),
        migrations.AddField(
            "servedmodel",
            "idle_seconds",
            models.PositiveIntegerField(null=True, blank=True, default=900, db_default=900),
        ),
        migrations.AddField(
            "servedmodel",
            "replica_groups",
            models.JSONField(blank=True, default=list, db_default=models.Value([], models.JSONField())),
        ),
        migrations.AddField("servedmodel", "trainable", models.BooleanField(null=True, blank=True)),
        migrations.AddField("servedmodel", "training_price", models.PositiveBigIntegerField(default=0, db_default=0)),
        migrations.AddField("servedmodel", "facts", models.JSONField(null=True, editable=False)),
        migrations.AddField(
            "servedmodel",
            "originals",
            models.JSONField(editable=False, default=list, db_default=models.Value([], models.JSONField())),
        ),
        migrations.CreateModel(
            "KnownWeights",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("fingerprint", models.TextField()),
                ("name", models.TextField()),
                ("source", models.TextField()),
                ("shapes", models.TextField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("fingerprint", "name"), name="known_weights_once")]
            },
        ),
        migrations.AddField("replica", "url", models.TextField(default="", db_default="")),
        migrations.AddField("replica", "group", models.TextField(default="", db_default="")),
    ]
