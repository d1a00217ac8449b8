"""The overview and the usage list, against sums made from the ledger's rows one by one."""

import csv
import random
import statistics
from datetime import UTC, datetime, timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from tests.apps.dashboard.conftest import bill, store_adapter
from tests.apps.usage.pretend import charge
from tokenloft_apps.tenants import services
from tokenloft_apps.usage.rollups import roll_up_batch

START = datetime(2025, 3, 1, tzinfo=UTC)
USAGE = "/admin/usage/entry/"


@pytest.fixture
def ledger(issue):
    chance, keys = random.Random(0), [issue(name=f"key {n}").key for n in range(8)]
    entries = [
        bill(
            chance.choice(keys),
            request_id=f"req_{n}",
            started_at=START + timedelta(hours=chance.uniform(-24, 6 * 24)),
            model=chance.choice("ab"),
            outcome=chance.choice(["completed", "completed", "cancelled", "error", "interrupted"]),
            prompt_tokens=chance.randint(10, 99),
            cached_tokens=chance.randint(0, 9),
            generated_tokens=chance.randint(0, 99),
            first_token_ms=chance.choice([None, chance.randint(1, 500), chance.randint(1, 500)]),
            duration_ms=chance.randint(500, 900),
            input_price=chance.choice([2, 3]) * 10**6,
            output_price=7 * 10**6,
        )
        for n in range(200)
    ]
    roll_up_batch(120)
    return entries


def test_the_charts_equal_the_ledger(operator, ledger):
    query = {"range": "days", "first": "2025-03-01", "last": "2025-03-05"}
    data = operator.get("/admin/", query | {"by": "model"}).context["chart_data"]
    assert (len(data["buckets"]), len(data["series"])) == (5, 2)
    for series in data["series"]:
        for day in range(5):
            rows = [e for e in ledger if e.model == series["name"] and (e.started_at - START).days == day]
            timed = [e for e in rows if e.first_token_ms]
            expected = {
                "requests": len(rows),
                "tokens": sum(e.prompt_tokens + e.generated_tokens for e in rows),
                "errors": sum(e.outcome in ("error", "interrupted") for e in rows),
                "cost": sum((e.prompt_tokens - e.cached_tokens) * e.input_price / 1e12 for e in rows)
                + sum(e.generated_tokens * 7e-6 for e in rows),
                "first_token": statistics.mean(e.first_token_ms for e in timed),
                "duration": statistics.mean(e.duration_ms for e in timed),
            }
            assert {measure: series[measure][day] for measure in expected} == pytest.approx(expected)

    by_key = operator.get("/admin/", query | {"by": "key_id"}).context["chart_data"]["series"]
    assert by_key[-1]["name"] == "3 others"
    tokens = [sum(series["tokens"]) for series in by_key]
    assert tokens[:-1] == sorted(tokens[:-1], reverse=True)
    assert sum(tokens) == sum(sum(series["tokens"]) for series in data["series"])


@pytest.mark.parametrize(
    "query",
    [
        {"range": "ever"},
        {"by": "digest"},
        *({"range": "days", "first": day} for day in ("", "0001-01-01", "9999-12-31")),
    ],
)
def test_a_range_that_makes_no_sense_is_explained(operator, issue, query):
    bill(issue().key)
    assert "errornote" in operator.get("/admin/", query).text


def test_first_steps_give_way_to_charts_and_budget_warnings(operator, issue, project, actor):
    assert "Three steps" in operator.get("/admin/").text
    services.update_project(actor, project, tokens_per_month=1000)
    for name, limit in ("near", 400), ("far", 401):
        charge(bill(issue(name=name, tokens_per_day=limit).key), 300, 0)
    page = operator.get("/admin/")
    assert "Three steps" not in page.text
    assert [row["name"] for row in page.context["near_budget"]] == ["team: near"]


def test_the_list_and_its_export_take_the_same_filters_and_count_nothing(operator, ledger):
    query = {"model": "a", "outcome": "completed", "from": "2025-03-02", "to": "2025-03-04"}
    chosen = [e for e in ledger if (e.model, e.outcome) == ("a", "completed") and 1 <= (e.started_at - START).days <= 3]
    expected = [entry.request_id for entry in sorted(chosen, key=lambda entry: entry.started_at)]
    assert len(expected) > 5
    with CaptureQueriesContext(connection) as queries:
        page = operator.get(USAGE, query)
    assert [entry.request_id for entry in page.context["cl"].result_list] == expected[::-1]
    assert not any("COUNT(" in each["sql"] and "usage_entry" in each["sql"] for each in queries)

    lines = b"".join(operator.get(page.context["list_links"]["Export CSV"]).streaming_content).decode("utf-8-sig")
    assert [row["request_id"] for row in csv.DictReader(lines.splitlines())] == expected
    assert list(operator.get(USAGE, {"q": "req_7"}).context["cl"].result_list) == [ledger[7]]
    assert operator.get(f"{USAGE}export/", {"to": "9999-12-31"}).status_code == 400


def test_a_projects_own_adapter_does_not_count_as_the_shared_one(operator, issue, project, actor):
    store_adapter(project, "tuned"), store_adapter(None, "tuned")
    bill(issue().key, adapter="tuned", prompt_tokens=11)
    bill(issue(services.create_project(actor, name="other")).key, adapter="tuned", prompt_tokens=22)
    own = operator.get("/admin/adapters/adapter/", {"project_id": project.id}).text
    assert ("11 tokens" in own, "22 tokens" in own) == (True, False)
    assert "22 tokens" in operator.get("/admin/adapters/adapter/").text
