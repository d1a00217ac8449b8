"""An engine's figures, as it publishes them for other threads."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    kv_tokens_used: int
    kv_tokens: int
    preemptions: int
    adapters: tuple[str, ...]  # digests of those in slots
    prompt_tokens: int  # this and the next two count from the engine's start
    cached_tokens: int
    generated_tokens: int
