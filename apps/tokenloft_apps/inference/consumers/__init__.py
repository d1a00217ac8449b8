"""The Channels consumers behind the inference routes."""
