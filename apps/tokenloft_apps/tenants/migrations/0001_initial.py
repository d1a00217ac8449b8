import django.core.validators
import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import tokenloft_apps.tenants.models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="AuditEvent",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("type", models.CharField(max_length=60)),
                ("effective_at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                ("actor_type", models.CharField(max_length=10)),
                ("actor_id", models.CharField(max_length=200)),
                ("actor_email", models.CharField(blank=True, max_length=254)),
                ("project_id", models.CharField(blank=True, db_index=True, max_length=40)),
                ("project_name", models.CharField(blank=True, max_length=200)),
                ("resource_id", models.TextField(db_index=True)),
                ("details", models.JSONField(default=dict)),
            ],
            options={
                "verbose_name_plural": "audit log",
            },
        ),
        migrations.CreateModel(
            name="Project",
            fields=[
                ("requests_per_minute", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tokens_per_minute", models.PositiveBigIntegerField(blank=True, null=True)),
                ("concurrent_requests", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tokens_per_day", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tokens_per_month", models.PositiveBigIntegerField(blank=True, null=True)),
                (
                    "spend_limit_cents",
                    models.PositiveIntegerField(
                        blank=True,
                        null=True,
                        validators=[django.core.validators.MaxValueValidator(900000000)],
                        verbose_name="monthly spend limit, in US cents",
                    ),
                ),
                (
                    "id",
                    models.CharField(
                        default=tokenloft_apps.tenants.models.new_project_id,
                        editable=False,
                        max_length=40,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                (
                    "weight",
                    models.FloatField(
                        default=1.0,
                        help_text="This project's share of a busy engine, relative to the others'.",
                        validators=[
                            django.core.validators.MinValueValidator(0.001),
                            django.core.validators.MaxValueValidator(1000.0),
                        ],
                    ),
                ),
                (
                    "model_mode",
                    models.CharField(
                        choices=[("allow_list", "Allow List"), ("deny_list", "Deny List")],
                        default="deny_list",
                        max_length=10,
                    ),
                ),
                ("model_ids", models.JSONField(blank=True, default=list)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("archived_at", models.DateTimeField(editable=False, null=True)),
                ("members", models.ManyToManyField(blank=True, related_name="projects", to=settings.AUTH_USER_MODEL)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="ServiceAccount",
            fields=[
                (
                    "id",
                    models.CharField(
                        default=tokenloft_apps.tenants.models.new_service_account_id,
                        editable=False,
                        max_length=40,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                (
                    "role",
                    models.CharField(
                        choices=[("owner", "Owner"), ("member", "Member"), ("none", "None")],
                        default="member",
                        max_length=6,
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("deleted_at", models.DateTimeField(editable=False, null=True)),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="service_accounts",
                        to="tenants.project",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ApiKey",
            fields=[
                ("requests_per_minute", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tokens_per_minute", models.PositiveBigIntegerField(blank=True, null=True)),
                ("concurrent_requests", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tokens_per_day", models.PositiveBigIntegerField(blank=True, null=True)),
                ("tokens_per_month", models.PositiveBigIntegerField(blank=True, null=True)),
                (
                    "spend_limit_cents",
                    models.PositiveIntegerField(
                        blank=True,
                        null=True,
                        validators=[django.core.validators.MaxValueValidator(900000000)],
                        verbose_name="monthly spend limit, in US cents",
                    ),
                ),
                (
                    "id",
                    models.CharField(
                        default=tokenloft_apps.tenants.models.new_key_id,
                        editable=False,
                        max_length=40,
                        primary_key=True,
                        serialize=False,
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("prefix", models.CharField(editable=False, max_length=20)),
                ("digest", models.CharField(editable=False, max_length=80, unique=True)),
                ("previous_digest", models.CharField(db_index=True, editable=False, max_length=80)),
                ("previous_expires_at", models.DateTimeField(editable=False, null=True)),
                ("from_flag", models.BooleanField(default=False, editable=False)),
                ("for_playground", models.BooleanField(default=False, editable=False)),
                ("scopes", models.JSONField(default=tokenloft_apps.tenants.models.all_scopes)),
                ("allowed_models", models.JSONField(blank=True, null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now, editable=False)),
                ("expires_at", models.DateTimeField(blank=True, null=True)),
                ("last_used_at", models.DateTimeField(editable=False, null=True)),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
                (
                    "project",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="keys",
                        to="tenants.project",
                    ),
                ),
                (
                    "service_account",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="keys",
                        to="tenants.serviceaccount",
                    ),
                ),
            ],
            options={
                "verbose_name": "API key",
            },
        ),
    ]
