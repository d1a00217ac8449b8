import json

import httpx2
import openai
import pytest
from django.core.handlers.wsgi import WSGIHandler

from tokenloft_apps.batches import tasks

ENDPOINT = "/v1/completions"


def line(custom_id="a", **changes):
    request = {"custom_id": custom_id, "method": "POST", "url": ENDPOINT, "body": {"model": "m", "prompt": "né 🦉"}}
    return json.dumps(request | changes, ensure_ascii=False)


def upload(sdk, content, name="in.jsonl", **options):
    content = content.encode() if isinstance(content, str) else content
    return sdk.files.create(file=(name, content), purpose="batch", **options)


def create(sdk, content, **options):
    return sdk.batches.create(
        input_file_id=upload(sdk, content).id, endpoint=ENDPOINT, completion_window="24h", **options
    )


def advanced(sdk, batch):
    tasks.advance_batch(batch.id)
    return sdk.batches.retrieve(batch.id)


@pytest.fixture
def connect(settings, tmp_path, monkeypatch):
    """Gives clients that check every reply against the SDK's types. Batches move only when a test advances them."""
    settings.MEDIA_ROOT = tmp_path
    monkeypatch.setattr(tasks, "advance_soon", lambda batch_id: None)
    return lambda key: openai.OpenAI(
        base_url="http://testserver/v1",
        api_key=key,
        http_client=httpx2.Client(transport=httpx2.WSGITransport(WSGIHandler())),
        max_retries=0,
        _strict_response_validation=True,
    )


@pytest.fixture
def sdk(connect, issue):
    return connect(issue().value)
