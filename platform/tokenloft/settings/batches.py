"""The limits on files and batches, and their scheduled tasks."""

from tokenloft.environment import number

MAX_FILE_BYTES = number("TOKENLOFT_MAX_FILE_BYTES", 200 * 2**20)
MAX_FILE_BYTES_PER_PROJECT = number("TOKENLOFT_MAX_FILE_BYTES_PER_PROJECT", 20 * 2**30)
MAX_BATCH_LINES = number("TOKENLOFT_MAX_BATCH_LINES", 50_000)

BATCHES_SCHEDULE = {
    "batches": {"task": "tokenloft_apps.batches.tasks.advance_batches", "schedule": 5},
    "old-files": {"task": "tokenloft_apps.batches.tasks.delete_expired_files", "schedule": 3600},
}
