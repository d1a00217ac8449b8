"""Who trains what next. A turn is one run of the training process, held by a lease on the job's row.

Claiming is what makes a job train once, however many workers or copies of a task ask for it.
"""

import secrets
from datetime import UTC, datetime, timedelta

from django.conf import settings
from django.db.models import Max, QuerySet
from django.utils import timezone

from tokenloft_apps.finetuning.models import Job

_NEVER = datetime.min.replace(tzinfo=UTC)


class TurnLostError(Exception):
    """The job has ended, or its lease ran out and another supervisor has it."""


def waiting() -> QuerySet[Job]:
    """Jobs that nobody is training. A supervisor that died still has its id on the job, under an expired lease."""
    return Job.objects.filter(finished_at=None, busy_until__lte=timezone.now())


def claim_next() -> Job | None:
    """Takes the oldest job of the project that has gone longest without training. Call it in a transaction."""
    candidates = list(waiting().order_by("created_at").values_list("id", "project_id"))
    jobs = Job.objects.filter(project_id__in={project_id for _, project_id in candidates})
    last_turns = dict(jobs.values_list("project_id").annotate(Max("last_turn_at")))
    for job_id, _ in sorted(candidates, key=lambda candidate: last_turns[candidate[1]] or _NEVER):
        if job := waiting().select_for_update(no_key=True).filter(id=job_id).first():
            if job.turn_id:
                note_crash(job)
            job.turn_id = secrets.token_hex(16)
            renew(job)
            job.save()
            return job
    return None


def another_project_waits(job: Job) -> bool:
    """Only a project that is training nowhere counts: one that has its turn elsewhere is not waiting for this one."""
    training = Job.objects.filter(finished_at=None, busy_until__gt=timezone.now()).exclude(turn_id="")
    return waiting().exclude(project_id__in=training.values("project_id")).exclude(project=job.project_id).exists()


def renew(job: Job) -> None:
    job.last_turn_at = timezone.now()
    job.busy_until = job.last_turn_at + timedelta(seconds=settings.LEASE_SECONDS)


def extend(job: Job) -> None:
    """Renews the lease in the database, if the turn still holds. Unlike `renew`, it needs no lock."""
    lease = timezone.now() + timedelta(seconds=settings.LEASE_SECONDS)
    Job.objects.filter(id=job.id, turn_id=job.turn_id).exclude(turn_id="").update(busy_until=lease)


def release(job: Job, wait_seconds: float = 0) -> None:
    job.turn_id, job.estimated_finish = "", None
    job.busy_until = timezone.now() + timedelta(seconds=wait_seconds)
    if job.status == Job.Status.RUNNING:
        job.status = Job.Status.QUEUED


def note_crash(job: Job) -> None:
    job.crashes += 1
    job.log("The training process stopped unexpectedly.", "warn")
