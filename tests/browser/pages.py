"""Steps that many browser tests take."""

import re

QUESTION = "the quick <b>brown</b> fox"  # the tiny model's greedy reply to it does not begin with <think>


def click(page, *names):
    """Links and buttons, one page after another. An icon's name may come before a link's."""
    for name in names:
        exactly = re.compile(rf"^([a-z_]+ )?{re.escape(name)}$")
        with page.expect_navigation():
            page.get_by_role("link", name=exactly).or_(page.get_by_role("button", name=exactly)).first.click()


def row(page, text):
    return page.locator("#result_list tbody tr").filter(has_text=text)


def pick(page, text):
    """Adds to the page's one field of several choices."""
    page.locator(".select2-search__field").fill(text)
    page.get_by_role("option", name=text).last.click()


def choose(page, label, option):
    """From a menu that decides what the page shows."""
    with page.expect_navigation():
        page.get_by_label(label, exact=True).select_option(label=option)
