"""One real server and one Chromium. They last for this package only, because Playwright occupies the event loop."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.e2e.server import serve

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if path is None:
        pytest.skip("chromium is not installed, so the dashboard is not tested in a browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture(scope="package")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="package")
def server(browser, home, checkpoints):
    with serve(home, checkpoints("llama"), "--kv-cache-tokens", 4096) as server:
        yield server


@pytest.fixture
def log_in(browser, server, home):
    """Gives a page, by default the first run's operator's. A script's error or a missing asset fails the test."""
    contexts, problems = [], []

    def check(reply):
        is_missing_asset = "/static/" in reply.url and reply.status >= 400
        if is_missing_asset or reply.status >= 500:
            problems.append(f"{reply.status} {reply.url}")

    def log_in(username="admin", password=None):
        password = password or re.search(r"Password: +(\S+)", (home / "credentials.txt").read_text())[1]
        contexts.append(browser.new_context(base_url=server.url, permissions=["clipboard-read", "clipboard-write"]))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
        page.on("response", check)
        page.goto("/")
        page.get_by_label("Username").fill(username)
        page.get_by_label("Password").fill(password)
        page.get_by_role("button", name="Log in").click()
        expect(page).to_have_title(re.compile("Overview"))
        return page

    yield log_in
    for context in contexts:
        context.close()
    assert not problems
