"""The inference routes, their one pipeline, and the engines of this process."""
