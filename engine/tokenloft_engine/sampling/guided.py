"""Guided output: llguidance says which tokens a grammar allows next."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from tokenloft_engine.errors import RequestError
from tokenloft_engine.text.tokenizer import Tokenizer
from tokenloft_engine.text.tool_formats import ToolFormat

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

GrammarKind = Literal["json", "regex", "choice", "grammar", "lark"]

# One space after a separator and no other whitespace: a model that loves newlines cannot stall on them.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Nothing may follow."""
        return self._matcher.is_stopped()

    def allowed(self) -> NDArray[np.uint8]:
        """A bit for each token, lowest first."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return bits

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RequestError(f"The grammar could not be followed: {_first_line(self._matcher.get_error())}")


class Grammar:
    """A compiled grammar, which any number of sequences can start from."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    def start(self) -> Guide:
        return Guide(self._matcher.deep_copy())


class GrammarCompiler:
    """Compiles for one model. It releases the GIL while it works, so call it from a thread other than the engine's."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | None = None

    def prepare(self) -> "LLTokenizer":
        """Builds the token index. That holds the GIL for a second or so: a server does it before it serves."""
        import llguidance

        if self._vocabulary is None:
            tokenizer, eos_ids = self._tokenizer, sorted(self._tokenizer.eos_ids) or None
            size = max(tokenizer.vocab_size, tokenizer.known_tokens)
            self._vocabulary = llguidance.LLTokenizer(tokenizer.to_json(), n_vocab=size, eos_token=eos_ids)
        return self._vocabulary

    def compile(self, kind: GrammarKind, source: Any, param: str | None = None) -> Grammar:
        """`source` is a JSON schema, a regular expression, a list of strings, or a Lark or GBNF grammar."""
        import llguidance

        try:
            if kind == "json":
                source = _bounded(source)
            elif not source:
                raise ValueError("it is empty")
            text = source if isinstance(source, str) else json.dumps(source, ensure_ascii=False)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(
                self.prepare(), llguidance.grammar_from(kind, text), log_level=0, limits=limits
            )
            matcher.compute_bitmask()  # some faults show only here, and the first mask is the dearest
            if matcher.is_error():
                raise ValueError(matcher.get_error())
        except (ValueError, RecursionError) as error:
            raise RequestError(f"{param or 'The grammar'} cannot be used: {_first_line(str(error))}", param) from None
        return Grammar(matcher)

    def compile_calls(
        self, tool_format: ToolFormat, parameters: Mapping[str, Any], many: bool, otherwise: Any = None
    ) -> Grammar:
        """Calls to the functions that `parameters` names. With `otherwise`, JSON of that schema may come instead."""
        schemas = {name: _bounded((each or _NO_ARGUMENTS) | {"type": "object"}) for name, each in parameters.items()}
        start = "calls" if otherwise is None else f"calls | answer\nanswer: %json {json.dumps(_bounded(otherwise))}"
        return self.compile(
            "lark", f"start: {start}\n{tool_format.grammar(schemas, many, self._tokenizer.added_ids)}", "tools"
        )


def _bounded(schema: Any) -> dict[str, Any]:
    """The schema with our options in place of any of its own, which could loosen it."""
    schema = json.loads(schema) if isinstance(schema, str) else schema
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    return {**schema, "x-guidance": _JSON_STYLE}


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0][:300]
