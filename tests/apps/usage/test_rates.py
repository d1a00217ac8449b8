import asyncio

import pytest

from tests.apps.usage.pretend import Generation, begin, complete

pytestmark = pytest.mark.usefixtures("clock")


async def test_requests_a_minute(key_with, clock):
    key = await key_with(requests_per_minute=7)
    results = await asyncio.gather(*(complete(key, 4, (1,)) for _ in range(8)))
    [refusal] = [result for result in results if not isinstance(result, Generation)]
    remaining = [each.meter.headers["x-ratelimit-remaining-requests"] for each in results if each is not refusal]
    assert sorted(remaining) == list("0123456")
    assert (refusal.status, refusal.code) == (429, "rate_limit_exceeded")
    assert refusal.headers == {
        "retry-after": "9",
        "retry-after-ms": "8572",
        "x-ratelimit-limit-requests": "7",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": "1m0s",
    }
    clock.advance(milliseconds=8571)
    assert (await complete(key)).status == 429
    clock.advance(milliseconds=1)
    assert (await complete(key)).made == [36]


async def test_generated_tokens_run_up_a_debt_but_are_never_cut(key_with, clock):
    key = await key_with(tokens_per_minute=60)
    generation = await complete(key, 10, (290,))
    assert (generation.made, generation.meter.headers["x-ratelimit-remaining-tokens"]) == ([290], "50")
    assert (await complete(key, 4)).headers["retry-after"] == "245"
    clock.advance(seconds=245)
    assert (await complete(key, 4)).made == [36]


async def test_a_prompt_above_the_limit_is_told_not_to_retry(key_with):
    refusal = await complete(await key_with(tokens_per_minute=60), 60)
    assert (refusal.headers["x-should-retry"], "retry-after" in refusal.headers) == ("false", False)
    assert "never fit" in refusal.message


async def test_the_tighter_limit_is_shown_and_a_refusal_uses_up_nothing(key_with, limit_project):
    await limit_project(requests_per_minute=3)
    tight, loose = await key_with(requests_per_minute=1), await key_with(requests_per_minute=100)
    assert (await complete(tight)).meter.headers["x-ratelimit-limit-requests"] == "1"
    assert "key's" in (await complete(tight)).message
    assert (await complete(loose)).meter.headers["x-ratelimit-remaining-requests"] == "1"
    await complete(loose)
    assert "project's" in (await complete(loose)).message


@pytest.mark.parametrize("outcome", ["completed", "cancelled", "error"])
async def test_every_ending_returns_the_slot(key_with, limit_project, outcome):
    await limit_project(concurrent_requests=2)
    key, other = await key_with(concurrent_requests=1), await key_with()
    running = await begin(key)
    assert "key's concurrent_requests" in (await complete(key)).message
    await begin(other)
    assert "project's concurrent_requests" in (await complete(other)).message
    await running.meter.settle(outcome)
    assert (await complete(key)).made == [36]
