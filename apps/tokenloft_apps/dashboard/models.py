from django.db import models
from django.utils import timezone


class LoginAttempt(models.Model):
    """One that has not succeeded. It is in the database, so that replicas count together."""

    username_digest = models.CharField(max_length=64)  # people type passwords into that field too
    address = models.CharField(max_length=64)
    made_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return f"{self.address} at {self.made_at}"
