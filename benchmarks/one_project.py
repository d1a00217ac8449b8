"""Requests a second for one project on two replicas, with 1 ms added to each round trip to PostgreSQL.

    python -m benchmarks.one_project [--seconds 20] [--rounds 3] [--clients 64]

The release and the working tree take turns, each with a database of its own. The model is tiny and each request makes
one token, so the time goes to HTTP and the ledger. Exits with 1 below the target, or if a ledger is wrong.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks import release
from tests import tiny
from tests.e2e.server import MANAGE
from tests.production.programs import Postgres, Redis
from tests.production.replicas import ENDLESS, Replica
from tests.production.wire import Wire

TARGET = 4.0
LIMITS = dict.fromkeys(("requests_per_minute", "tokens_per_minute", "concurrent_requests", "tokens_per_day"), 10**9)
USUAL_TIMEOUTS = {"TOKENLOFT_LEASE_SECONDS": "", "TOKENLOFT_DATABASE_TIMEOUT_SECONDS": "", "TOKENLOFT_LOG_FORMAT": ""}


async def keep_asking(port, key, until):
    """Returns how many were answered. Plain sockets, since a client library would cost as much as the server."""
    body = json.dumps(ENDLESS | {"model": "m", "max_tokens": 1, "temperature": 0})
    headers = f"Host: x\r\nx-api-key: {key}\r\nContent-Length: {len(body)}"
    request = f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    answered = 0
    while time.monotonic() < until:
        writer.write(request.encode())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        reply = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        if not head.startswith(b"http/1.1 200"):
            raise RuntimeError(reply)
        answered += 1
    writer.close()
    return answered


async def requests_a_second(replicas, clients, seconds):
    _, key = replicas[0].new_project(limits=LIMITS)
    started = time.monotonic()
    answered = sum(
        await asyncio.gather(*(keep_asking(replicas[n % 2].port, key, started + seconds) for n in range(clients)))
    )
    rate = answered / (time.monotonic() - started)
    if (billed := replicas[1].billed(key)) != (answered, 4 * answered, answered):
        raise RuntimeError(f"{answered} requests were answered, and the ledger has {billed}")
    return rate


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--delay-ms", type=float, default=1)
    options = parser.parse_args()

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres, redis = stack.enter_context(Postgres()), stack.enter_context(Redis())
        wire = Wire(postgres.port, options.delay_ms / 1000, keeps_trips=False)
        relay = multiprocessing.get_context("fork").Process(target=wire.serve_forever)  # away from the clients' GIL
        relay.start()
        stack.callback(relay.kill)
        model = tiny.save_model(folder / "model", "llama")

        clusters = {}
        versions = {"release": release.unpack(release.RELEASE, folder / "code"), "now": (MANAGE, {})}
        for number, (name, (program, env)) in enumerate(versions.items()):
            env |= USUAL_TIMEOUTS | {"DATABASE_URL": wire.url(postgres.new_database()), "REDIS_URL": redis.url(number)}
            start = (Replica(folder / f"{name}-{n}", model, env, program=program) for n in range(2))
            clusters[name] = [stack.enter_context(replica).ready() for replica in start]
            asyncio.run(requests_a_second(clusters[name], options.clients, 1))  # to warm up

        ratios = []
        for _ in range(options.rounds):
            before, now = (
                asyncio.run(requests_a_second(each, options.clients, options.seconds)) for each in clusters.values()
            )
            ratios.append(now / before)
            print(f"requests a second: release {before:.0f}, now {now:.0f}", flush=True)
    print(f"{statistics.median(ratios):.2f} times the release's (target {TARGET:g})")
    sys.exit(statistics.median(ratios) < TARGET)


if __name__ == "__main__":
    main()
