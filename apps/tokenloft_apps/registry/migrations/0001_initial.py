import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="ServedModel",
            fields=[
                ("input_price", models.PositiveBigIntegerField(default=0)),
                ("cached_input_price", models.PositiveBigIntegerField(default=0)),
                ("output_price", models.PositiveBigIntegerField(default=0)),
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("aliases", models.JSONField(default=list)),
                ("source", models.TextField()),
                ("enabled", models.BooleanField(default=True)),
                ("revision", models.PositiveIntegerField(default=0)),
                ("max_model_len", models.PositiveIntegerField(null=True)),
                (
                    "dtype",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("auto", "auto"),
                            ("float32", "float32"),
                            ("bfloat16", "bfloat16"),
                            ("float16", "float16"),
                        ],
                        max_length=10,
                    ),
                ),
                ("chat_template", models.TextField(blank=True)),
                ("from_flag", models.BooleanField(default=False)),
                ("flag_aliases", models.JSONField(default=list)),
                ("removed", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "verbose_name": "model",
            },
        ),
    ]
