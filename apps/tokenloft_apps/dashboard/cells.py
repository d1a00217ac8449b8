"""Small pieces of HTML for tables and panels. Each escapes the text that it is given."""

from datetime import UTC, datetime
from typing import Literal

from django.utils.html import format_html
from django.utils.safestring import SafeString

from tokenloft_apps.registry.prices import dollars

Tone = Literal["good", "busy", "bad", "idle"]

NONE = "\N{EN DASH}"


def badge(text: str, tone: Tone) -> SafeString:
    return format_html('<span class="badge {}">{}</span>', tone, text)


def meter(done: float, total: float, label: str = "", tone: Tone = "good") -> SafeString:
    percent = min(round(100 * done / total), 100) if total else 100
    return format_html(
        '<div class="meter {0}"><span>{1}</span><div role="progressbar" aria-label="{1}" aria-valuenow="{2}">'
        '<div style="width: {2}%"></div></div></div>',
        *(tone, label or f"{done:,} of {total:,}", percent),
    )


def when(moment: datetime | None, pattern: str = "%Y-%m-%d %H:%M") -> SafeString:
    if moment is None:
        return format_html("{}", NONE)
    moment = moment.astimezone(UTC)
    return format_html('<time datetime="{}" title="UTC">{}</time>', moment.isoformat(), moment.strftime(pattern))


def two_lines(main: object, beneath: object) -> SafeString:
    return format_html('<div class="two-lines"><span>{}</span><small>{}</small></div>', main, beneath)


def money(picodollars: int) -> str:
    """Cents, or two significant digits of an amount that is less than one."""
    amount = dollars(picodollars)
    return f"${amount:,.{max(2, 1 - amount.adjusted()) if amount else 2}f}"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return NONE
    return f"{milliseconds:.0f} ms" if milliseconds < 1000 else f"{milliseconds / 1000:,.1f} s"
