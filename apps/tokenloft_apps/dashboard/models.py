from django.db import models
from django.utils import timezone


class LoginAttempt(models.Model):
    """A login that has failed or is still being checked. It is in the database so that replicas count together."""

    username_digest = models.CharField(max_length=64)  # not the name itself, which may be a mistyped password
    address = models.CharField(max_length=64)
    made_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return f"{self.address} at {self.made_at}"


class Submission(models.Model):
    """A form that has been sent. See `submissions`."""

    token = models.CharField(primary_key=True, max_length=32)
    made_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return self.token
