"""The one place where a sequence's tokens become text, offsets and a finish reason."""

from dataclasses import replace

from torch import Tensor

from tokenloft_engine.execution.speculation import Drafter
from tokenloft_engine.request import CAPPED, Delta, FinishReason, TokenLogprob
from tokenloft_engine.sampling.sampler import Sampler
from tokenloft_engine.scheduling.sequence import Sequence
from tokenloft_engine.text.detokenizer import Detokenizer, locate_tokens
from tokenloft_engine.text.stops import Scanner
from tokenloft_engine.text.tokenizer import Tokenizer


class Generation:
    """All that the engine knows about a request beyond what the scheduler needs."""

    def __init__(self, sequence: Sequence, tokenizer: Tokenizer) -> None:
        self.sequence, self.request, self.params = sequence, sequence.request, sequence.request.params
        self.sampler = Sampler(sequence, tokenizer.eos_ids)
        self.drafter = None if self.request.grammar else Drafter(sequence)  # a grammar cannot mask ahead of itself
        self.scores_prompt = self.request.echo is not None and self.params.logprobs is not None
        self.prompt_logprobs = [TokenLogprob(self.request.prompt[0], None)] if self.scores_prompt else []
        self.pooled: Tensor | None = None  # an embedding in the making
        self.failure_at_limit: str | None = None
        self._own_limit = sequence.max_tokens

        hidden = tokenizer.special_ids - self.params.kept_special_tokens if self.params.skip_special_tokens else ()
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, hidden)
        self._stops = Scanner(self.params.stop)
        self._echo = self.request.echo
        self._length = len(self._echo or "")  # of the text so far, whether sent or held back

    def add_token(self, token: int, logprob: TokenLogprob | None) -> Delta:
        sequence, params, guide = self.sequence, self.params, self.sampler.guide
        sequence.tokens.append(token)
        logprobs = (replace(logprob, offset=self._length),) if logprob else ()
        delta = Delta(self.request.id, (token,), logprobs=logprobs)

        is_eos = token in self._tokenizer.eos_ids
        if token in self.sampler.end_ids or (guide and is_eos):
            text = self._detokenizer.add(token) if params.include_stop_str_in_output else ""
            stop_reason = token if token in params.stop_token_ids else None
            return self._send(replace(delta, stop_reason=stop_reason), self._stops.flush() + text, "stop")

        text = self._detokenizer.add(token)
        self._length += len(text)
        if sequence.generated > params.min_tokens:
            text, stop, _ = self._stops.feed(text)
            if stop:
                return self._send(
                    replace(delta, stop_reason=stop), text + stop * params.include_stop_str_in_output, "stop"
                )
        if guide:
            guide.advance(token)
            if guide.complete:
                return self._send(delta, text + self._stops.flush(), "stop")
        if sequence.generated >= sequence.max_tokens:
            return self.finish("length", delta=replace(delta, text=text))
        return self._send(delta, text, None)

    def finish(self, reason: FinishReason, error: str | None = None, delta: Delta | None = None) -> Delta:
        if reason == "length" and self.failure_at_limit:
            reason, error = "error", self.failure_at_limit
        capped = reason == "length" and self.sequence.max_tokens < self._own_limit
        delta = replace(delta or Delta(self.request.id), error=error, stop_reason=CAPPED if capped else None)
        return self._send(delta, delta.text + self._stops.flush(), reason)

    def _send(self, delta: Delta, text: str, reason: FinishReason | None) -> Delta:
        logprobs = delta.logprobs
        if self._echo is not None:
            scored = [entry.token_id for entry in self.prompt_logprobs]
            offsets = locate_tokens(self._tokenizer, scored, self._echo)
            located = (replace(entry, offset=at) for entry, at in zip(self.prompt_logprobs, offsets, strict=True))
            text, logprobs, self._echo = self._echo + text, (*located, *logprobs), None
        return replace(
            delta, text=text, logprobs=logprobs, finish_reason=reason, cached_tokens=self.sequence.cached_tokens
        )
