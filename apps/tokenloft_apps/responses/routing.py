"""The routes that Channels serves. Those of stored responses are Django's."""

from django.urls import URLPattern, re_path

from tokenloft_apps.inference.consumers.calls import CallConsumer
from tokenloft_apps.inference.consumers.tokens import CountTokens
from tokenloft_apps.responses.call import ResponseCall

routes: list[URLPattern] = [
    re_path(r"^(?:v1/)?responses\Z", CallConsumer.as_asgi(call_type=ResponseCall)),
    re_path(r"^(?:v1/)?responses/input_tokens\Z", CountTokens.as_asgi(call_type=ResponseCall)),
]
