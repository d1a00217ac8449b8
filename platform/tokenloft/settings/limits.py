"""How large a request may be, how much is kept, and for how long."""

from tokenloft.environment import number, switch

MAX_BODY_BYTES = 256 * 2**10
MAX_INFERENCE_BYTES = number("TOKENLOFT_MAX_INFERENCE_BYTES", 16 * 2**20)
# What open requests may hold in one server's memory: their bodies, prompts and replies.
REQUEST_MEMORY_BYTES = number("TOKENLOFT_REQUEST_MEMORY_BYTES", 2 * 2**30, least=2**20)
REQUEST_MEMORY_BYTES_PER_PROJECT = number("TOKENLOFT_REQUEST_MEMORY_BYTES_PER_PROJECT", 512 * 2**20, least=2**20)
# What a project's uploads may hold in one server's temporary files. One upload alone is never refused for this.
UPLOAD_BYTES_PER_PROJECT = number("TOKENLOFT_UPLOAD_BYTES_PER_PROJECT", 4 * 2**30)
STREAM_KEEP_ALIVE_SECONDS = number("TOKENLOFT_STREAM_KEEP_ALIVE_SECONDS", 15.0, least=0.01)

MAX_IMAGES = number("TOKENLOFT_MAX_IMAGES", 64)  # in one request
MAX_IMAGE_BYTES = number("TOKENLOFT_MAX_IMAGE_BYTES", 20 * 2**20)  # of one file
MAX_IMAGE_PIXELS = number("TOKENLOFT_MAX_IMAGE_PIXELS", 200_000_000)  # of one request's images together
IMAGE_FETCH_SECONDS = number("TOKENLOFT_IMAGE_FETCH_SECONDS", 20.0, least=0.01)  # for all of one request's

STORE_RESPONSES = switch("TOKENLOFT_STORE_RESPONSES", True)
RESPONSE_RETENTION_DAYS = number("TOKENLOFT_RESPONSE_RETENTION_DAYS", 30)
MAX_RESPONSE_BYTES_PER_PROJECT = number("TOKENLOFT_MAX_RESPONSE_BYTES_PER_PROJECT", 10 * 2**30)
LEDGER_RETENTION_DAYS = number("TOKENLOFT_LEDGER_RETENTION_DAYS", 400)  # 0 keeps every row

LIMITS_SCHEDULE = {
    "roll-up": {"task": "tokenloft_apps.usage.tasks.roll_up", "schedule": 30},
    "retention": {"task": "tokenloft_apps.usage.tasks.apply_retention", "schedule": 3600},
    "old-responses": {"task": "tokenloft_apps.responses.tasks.delete_expired_responses", "schedule": 3600},
}
