"""/metrics. As a consumer it takes any Host, and with the scraping token it needs no database."""

import secrets

from django.conf import settings
from django.urls import URLPattern, re_path
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from tokenloft_apps.inference.consumers import ApiConsumer
from tokenloft_apps.operations import metrics
from tokenloft_apps.tenants.authentication import digest_of, identify, presented_digest


class Metrics(ApiConsumer):
    methods = ("GET",)

    async def handle(self, body: bytes) -> None:
        if not self._has_scraping_token():
            (await identify(self.scope["headers"])).require_admin()
        headers = [(b"content-type", CONTENT_TYPE_PLAIN_0_0_4.encode())]
        await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        await self.send({"type": "http.response.body", "body": metrics.as_text()})

    def _has_scraping_token(self) -> bool:
        headers, token = dict(self.scope["headers"]), settings.METRICS_TOKEN
        presented = presented_digest(headers.get(b"authorization", b""), headers.get(b"x-api-key", b""))
        return bool(token) and secrets.compare_digest(presented, digest_of(token.encode()))


routes: list[URLPattern] = [re_path(r"^metrics\Z", Metrics.as_asgi())]
