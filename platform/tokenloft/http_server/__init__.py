"""Daphne, made safe for long streams and large uploads.

| Stock Daphne                                   | Here                                               |
|------------------------------------------------|----------------------------------------------------|
| An error after the headers hangs the client    | The connection is cut, so the client sees an error |
| Reads a whole body before the application runs | The application starts at the headers and pulls it |
| Buffers without end for a slow reader          | `send` waits, and a stalled reader is dropped      |
| SIGTERM cuts streams                           | They get a grace time, then an orderly shutdown    |
| Polls the socket before every write            | Writes at once, and polls only when it is full     |

This overrides internals of Daphne and Twisted, which is why both are pinned.
"""

from tokenloft.http_server.lifecycle import ListenError, run_server

__all__ = ["ListenError", "run_server"]
