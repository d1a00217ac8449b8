"""Redis, for what replicas share and can do without: a failure costs one short wait, and is never an error."""

import logging
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from django.conf import settings
from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.client import Pipeline
from redis.retry import Retry

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 0.25
RETRY_SECONDS = 2.0


class SharedState:
    def __init__(self, url: str) -> None:
        # The one retry replaces a connection that was closed while it was idle.
        self._client = Redis.from_url(
            url,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1),
            decode_responses=True,
        )
        self._retry_at = 0.0
        self.is_up = True

    def exchange(self, queue_commands: Callable[[Pipeline], object]) -> list[Any] | None:
        """The commands' replies, in one round trip. None while Redis is down."""
        if time.monotonic() < self._retry_at:
            return None
        try:
            with self._client.pipeline() as commands:
                queue_commands(commands)
                replies = commands.execute()
        except RedisError as error:
            if self.is_up:
                logger.warning("Redis failed, so this replica keeps its own rate limits until it is back: %s", error)
            self.is_up, self._retry_at = False, time.monotonic() + RETRY_SECONDS
            return None
        if not self.is_up:
            logger.info("Redis is back")
        self.is_up = True
        return replies


def shared_state() -> SharedState | None:
    """None with no REDIS_URL."""
    return _connect(settings.REDIS_URL) if settings.REDIS_URL else None


_connect = cache(SharedState)
