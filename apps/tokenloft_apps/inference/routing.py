"""The inference routes, which Channels serves."""

from django.urls import URLPattern, re_path

from tokenloft_apps.inference.calls.chat import ChatCall
from tokenloft_apps.inference.calls.completions import CompletionCall
from tokenloft_apps.inference.calls.embeddings import EmbeddingCall
from tokenloft_apps.inference.calls.rerank import RerankCall
from tokenloft_apps.inference.calls.tokens import DetokenizeBody, TokenizeBody
from tokenloft_apps.inference.consumers.calls import CallConsumer
from tokenloft_apps.inference.consumers.models import ModelsConsumer
from tokenloft_apps.inference.consumers.tokens import TokensConsumer

routes: list[URLPattern] = [
    re_path(r"^(?:v1/)?chat/completions\Z", CallConsumer.as_asgi(call_type=ChatCall)),
    re_path(r"^(?:v1/)?completions\Z", CallConsumer.as_asgi(call_type=CompletionCall)),
    re_path(r"^(?:v1/)?embeddings\Z", CallConsumer.as_asgi(call_type=EmbeddingCall)),
    re_path(r"^(?:v[12]/)?rerank\Z", CallConsumer.as_asgi(call_type=RerankCall)),
    re_path(r"^(?:v1/)?tokenize\Z", TokensConsumer.as_asgi(body_type=TokenizeBody)),
    re_path(r"^(?:v1/)?detokenize\Z", TokensConsumer.as_asgi(body_type=DetokenizeBody)),
    re_path(r"^(?:v1/)?models(?:/(?P<name>.+))?\Z", ModelsConsumer.as_asgi()),
]
