"""The name under which `tokenloft.http_server` was released."""

from tokenloft.http_server import ListenError, run_server

__all__ = ["ListenError", "run_server"]
