"""An assistant's message as a training example."""

from collections.abc import Sequence

from tokenloft_apps.inference.wire.messages import Message, image_urls
from tokenloft_apps.inference.wire.parsing import invalid
from tokenloft_apps.inference.wire.tools import Tool, tools_for_template
from tokenloft_engine.text.chat import ChatTemplate
from tokenloft_engine.text.training import encode_reply


def encode_turn(
    template: ChatTemplate, messages: Sequence[Message], tools: Sequence[Tool]
) -> tuple[list[int], list[int]]:
    """The tokens of the prompt that a request for the last message gets, and of that message up to its end token."""
    if image_urls(messages):
        raise invalid("messages", "a model can be trained only on text, and this has an image.")
    return encode_reply(template, [message.for_template() for message in messages], tools_for_template(tools))
