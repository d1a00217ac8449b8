"""Money is counted in whole picodollars, so that every sum is exact on every database."""

from decimal import Decimal
from typing import NamedTuple

PICODOLLARS_PER_CENT = 10**10
PRICE_DECIMALS = 6  # a millionth of a dollar for a million tokens is a picodollar for one
MAX_PRICE = Decimal(1_000_000)


class Prices(NamedTuple):
    """Picodollars a token."""

    input: int = 0
    cached_input: int = 0
    output: int = 0

    def cost(self, prompt_tokens: int, cached_tokens: int, generated_tokens: int) -> int:
        uncached_tokens = prompt_tokens - cached_tokens
        return uncached_tokens * self.input + cached_tokens * self.cached_input + generated_tokens * self.output

    def highest_cost(self, prompt_tokens: int, generated_tokens: int) -> int:
        """The most that a request can cost, whatever part of its prompt turns out to be cached."""
        return prompt_tokens * max(self.input, self.cached_input) + generated_tokens * self.output


def dollars(picodollars: int) -> Decimal:
    return Decimal(picodollars).scaleb(-12)


def cents(picodollars: int) -> Decimal:
    return dollars(picodollars) * 100


def dollars_per_million(picodollars_per_token: int) -> Decimal:
    return Decimal(picodollars_per_token).scaleb(-PRICE_DECIMALS)


def picodollars_per_token(per_million: Decimal) -> int:
    return int(per_million.scaleb(PRICE_DECIMALS))
