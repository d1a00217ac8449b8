"""OpenAI's administration API for projects, keys and the audit log. `client.admin.organization` is its client."""
