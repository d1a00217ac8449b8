"""Django looks for this module. Importing the pages registers them."""

from tokenloft_apps.dashboard.pages import adapters, audit, batches, invitations, keys, models, projects, usage, users

__all__ = ["adapters", "audit", "batches", "invitations", "keys", "models", "projects", "usage", "users"]
