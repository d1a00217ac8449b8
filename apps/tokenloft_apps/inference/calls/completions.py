"""POST /v1/completions"""

from tokenloft_apps.inference.calls.base import GenerationCall, Json
from tokenloft_apps.inference.wire.generation import GenerationBody
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.prompts import MAX_PROMPTS, Prompts, each_prompt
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

    @property
    def is_quick(self) -> bool:
        body = self.body
        return self.is_small and isinstance(body.prompt, str) and body.n == 1 and body.guidance() is None

    def prepare(self) -> list[Request]:
        body, engine, limit = self.body, self.target.base.engine, self.body.token_limit
        body.refuse("suffix")
        prompts, default_limit = each_prompt(body.prompt, "prompt"), max(DEFAULT_MAX_TOKENS, body.min_tokens or 0)
        if len(prompts) * body.n > MAX_PROMPTS:
            raise invalid("n", f"{len(prompts)} prompts with {body.n} choices each are more than {MAX_PROMPTS}.")
        constraint = body.constraint()
        grammar = engine.grammars.compile_reply(ReplyFormat(guided=True), constraint) if constraint else None

        requests = []
        for prompt in prompts:
            ids = body.token_ids(
                engine, prompt, "prompt", self.target.virtual_tokens + (default_limit if limit is None else limit)
            )
            is_near_the_end = len(ids) + self.target.virtual_tokens + default_limit > engine.max_model_len
            max_tokens = default_limit if limit is None and not is_near_the_end else limit
            params = body.sampling(self.target, max_tokens=max_tokens, logprobs=body.logprobs)
            requests.append(Request("", ids, params, echo=self._echo(prompt, ids), grammar=grammar))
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
        engine = self.target.base.engine
        is_whole = isinstance(prompt, str) and not (
            self.body.truncate_prompt_tokens and len(self.body.encode(engine, prompt)) > len(ids)
        )
        return str(prompt) if is_whole else engine.tokenizer.decode(ids)
