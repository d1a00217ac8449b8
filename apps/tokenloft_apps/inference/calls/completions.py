"""POST /v1/completions"""

from dataclasses import replace

from tokenloft_apps.inference.calls.base import GenerationCall, Json
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.prompts import MAX_PROMPTS, Prompts, each_prompt, naming_prompt, refuse_fields
from tokenloft_engine import Delta, Request
from tokenloft_engine.text.reply import ReplyFormat

DEFAULT_MAX_TOKENS = 16


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Prompts
    logprobs: int | None = None
    suffix: str | None = None


class CompletionCall(GenerationCall):
    body: CompletionBody
    body_type = CompletionBody
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    takes_many_prompts = True

    def __init__(self, body: CompletionBody, request_id: str) -> None:
        super().__init__(body, request_id)
        self._constraint = body.constraint()

    @property
    def is_quick(self) -> bool:
        body = self.body
        return self.is_small and isinstance(body.prompt, str) and body.n == 1 and self._constraint is None

    def prepare(self) -> list[Request]:
        body, engine, limit = self.body, self.target.base.engine, self.body.token_limit
        refuse_fields(body, "suffix")
        prompts = each_prompt(body.prompt, "prompt")
        if len(prompts) * body.n > MAX_PROMPTS:
            raise invalid("n", f"{len(prompts)} prompts with {body.n} choices each are more than {MAX_PROMPTS}.")
        constraint = self._constraint
        grammar = engine.grammars.compile_reply(ReplyFormat(guided=True), constraint) if constraint else None
        # The prompts share one set of parameters, which may be large. The pipeline applies a model's own default limit.
        uses_default = limit is None and "max_tokens" not in self.target.sampling_defaults
        limit = max(DEFAULT_MAX_TOKENS, body.min_tokens or 0) if uses_default else limit
        params = body.sampling(self.target, max_tokens=limit, logprobs=body.logprobs)
        to_the_end = replace(params, max_tokens=None) if uses_default else params

        requests, spare = [], self.target.virtual_tokens + (1 if limit is None else limit)
        for number, prompt in enumerate(prompts):
            with naming_prompt("prompt", number, len(prompts)):
                ids = body.token_ids(engine, prompt, "prompt", spare)
            fitting = params if len(ids) + spare <= engine.max_model_len else to_the_end
            requests.append(Request("", ids, fitting, echo=self._echo(prompt, ids), grammar=grammar))
        return requests

    def choice(self, index: int, delta: Delta) -> Json:
        return {
            "index": index,
            "text": delta.text,
            "logprobs": None if self.body.logprobs is None else self.logprob_writer.for_completion(delta.logprobs),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }

    def _echo(self, prompt: str | list[int], ids: tuple[int, ...]) -> str | None:
        if not self.body.echo:
            return None
        tokenizer, special = self.target.base.engine.tokenizer, self.body.add_special_tokens is not False
        is_whole = isinstance(prompt, str) and not (
            self.body.truncate_prompt_tokens and len(tokenizer.encode(prompt, special, enough=len(ids) + 1)) > len(ids)
        )
        return str(prompt) if is_whole else tokenizer.decode(ids)
