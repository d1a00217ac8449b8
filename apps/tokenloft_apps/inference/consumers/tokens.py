"""The routes that only use a tokenizer. They count against request rates and concurrency, and are not billed."""

from collections.abc import Callable

import msgspec

from tokenloft_apps.inference import pipeline, targets
from tokenloft_apps.inference.calls.base import Call, Json
from tokenloft_apps.inference.calls.tokens import DetokenizeBody, TokenizeBody
from tokenloft_apps.inference.consumers.queued import QueuedConsumer
from tokenloft_apps.inference.images import RequestImages
from tokenloft_apps.inference.targets import Target
from tokenloft_apps.tenants.caller import Caller
from tokenloft_apps.usage import metering


class _UnbilledConsumer(QueuedConsumer):
    async def send_answer(
        self,
        caller: Caller,
        model: str | None,
        images: RequestImages,
        answer: Callable[[Target], Json],
        prompt_field: str,
    ) -> None:
        def encode() -> bytes:
            return msgspec.json.encode(answer(target))

        target = await targets.resolve(caller, model)
        with target.base.in_use(), pipeline.as_api_errors(prompt_field):
            async with metering.unbilled(caller) as headers:
                body = await images.run_off_the_loop(self.ticket, encode, prompt_field)
        self.ticket.grow(len(body))
        await self.send_encoded(body, headers=headers)


class TokensConsumer(_UnbilledConsumer):
    """`/tokenize` and `/detokenize`"""

    def __init__(self, body_type: type[TokenizeBody | DetokenizeBody]) -> None:
        super().__init__()
        self._body_type = body_type

    async def answer(self, caller: Caller) -> None:
        body: TokenizeBody | DetokenizeBody = await self.parsed_body(self._body_type)
        images, field = RequestImages(), "messages" if isinstance(body, TokenizeBody) and body.messages else "prompt"
        await self.send_answer(caller, body.model, images, lambda target: body.answer(target, images), field)


class CountTokens(_UnbilledConsumer):
    """Counts the tokens of the prompt that a call would make."""

    def __init__(self, call_type: type[Call]) -> None:
        super().__init__()
        self._call_type = call_type

    async def answer(self, caller: Caller) -> None:
        body = await self.parsed_body(self._call_type.body_type)
        call = self.call = self._call_type(body, self.scope["request_id"])
        await self.look_up(call, caller)

        def count(target: Target) -> Json:
            call.target = target
            return call.token_count()

        await self.send_answer(caller, call.body.model, call.images, count, call.prompt_field)
