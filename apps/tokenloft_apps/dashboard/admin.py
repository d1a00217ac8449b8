"""Django looks for this module. Importing the pages registers them."""

from tokenloft_apps.dashboard.pages import (
    adapters,
    alerts,
    audit,
    batches,
    fine_tuning,
    invitations,
    keys,
    models,
    projects,
    usage,
    users,
)

__all__ = [
    "adapters",
    "alerts",
    "audit",
    "batches",
    "fine_tuning",
    "invitations",
    "keys",
    "models",
    "projects",
    "usage",
    "users",
]
