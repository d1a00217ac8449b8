"""`/tokenize` and `/detokenize`"""

from tokenloft_apps.inference import pipeline, targets
from tokenloft_apps.inference.calls.tokens import DetokenizeBody, TokenizeBody
from tokenloft_apps.inference.consumers.base import ApiConsumer
from tokenloft_apps.inference.queues import place_in_queue
from tokenloft_apps.inference.wire.parsing import parse


class TokensConsumer(ApiConsumer):
    def __init__(self, body_type: type[TokenizeBody | DetokenizeBody]) -> None:
        super().__init__()
        self._body_type = body_type

    async def handle(self, body: bytes) -> None:
        caller = await self.caller()
        with place_in_queue(caller.project_id or "") as queue, pipeline.refusals():
            parsed: TokenizeBody | DetokenizeBody = await parse(body, self._body_type)
            target = await targets.resolve(caller, parsed.model)
            await self.send_json(await queue.off_the_loop(parsed.answer, target.base.engine))
