"""How large a request may be, how much is kept, and for how long."""

import environ

from tokenloft.environment import number

env = environ.Env()

MAX_BODY_BYTES = 256 * 2**10
MAX_INFERENCE_BYTES = number("TOKENLOFT_MAX_INFERENCE_BYTES", 16 * 2**20)

STORE_RESPONSES = env.bool("TOKENLOFT_STORE_RESPONSES", True)
RESPONSE_RETENTION_DAYS = number("TOKENLOFT_RESPONSE_RETENTION_DAYS", 30)
LEDGER_RETENTION_DAYS = number("TOKENLOFT_LEDGER_RETENTION_DAYS", 400)  # 0 keeps every row

# `tenants` holds the limits, but only `usage`, which is above it, knows how much of them is spent.
SPEND_LIMIT_CHECK = "tokenloft_apps.usage.budgets.is_spend_limit_reached"

LIMITS_SCHEDULE = {
    "roll-up": {"task": "tokenloft_apps.usage.tasks.roll_up", "schedule": 30},
    "retention": {"task": "tokenloft_apps.usage.tasks.apply_retention", "schedule": 3600},
    "old-responses": {"task": "tokenloft_apps.responses.tasks.delete_expired_responses", "schedule": 3600},
}
