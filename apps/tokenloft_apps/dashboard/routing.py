"""The dashboard's routes that Channels serves."""

from django.urls import URLPattern, path

from tokenloft_apps.dashboard.live import LiveConsumer
from tokenloft_apps.dashboard.playground import PlaygroundChat
from tokenloft_apps.inference.calls.chat import ChatCall

routes: list[URLPattern] = [path("admin/playground/<project_id>/chat", PlaygroundChat.as_asgi(call_type=ChatCall))]
sockets: list[URLPattern] = [path("admin/live", LiveConsumer.as_asgi())]
