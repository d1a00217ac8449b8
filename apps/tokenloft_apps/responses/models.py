from django.db import models
from django.utils import timezone

from tokenloft_apps.tenants.models import Project


class StoredResponse(models.Model):
    """Both documents are JSON as bytes, because PostgreSQL's text and jsonb cannot hold a NUL."""

    id = models.CharField(primary_key=True, max_length=40)
    project = models.ForeignKey(Project, models.PROTECT, related_name="+")
    created_at = models.DateTimeField(default=timezone.now, db_index=True)
    response = models.BinaryField()
    input_items = models.BinaryField()  # with those of earlier turns, so that it outlives the responses before it

    def __str__(self) -> str:
        return self.id
