"""The fields that completions and chat share: sampling, stopping and guided output."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta

from tokenloft_apps.errors import ApiError
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.prompts import PromptBody
from tokenloft_engine import SamplingParams

if TYPE_CHECKING:
    from tokenloft_engine import Engine
    from tokenloft_engine.sampling.guided import GrammarKind

MAX_CHOICES, MAX_STOPS, MAX_STOP_LENGTH = 128, 64, 1024
_MAX_TOKEN_IDS = 4096  # in logit_bias and stop_token_ids, which every step goes through

Stop = Annotated[str, Meta(max_length=MAX_STOP_LENGTH)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]

# Fields of SamplingParams that need no translating. Their defaults and ranges stand there.
_AS_THEY_ARE = (
    *("min_tokens", "ignore_eos", "include_stop_str_in_output", "skip_special_tokens"),
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("typical_p", "top_a", "tfs", "eta_cutoff", "epsilon_cutoff", "xtc_threshold", "xtc_probability"),
    *(
        "dynatemp_min",
        "dynatemp_max",
        "dynatemp_exponent",
        "dry_multiplier",
        "dry_base",
        "dry_allowed_length",
        "dry_range",
    ),
)
# Other servers act on these, so ignoring them would give a wrong answer without a word.
_UNSUPPORTED = ("use_beam_search", "prompt_logprobs", "allowed_token_ids", "bad_words", "mirostat_mode")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class JsonSchemaFormat(msgspec.Struct):
    schema: Any = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"] | None = None
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(msgspec.Struct):
    json: Any = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    structural_tag: Any = None


class Guidance(NamedTuple):
    kind: "GrammarKind"
    source: Any
    param: str


class GenerationBody(PromptBody, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: int | None = None
    echo: bool = False
    return_tokens_as_token_ids: bool | None = None

    max_tokens: Annotated[int, Meta(ge=-1)] = -1  # -1 is as if left out
    max_completion_tokens: Annotated[int, Meta(ge=-1)] = -1
    min_tokens: int | None = None
    stop: Stop | Stops = []
    stop_token_ids: Annotated[list[int], Meta(max_length=_MAX_TOKEN_IDS)] = []
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    seed: int = -1  # -1 is random
    logit_bias: Annotated[dict[int, float], Meta(max_length=_MAX_TOKEN_IDS)] = {}
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    typical_p: float | None = None
    top_a: float | None = None
    tfs: float | None = None
    eta_cutoff: float | None = None
    epsilon_cutoff: float | None = None
    dynatemp_min: float | None = None
    dynatemp_max: float | None = None
    dynatemp_exponent: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_range: int | None = None
    dry_sequence_breakers: Stops = msgspec.field(default_factory=lambda: ["\n", ":", '"', "*"])
    xtc_threshold: float | None = None
    xtc_probability: float | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    use_beam_search: Any = None
    prompt_logprobs: Any = None
    allowed_token_ids: Any = None
    bad_words: Any = None
    mirostat_mode: Any = None

    @property
    def token_limit(self) -> int | None:
        return next((limit for limit in (self.max_completion_tokens, self.max_tokens) if limit >= 0), None)

    def refuse(self, *fields: str, instead: str = "") -> None:
        for field in fields:
            if getattr(self, field):
                raise ApiError(400, f"{field} is not supported.{instead}", param=field, code="unsupported_parameter")

    def sampling(self, engine: "Engine", **more: Any) -> SamplingParams:
        self.refuse(*_UNSUPPORTED)
        if self.best_of not in (None, 1, self.n):
            self.refuse("best_of", instead=" Ask for n choices with logprobs, and pick one.")
        # After another letter, because SentencePiece spells the start of a text differently.
        breakers = (engine.tokenizer.encode(f"a{text}", False)[-1] for text in self.dry_sequence_breakers if text)
        return SamplingParams(
            seed=None if self.seed == -1 else self.seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=frozenset(self.stop_token_ids),
            logit_bias=self.logit_bias,
            dry_sequence_breaker_ids=frozenset(breakers if self.dry_multiplier else ()),
            **{name: value for name in _AS_THEY_ARE if (value := getattr(self, name)) is not None},
            **more,
        )

    def guidance(self) -> Guidance | None:
        """The one constraint on the output, in whichever dialect it came."""
        outputs, form = self.structured_outputs or StructuredOutputs(), self.response_format or ResponseFormat()
        if outputs.structural_tag:
            raise invalid("structured_outputs", "structural_tag is not supported.")
        schema = form.json_schema.schema if form.json_schema and form.type == "json_schema" else None
        if form.type == "json_schema" and schema is None:
            raise invalid("response_format", "json_schema.schema is required.")
        any_object = {"type": "object"}
        offered = [
            Guidance("json", any_object if form.type == "json_object" else schema, "response_format"),
            Guidance("json", any_object if outputs.json_object else None, "structured_outputs"),
        ]
        kinds: tuple[GrammarKind, ...] = ("json", "regex", "choice", "grammar")
        offered += [Guidance(kind, getattr(outputs, kind), "structured_outputs") for kind in kinds]
        offered += [Guidance(kind, getattr(self, f"guided_{kind}"), f"guided_{kind}") for kind in kinds]
        given = [guidance for guidance in offered if guidance.source is not None]
        if len(given) > 1:
            raise invalid(given[1].param, f"only one constraint can guide the output, and {given[0].param} has one.")
        return given[0] if given else None
