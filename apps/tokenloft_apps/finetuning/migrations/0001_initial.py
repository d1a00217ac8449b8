import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import tokenloft_apps.finetuning.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("tenants", "0004_issued_by"),
    ]

    operations = [
        migrations.CreateModel(
            name="TrainingWorkerSighting",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=tokenloft_apps.finetuning.models.new_job_id,
                        editable=False,
                        max_length=40,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("model", models.TextField()),
                ("base", models.JSONField()),
                ("adapter_name", models.CharField(max_length=128)),
                ("suffix", models.CharField(blank=True, max_length=64)),
                ("metadata", models.JSONField(blank=True, null=True)),
                ("seed", models.BigIntegerField()),
                ("rank", models.PositiveIntegerField()),
                ("n_epochs", models.PositiveIntegerField(null=True)),
                ("batch_size", models.PositiveIntegerField(null=True)),
                ("learning_rate_multiplier", models.FloatField(null=True)),
                ("training_file_id", models.CharField(max_length=40)),
                ("validation_file_id", models.CharField(blank=True, max_length=40)),
                ("state_file_id", models.CharField(blank=True, max_length=40)),
                ("result_file_id", models.CharField(blank=True, max_length=40)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("validating_files", "Validating Files"),
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="validating_files",
                        max_length=16,
                    ),
                ),
                ("error", models.JSONField(blank=True, null=True)),
                ("reservation_id", models.BigIntegerField(null=True)),
                ("total_steps", models.PositiveIntegerField(default=0)),
                ("total_tokens", models.PositiveBigIntegerField(default=0)),
                ("step", models.PositiveIntegerField(default=0)),
                ("saved_step", models.PositiveIntegerField(default=0)),
                ("trained_tokens", models.PositiveBigIntegerField(default=0)),
                ("event_count", models.PositiveIntegerField(default=0)),
                ("turn_id", models.CharField(blank=True, max_length=32)),
                ("busy_until", models.DateTimeField(default=django.utils.timezone.now)),
                ("last_turn_at", models.DateTimeField(null=True)),
                ("crashes", models.PositiveSmallIntegerField(default=0)),
                ("memory_waits", models.PositiveSmallIntegerField(default=0)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("estimated_finish", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "key",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="tenants.apikey"
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="tenants.project"
                    ),
                ),
            ],
            options={
                "verbose_name": "fine-tuning job",
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("level", models.CharField(max_length=5)),
                ("message", models.TextField()),
                ("metrics", models.JSONField(blank=True, null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="events", to="finetuning.job"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=tokenloft_apps.finetuning.models.new_checkpoint_id,
                        editable=False,
                        max_length=40,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("step", models.PositiveIntegerField()),
                ("adapter_name", models.CharField(max_length=128)),
                ("metrics", models.JSONField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="checkpoints", to="finetuning.job"
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("finished_at", None)), fields=["created_at"], name="finetuning_job_open"
            ),
        ),
        migrations.AddConstraint(
            model_name="checkpoint",
            constraint=models.UniqueConstraint(fields=("job", "step"), name="finetuning_checkpoint_once"),
        ),
    ]
