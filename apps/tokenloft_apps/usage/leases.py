"""Concurrency leases: the open entries of a key or project that has a limit. Use them under the project's lock.

Redis holds each owner's leases as a set of entry ids. A set lives for a few seconds and is then made anew from the
ledger, so a lease that Redis missed, or that outlived its entry, cannot last. With no Redis the ledger is counted.
"""

from tokenloft_apps.tenants.caller import Caller, Owner
from tokenloft_apps.usage import counters
from tokenloft_apps.usage.models import Entry
from tokenloft_apps.usage.sharing import shared_state

SET_SECONDS = 5
_NO_ENTRY = 0  # in every set, because Redis has no empty ones
_ADD_IF_SET_EXISTS = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('SADD', KEYS[1], ARGV[1]) end"


def count(entry: Entry, owner: Owner) -> int:
    """How many the entry's key or project holds."""
    redis, key = shared_state(), _key(entry, owner)
    if redis and (replies := redis.exchange(lambda commands: commands.scard(key))) and replies[0]:
        return int(replies[0]) - 1
    held = counters.open_entry_ids(entry.project_id, entry.key_id if owner == "key" else None, entry.batch)
    if redis:
        redis.exchange(lambda commands: (commands.sadd(key, _NO_ENTRY, *held), commands.expire(key, SET_SECONDS)))
    return len(held)


def take(entry: Entry, caller: Caller) -> None:
    if (redis := shared_state()) and (keys := _limited_keys(entry, caller)):
        redis.exchange(lambda commands: [commands.eval(_ADD_IF_SET_EXISTS, 1, key, str(entry.id)) for key in keys])


def give_back(entry: Entry) -> None:
    """Whatever the limits were at admission: one may have been set since."""
    if redis := shared_state():
        redis.exchange(lambda commands: [commands.srem(_key(entry, owner), entry.id) for owner in ("key", "project")])


def _limited_keys(entry: Entry, caller: Caller) -> list[str]:
    owners = caller.limits_by_owner()
    return [_key(entry, owner) for owner, _, limits in owners if limits.concurrent_requests is not None]


def _key(entry: Entry, owner: str) -> str:
    return f"tokenloft:leases:{'batch/' * entry.batch}{entry.key_id if owner == 'key' else entry.project_id}"
