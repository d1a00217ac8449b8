from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("batches", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="batch",
            name="answers_size",
            field=models.PositiveBigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="batch",
            name="not_run",
            field=models.PositiveIntegerField(null=True),
        ),
        migrations.AddField(
            model_name="file",
            name="holds",
            field=models.PositiveIntegerField(db_default=0, default=0),
        ),
        migrations.AlterField(
            model_name="file",
            name="expires_at",
            field=models.DateTimeField(db_index=True, null=True),
        ),
    ]
