from typing import Any

from django.db import migrations
from django.db.models import Sum
from django.db.models.functions import Length


def count(apps: Any, schema_editor: Any) -> None:
    database = schema_editor.connection.alias
    responses = apps.get_model("responses", "StoredResponse").objects.using(database)
    totals = apps.get_model("responses", "StoredBytes").objects.using(database)
    responses.update(size=Length("response") + Length("input_items"))
    for project_id, size in responses.values_list("project_id").annotate(total=Sum("size")):
        totals.update_or_create(project_id=project_id, defaults={"size": size})


class Migration(migrations.Migration):
    dependencies = [("responses", "0002_shared_conversations")]

    operations = [migrations.RunPython(count, migrations.RunPython.noop)]
