"""Replicas share no writer thread, so only the database's locks keep them within one limit."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from django.db import connection, transaction

from tests.apps.usage.pretend import work
from tokenloft_apps.errors import ApiError
from tokenloft_apps.tenants import services
from tokenloft_apps.tenants.authentication import caller_of
from tokenloft_apps.usage import ledger
from tokenloft_apps.usage.allowances import Demand
from tokenloft_apps.usage.models import Entry


def race(callers, request):
    def replica(caller):
        with closing(connection):
            for _ in range(10):
                with suppress(ApiError):
                    request(caller)

    with ThreadPoolExecutor(len(callers)) as pool:
        list(pool.map(replica, callers))


def admit(caller):
    return transaction.atomic(ledger.open_entry)(caller, work(prompt=1), Demand(3, 1), "replica")


def test_replicas_share_one_budget(project, actor, issue, clock):
    def request(caller):
        entry_id, first, _ = admit(caller)
        more = transaction.atomic(ledger.regrant)(entry_id, first, first, Demand(5, 1)).tokens
        transaction.atomic(ledger.close_entry)(ledger.Closing(entry_id, "completed", caller, first + more))

    services.update_project(actor, project, tokens_per_day=200)
    race([caller_of(issue().key) for _ in range(6)], request)
    assert sum(entry.prompt_tokens + entry.generated_tokens for entry in Entry.objects.all()) in (199, 200)


@pytest.mark.parametrize("limit", ["concurrent_requests", "requests_per_minute"])
def test_replicas_share_one_rate(project, actor, issue, clock, limit):
    services.update_project(actor, project, **{limit: 17})
    race([caller_of(issue().key) for _ in range(6)], admit)
    assert Entry.objects.count() == 17
