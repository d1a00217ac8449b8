from django.contrib import admin
from django.db import transaction
from django.http import HttpRequest
from django.utils.html import format_html_join

from tokenloft_apps.batches import services
from tokenloft_apps.batches.models import Batch
from tokenloft_apps.dashboard import cells
from tokenloft_apps.dashboard.base import Command, ProjectAdminBase, ReadOnly, actor_of
from tokenloft_apps.dashboard.filters import ProjectFilter
from tokenloft_apps.tenants import audit

_TONES: dict[str, cells.Tone] = {"completed": "good", "failed": "bad", "expired": "bad", "cancelled": "idle"}


@transaction.atomic
def _cancel(request: HttpRequest, batch: Batch, form: object) -> str:
    services.cancel_batch(batch.id)
    audit.record(actor_of(request), "batch.cancelled", batch.id, project=batch.project)
    return f"{batch.id} is being cancelled."


@admin.register(Batch)
class BatchAdmin(ReadOnly, ProjectAdminBase):
    list_display = ["batch", "project_name", "state", "progress", "failures", "tokens", "created"]
    list_filter = [ProjectFilter, "status"]
    list_select_related = ["project", "key"]
    search_fields = ["id", "model"]
    ordering = ["-created_at"]
    view_fields = [
        *("batch", "project_name", "key_name", "state", "progress", "failures", "tokens", "problems"),
        *("input_file_id", "output_file_id", "error_file_id", "created", "ended"),
    ]
    when_empty = "No batches yet. Upload a JSONL file to /v1/files, and start one at /v1/batches."
    commands = [
        Command(
            label="Cancel",
            explanation="No more lines will run. Those that are finished go to the batch's output file.",
            run=_cancel,
            offered=lambda request, batch: batch.status in services.CANCELLABLE,
            dangerous=True,
        )
    ]

    def batch(self, batch: Batch) -> str:
        return cells.two_lines(batch.id, f"{batch.endpoint} {batch.model}")

    @admin.display(description="project")
    def project_name(self, batch: Batch) -> str:
        return batch.project.name

    @admin.display(description="key")
    def key_name(self, batch: Batch) -> str:
        return batch.key.name

    @admin.display(description="status", ordering="status")
    def state(self, batch: Batch) -> str:
        return cells.badge(batch.get_status_display(), _TONES.get(batch.status, "busy"))

    def progress(self, batch: Batch) -> str:
        """Once a batch has stopped early, its lines that never ran count as failed, and are no progress."""
        done = batch.completed + (batch.failed if batch.ending in ("", Batch.Status.COMPLETED) else 0)
        return cells.meter(done, batch.total, tone=_TONES.get(batch.status, "busy")) if batch.total else cells.NONE

    @admin.display(description="failed")
    def failures(self, batch: Batch) -> str:
        return f"{batch.failed:,}"

    def tokens(self, batch: Batch) -> str:
        return f"{batch.input_tokens + batch.output_tokens:,}"

    def problems(self, batch: Batch) -> str:
        return format_html_join("", "<p>{}</p>", ([error["message"]] for error in batch.errors)) or cells.NONE

    @admin.display(ordering="created_at")
    def created(self, batch: Batch) -> str:
        return cells.when(batch.created_at)

    def ended(self, batch: Batch) -> str:
        return cells.when(getattr(batch, f"{batch.ending}_at", None))
