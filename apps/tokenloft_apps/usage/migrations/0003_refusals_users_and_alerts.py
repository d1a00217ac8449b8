"""Tables for refusals, end users, latency, fine-tuning and alerts."""

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import tokenloft_apps.usage.models


class Migration(migrations.Migration):
    dependencies = [
        ("usage", "0002_delete_heartbeat"),
    ]

    operations = [
        migrations.CreateModel(
            name="Alert",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                ("project_id", models.CharField(blank=True, max_length=40)),
                ("key_id", models.CharField(blank=True, max_length=40)),
                ("budget", models.CharField(max_length=20)),
                ("spend_alert_id", models.CharField(blank=True, max_length=40)),
                ("period", models.CharField(max_length=10)),
                ("percent", models.PositiveSmallIntegerField()),
                ("limit", models.PositiveBigIntegerField()),
                ("used", models.PositiveBigIntegerField()),
                ("text", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("channel", models.CharField(choices=[("email", "Email"), ("webhook", "Webhook")], max_length=10)),
                ("recipients", models.JSONField(default=list)),
                ("subject_prefix", models.TextField(blank=True)),
                ("attempts", models.PositiveSmallIntegerField(default=0)),
                ("due_at", models.DateTimeField(db_index=True, null=True)),
                ("sent_at", models.DateTimeField(null=True)),
                ("error", models.TextField(blank=True)),
            ],
            options={
                "verbose_name_plural": "deliveries",
            },
        ),
        migrations.CreateModel(
            name="LatencyRollup",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seconds", models.PositiveIntegerField()),
                ("started_at", models.DateTimeField()),
                ("project_id", models.CharField(max_length=40)),
                ("key_id", models.CharField(max_length=40)),
                ("model", models.TextField()),
                ("adapter", models.TextField(blank=True)),
                ("bin", models.PositiveSmallIntegerField()),
                ("first_token", models.PositiveBigIntegerField()),
                ("duration", models.PositiveBigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Refusal",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("started_at", models.DateTimeField()),
                ("request_id", models.TextField(db_index=True)),
                ("kind", models.CharField(max_length=20)),
                ("project_id", models.CharField(max_length=40)),
                ("key_id", models.CharField(max_length=40)),
                ("model", models.TextField(blank=True)),
                ("end_user", models.TextField(blank=True)),
                ("replica", models.TextField(blank=True)),
                ("status", models.PositiveSmallIntegerField()),
                ("code", models.TextField()),
                ("param", models.TextField(blank=True)),
                ("limit", models.CharField(blank=True, max_length=40)),
            ],
        ),
        migrations.CreateModel(
            name="RefusalRollup",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seconds", models.PositiveIntegerField()),
                ("started_at", models.DateTimeField()),
                ("project_id", models.CharField(max_length=40)),
                ("key_id", models.CharField(max_length=40)),
                ("model", models.TextField(blank=True)),
                ("code", models.TextField()),
                ("requests", models.PositiveBigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Reservation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("started_at", models.DateTimeField()),
                ("job_id", models.TextField()),
                ("project_id", models.CharField(max_length=40)),
                ("key_id", models.CharField(max_length=40)),
                ("model", models.TextField()),
                ("adapter", models.TextField(blank=True)),
                ("tokens", models.PositiveBigIntegerField()),
                ("price", models.PositiveBigIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="SpendAlert",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=tokenloft_apps.usage.models.new_spend_alert_id,
                        editable=False,
                        max_length=40,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("project_id", models.CharField(blank=True, db_index=True, max_length=40)),
                ("threshold_cents", models.PositiveIntegerField()),
                ("recipients", models.JSONField(default=list)),
                ("subject_prefix", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
            ],
        ),
        migrations.CreateModel(
            name="UserRollup",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("input_price", models.PositiveBigIntegerField(default=0)),
                ("cached_input_price", models.PositiveBigIntegerField(default=0)),
                ("output_price", models.PositiveBigIntegerField(default=0)),
                ("started_at", models.DateTimeField()),
                ("kind", models.CharField(max_length=20)),
                ("project_id", models.CharField(max_length=40)),
                ("key_id", models.CharField(max_length=40)),
                ("model", models.TextField()),
                ("adapter", models.TextField(blank=True)),
                ("outcome", models.CharField(blank=True, max_length=20)),
                ("batch", models.BooleanField(default=False)),
                ("prompt_tokens", models.PositiveBigIntegerField(default=0)),
                ("cached_tokens", models.PositiveBigIntegerField(default=0)),
                ("generated_tokens", models.PositiveBigIntegerField(default=0)),
                ("seconds", models.PositiveIntegerField()),
                ("requests", models.PositiveBigIntegerField()),
                ("timed_requests", models.PositiveBigIntegerField(default=0)),
                ("first_token_ms", models.PositiveBigIntegerField(default=0)),
                ("duration_ms", models.PositiveBigIntegerField(default=0)),
                ("end_user", models.TextField()),
            ],
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(
                fields=("period", "project_id", "key_id", "budget", "spend_alert_id", "percent", "limit"),
                name="usage_alert_once",
            ),
        ),
        migrations.AddField(
            model_name="delivery",
            name="alert",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="deliveries", to="usage.alert"
            ),
        ),
        migrations.AddConstraint(
            model_name="latencyrollup",
            constraint=models.UniqueConstraint(
                fields=("seconds", "started_at", "project_id", "key_id", "model", "adapter", "bin"),
                name="usage_latencyrollup_once",
            ),
        ),
        migrations.AddIndex(
            model_name="refusal",
            index=models.Index(fields=["project_id", "id"], name="usage_refusal_project"),
        ),
        migrations.AddIndex(
            model_name="refusal",
            index=models.Index(fields=["started_at"], name="usage_refusal_time"),
        ),
        migrations.AddConstraint(
            model_name="refusalrollup",
            constraint=models.UniqueConstraint(
                fields=("seconds", "started_at", "project_id", "key_id", "model", "code"),
                name="usage_refusalrollup_once",
            ),
        ),
        migrations.AddIndex(
            model_name="userrollup",
            index=models.Index(fields=["project_id", "seconds", "started_at"], name="usage_userrollup_project"),
        ),
        migrations.AddConstraint(
            model_name="userrollup",
            constraint=models.UniqueConstraint(
                fields=(
                    "seconds",
                    "started_at",
                    "kind",
                    "project_id",
                    "key_id",
                    "model",
                    "adapter",
                    "outcome",
                    "batch",
                    "input_price",
                    "cached_input_price",
                    "output_price",
                    "end_user",
                ),
                name="usage_userrollup_once",
            ),
        ),
    ]
