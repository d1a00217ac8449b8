import asyncio

from tests.apps.registry.conftest import until
from tokenloft_apps import database
from tokenloft_apps.operations import reporter
from tokenloft_apps.registry import replicas


async def test_a_report_that_fails_is_logged_and_the_next_is_stored(transactional_db, runtime, monkeypatch, caplog):
    reports = []

    def figures(runtime):
        reports.append(runtime)
        if len(reports) == 1:
            raise RuntimeError("dictionary changed size during iteration")
        return []

    monkeypatch.setattr(reporter, "engine_figures", figures)
    monkeypatch.setattr(reporter, "REPORT_SECONDS", 0.01)
    reporting = asyncio.create_task(reporter.keep_reporting(runtime, port=1))
    await until(lambda: len(reports) > 2)
    reporting.cancel()
    await database.wait_for_writes()
    assert [replica.id for replica in await database.read(replicas.alive)] == [replicas.SERVER_ID]
    assert "changed size" in caplog.text
