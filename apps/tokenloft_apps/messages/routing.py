from django.urls import URLPattern, re_path

from tokenloft_apps.inference.consumers.calls import CallConsumer
from tokenloft_apps.inference.consumers.tokens import CountTokens
from tokenloft_apps.messages.call import MessageCall

routes: list[URLPattern] = [
    re_path(r"^(?:v1/)?messages\Z", CallConsumer.as_asgi(call_type=MessageCall)),
    re_path(r"^(?:v1/)?messages/count_tokens\Z", CountTokens.as_asgi(call_type=MessageCall)),
]
