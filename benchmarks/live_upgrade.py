"""Migrates a ledger of a million rows on PostgreSQL while a replica of the release answers requests from it.

    python -m benchmarks.live_upgrade [--rows 1000000]

Exits with 1 if the migration or a request fails, or if an answered request is missing from the ledger.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psycopg

from benchmarks import release
from tests import tiny
from tests.production.programs import Postgres
from tests.production.replicas import Replica, manage

FILL = """
    INSERT INTO usage_entry (started_at, kind, project_id, key_id, model, adapter, outcome, batch, prompt_tokens,
        cached_tokens, generated_tokens, input_price, cached_input_price, output_price, request_id, granted_tokens,
        rolled_up)
    SELECT now() - n * interval '1 second', 'completions', 'proj_' || mod(n, 50), 'key_' || mod(n, 200), 'm', '',
        'completed', false, 100, 0, 20, 0, 0, 0, 'req_' || md5(n::text), 128, true
    FROM generate_series(1, %s) AS n
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url = stack.enter_context(Postgres()).new_database()
        program, env = release.unpack(release.RELEASE, folder / "code")
        model = tiny.save_model(folder / "model", "llama")
        old = stack.enter_context(Replica(folder / "old", model, env | {"DATABASE_URL": url}, program=program)).ready()
        with psycopg.connect(url) as connection:
            connection.execute(FILL, [rows])
        _, key = old.new_project(limits={"tokens_per_day": 10**9})

        statuses, waits = Counter(), []
        with ThreadPoolExecutor() as pool:
            started, migration = time.monotonic(), pool.submit(manage, folder, {"DATABASE_URL": url}, "migrate")
            is_last = False
            while not is_last:
                is_last, sent = migration.done(), time.monotonic()
                statuses[old.ask(key).status_code] += 1
                waits.append(time.monotonic() - sent)
        seconds = time.monotonic() - started
        print(migration.result().stdout + migration.result().stderr)
        billed = old.billed(key)[0]
    print(f"{rows:,} rows migrated in {seconds:.1f} s, the command's start included.")
    print(f"Meanwhile the release answered {dict(statuses)} and billed {billed}. The slowest took {max(waits):.2f} s.")
    sys.exit(migration.result().returncode != 0 or statuses != {200: billed})


if __name__ == "__main__":
    main()
