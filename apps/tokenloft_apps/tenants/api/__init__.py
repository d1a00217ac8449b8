"""OpenAI's administration API for projects, keys, users and the audit log, as `client.admin.organization` calls it."""
