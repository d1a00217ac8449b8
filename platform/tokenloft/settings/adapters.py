"""The limits on adapters."""

from tokenloft.environment import number

MAX_ADAPTER_BYTES = number("TOKENLOFT_MAX_ADAPTER_BYTES", 2**30)
MAX_ADAPTERS_PER_PROJECT = number("TOKENLOFT_MAX_ADAPTERS_PER_PROJECT", 1000)
