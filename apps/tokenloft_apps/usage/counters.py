"""The statements that every request runs on its counters.

They are plain SQL, the same for SQLite and PostgreSQL, because the ORM takes far longer to build one than
SQLite takes to run it, and all requests queue for one writer thread.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import connection


def read_tallies(ids: Sequence[str]) -> dict[str, tuple[int, int]]:
    """Tokens and cost, for those that exist."""
    rows = _select(f"SELECT id, tokens, cost FROM usage_tally WHERE id IN ({_marks(ids)})", ids) if ids else []
    return {tally_id: (tokens, cost) for tally_id, tokens, cost in rows}


def add_to_tallies(ids: Sequence[str], tokens: int, cost: int) -> None:
    _for_each(
        "INSERT INTO usage_tally AS old (id, tokens, cost) VALUES (%s, %s, %s) "
        "ON CONFLICT (id) DO UPDATE SET tokens = old.tokens + excluded.tokens, cost = old.cost + excluded.cost",
        [(tally_id, tokens, cost) for tally_id in ids],
    )


def read_buckets(ids: Sequence[str]) -> dict[str, tuple[float, float]]:
    """How much was in use and when, for those that exist."""
    rows = _select(f"SELECT id, used, as_of FROM usage_ratebucket WHERE id IN ({_marks(ids)})", ids) if ids else []
    return {bucket_id: (used, as_of) for bucket_id, used, as_of in rows}


def write_buckets(used_by_id: Mapping[str, float], as_of: float) -> None:
    _for_each(
        "INSERT INTO usage_ratebucket (id, used, as_of) VALUES (%s, %s, %s) "
        "ON CONFLICT (id) DO UPDATE SET used = excluded.used, as_of = excluded.as_of",
        [(bucket_id, used, as_of) for bucket_id, used in used_by_id.items()],
    )


def open_entry_ids(project_id: str, key_id: str | None, batch: bool) -> list[int]:
    """With no key, the whole project's."""
    rows = _select(
        "SELECT id FROM usage_entry "
        "WHERE server_id IS NOT NULL AND project_id = %s AND key_id = COALESCE(%s, key_id) AND batch = %s",
        [project_id, key_id, batch],
    )
    return [entry_id for (entry_id,) in rows]


def _marks(values: Sequence[object]) -> str:
    return ", ".join(["%s"] * len(values))


def _select(statement: str, parameters: Sequence[Any]) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


def _for_each(statement: str, rows: Sequence[Sequence[Any]]) -> None:
    if rows:
        with connection.cursor() as cursor:
            cursor.executemany(statement, rows)
