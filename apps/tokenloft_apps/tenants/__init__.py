"""Projects, their keys, who is calling, and the audit log."""
