"""The real ASGI application under the real server, with no model. Run as a program, this is that server."""

import asyncio
import os
import sys

import openai
import pytest

from tests.platform.toy_server import free_port, listening

MEGABYTE = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("home")
    changes = {"TOKENLOFT_HOME": str(home), "DJANGO_SETTINGS_MODULE": "tokenloft.settings", "DATABASE_URL": ""}
    with listening([sys.executable, "-m", __name__, str(port)], port, env=os.environ | changes) as started:
        yield started


def test_the_sdk_manages_it(server):
    with openai.OpenAI(base_url=f"http://127.0.0.1:{server.port}//v1/", api_key="-", admin_api_key="root") as client:
        projects = client.admin.organization.projects
        key = projects.service_accounts.create(projects.create(name="sdk").id, name="bot").api_key
    export = server.http.get("/v1/organization/usage/export?start_time=0", headers={"x-api-key": key.value})
    assert export.text.startswith("\ufeffstarted_at,request_id,")


def test_a_large_upload_is_never_in_memory(server):
    def form(megabytes):
        yield b'--edge\r\nContent-Disposition: form-data; name="files"; filename="weights"\r\n\r\n'
        for _ in range(megabytes):
            yield bytes(MEGABYTE)
            memory.append(server.memory())
        yield b"\r\n--edge--\r\n"

    headers = {"x-api-key": "root", "content-type": "multipart/form-data; boundary=edge"}
    for megabytes in (5, 150):  # the first loads the code
        memory = [server.memory()]
        reply = server.http.post("/v1/adapters", content=form(megabytes), headers=headers)
        assert reply.json() == {"size": megabytes * MEGABYTE}
    assert max(*memory, server.memory()) - memory[0] < 30 * MEGABYTE


@pytest.mark.parametrize(("length", "status"), [(2**30 + 1, b"413"), (2**30, b"401")])
def test_a_body_is_refused_before_it_is_sent(server, length, status):
    with server.connect(b"POST /v1/adapters HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % length) as connection:
        head, _, body = b"".join(iter(lambda: connection.recv(4096), b"")).partition(b"\r\n\r\n")
    assert (head.split()[1], b"X-Request-Id: req_" in head, body[:9]) == (status, True, b'{"error":')


def test_a_websocket_is_turned_away(server):
    handshake = (
        b"GET /v1/models HTTP/1.1\r\nHost: x\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with server.connect(handshake) as connection:
        assert connection.recv(12) == b"HTTP/1.1 403"


def main(port):
    from django.conf import settings
    from django.core.management import call_command

    from tokenloft.asgi import application
    from tokenloft.http_server import run_server
    from tokenloft_apps.tenants.bootstrap import accept_flag_keys

    def nothing():
        return asyncio.sleep(0)

    settings.ROOT_URLCONF = "tests.platform.test_asgi"  # the real routes, and an upload view that needs no model
    call_command("migrate", verbosity=0, skip_checks=True)
    accept_flag_keys([], "root")
    run_server(
        application, "127.0.0.1", port, startup=nothing, on_drain=lambda: None, shutdown=nothing, grace_seconds=1
    )


if __name__ == "__main__":
    main(int(sys.argv[1]))
