"""A request as the scheduler sees it: some tokens, of which the first few are computed."""

import hashlib
import json
import math
from array import array
from typing import NamedTuple

from tokenloft_engine.request import Request


class Sequence:
    def __init__(self, request: Request, max_tokens: int, *, divisible: bool = True) -> None:
        self.request = request
        self.virtual = request.adapter.virtual_tokens if request.adapter else 0
        self.tokens = [0] * self.virtual + list(request.prompt)  # the zeros stand for a prompt adapter's embeddings
        self.prompt_end = len(self.tokens)
        self.max_tokens = max_tokens
        self.allowance = math.inf if request.allowance is None else request.allowance
        self.divisible = divisible  # false for an encoder, whose tokens all attend to each other
        # Outputs from this position on are still needed, so the prefix cache may not stand in for them.
        self.needed_from: float = math.inf if divisible else 0

        self.computed = 0
        self.pages: list[int] = []
        self.adapter_slot = 0
        # For recurrent layers: where the state after `computed` tokens is, and where the next step will write one.
        self.state_slots: tuple[int | None, int | None] = None, None
        self.cached_tokens: int | None = None
        self.arrival = 0
        self.charged = 0  # the furthest it has been computed: doing that again after pre-emption is free
        self.admitted_at = 0  # its length when it last started running

        identity = json.dumps([request.tenant, request.adapter and request.adapter.digest, request.cache_salt])
        self._hashes = [hashlib.sha256(identity.encode()).digest()]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_end

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def paused(self) -> bool:
        return self.allowance <= self.generated < self.max_tokens

    def page_hash(self, index: int, page_size: int) -> bytes:
        """Identifies a full page by everything that its keys and values depend on."""
        while (page := len(self._hashes) - 1) <= index:
            tokens = array("i", self.tokens[page * page_size : (page + 1) * page_size])
            self._hashes.append(hashlib.sha256(self._hashes[-1] + tokens.tobytes()).digest())
        return self._hashes[index + 1]

    def drop_last_token(self, page_size: int) -> None:
        self.tokens.pop()
        del self._hashes[len(self.tokens) // page_size + 1 :]


class Chunk(NamedTuple):
    """The positions of one sequence that a step computes."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()  # guesses at the tokens that follow, computed along with them

    @property
    def reaches_end(self) -> bool:
        return self.end == len(self.sequence.tokens)
