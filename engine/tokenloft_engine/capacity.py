"""How much host memory is free, and how many KV pages an engine gets of it. For a card, see card.py."""

from pathlib import Path

import psutil

from tokenloft_engine.config import EngineConfig
from tokenloft_engine.errors import OutOfRoomError

_CGROUP_FILES = [  # (limit, use, the line of memory.stat for file pages that can be dropped), in cgroup v2 and v1
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
]


def free_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes of host memory that this process can still take, within its container's limit."""
    free: int = psutil.virtual_memory().available
    for limit, use, droppable in _CGROUP_FILES:
        try:
            stats = dict(line.split() for line in (cgroup / use).with_name("memory.stat").read_text().splitlines())
            used = int((cgroup / use).read_text()) - int(stats.get(droppable, 0))
            free = min(free, int((cgroup / limit).read_text()) - used)
        except (OSError, ValueError):  # no such version, or "max"
            continue
    return free


def useful_pages(config: EngineConfig, max_length: int, page_size: int) -> int:
    """As many as were asked for, or else enough for a whole context in every seat."""
    if config.kv_cache_tokens:
        return -(-config.kv_cache_tokens // page_size)
    return config.max_num_seqs * -(-max_length // page_size)


def host_pages(config: EngineConfig, max_length: int, page_size: int, page_bytes: int) -> int:
    free, pages = free_memory(), useful_pages(config, max_length, page_size)
    if config.kv_cache_tokens is None:
        return max(1, min(int(free * config.kv_memory_fraction) // page_bytes, pages))
    if pages * page_bytes > free:
        raise OutOfRoomError(
            f"A KV cache of {config.kv_cache_tokens} tokens needs {pages * page_bytes / 2**30:.1f} GiB, "
            f"but {free / 2**30:.1f} GiB are free."
        )
    return pages
