"""Daphne's traps, each on a real socket."""

import contextlib
import resource
import signal
import socket
import subprocess

import httpx
import pytest

from tests.platform.toy_server import command, eventually, free_port, running

MEGABYTE = 2**20


@pytest.fixture(scope="module")
def server():
    with running() as started:
        yield started


@pytest.fixture(scope="module")
def impatient_server():
    with running(stall_seconds=0.5) as started:
        yield started


def post(path, *headers):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: x", *headers, "", ""]).encode()


def read_to_the_end(connection):
    return b"".join(iter(lambda: connection.recv(MEGABYTE), b""))


def test_an_error_before_the_headers_is_a_json_500(server):
    reply = server.http.get("/fail-before")
    assert (reply.status_code, reply.json()["error"]["type"]) == (500, "server_error")
    assert reply.headers["x-request-id"]


@pytest.mark.parametrize("path", ["/fail-after", "/forget-to-end"])
def test_an_error_after_the_headers_cuts_the_reply_and_the_server_lives(server, path):
    with server.http.stream("GET", path) as reply:
        pieces = reply.iter_bytes()
        assert next(pieces) == b"partial"
        with pytest.raises(httpx.RemoteProtocolError):
            next(pieces)
    assert server.http.get("/facts").status_code == 200


def test_a_refusal_needs_no_body_and_asks_for_none(server):
    with server.connect(post("/refuse", f"Content-Length: {2**40}", "Expect: 100-continue")) as connection:
        reply = read_to_the_end(connection)
    assert reply.startswith(b"HTTP/1.1 413 ")
    assert b"Connection: close" in reply


def test_a_client_that_sends_everything_first_still_reads_the_refusal(server):
    with server.connect(post("/refuse", f"Content-Length: {30 * MEGABYTE}") + bytes(30 * MEGABYTE)) as connection:
        assert read_to_the_end(connection).startswith(b"HTTP/1.1 413 ")


def test_a_wanted_body_is_asked_for(server):
    with server.connect(post("/count", "Content-Length: 3", "Expect: 100-continue", "Connection: close")) as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"abc")
        assert read_to_the_end(connection).endswith(b"\r\n1\r\n3\r\n0\r\n\r\n")


def test_bodies_arrive_whole_on_one_connection(server):
    for size in (0, 1, 8192, 3 * MEGABYTE):
        assert server.http.post("/count", content=bytes(size)).json() == size
        assert server.http.post("/count", content=iter([bytes(size), b"x"])).json() == size + 1


def test_pipelined_requests_are_answered_in_turn(server):
    first, second = post("/count", "Content-Length: 2"), post("/count", "Content-Length: 5", "Connection: close")
    with server.connect(first + b"ab" + second + b"abcde") as connection:
        replies = read_to_the_end(connection)
    assert 0 < replies.index(b"\r\n1\r\n2\r\n") < replies.index(b"\r\n1\r\n5\r\n")


def test_a_form_is_left_for_the_application_to_parse(server):
    headers = {"content-type": "multipart/form-data; boundary=x"}
    assert server.http.post("/count", content=b"not multipart", headers=headers).json() == 13


def test_an_unread_body_holds_the_sender_back(server):
    before, total, sent = server.memory(), 200 * MEGABYTE, 0
    with server.connect(post("/count-later", f"Content-Length: {total}", "Connection: close")) as connection:
        connection.settimeout(0.5)
        with contextlib.suppress(TimeoutError):
            while sent < total:
                sent += connection.send(bytes(min(MEGABYTE, total - sent)))
        assert sent < total / 4
        server.http.get("/release")
        connection.settimeout(30)
        connection.sendall(bytes(total - sent))
        assert str(total).encode() in read_to_the_end(connection)
    assert server.memory() - before < 20 * MEGABYTE


@pytest.mark.parametrize("sent", [b"nonsense\r\n\r\n", b"GET /\xff HTTP/1.1\r\nConnection: close\r\n\r\n"])
def test_broken_http_gets_a_json_400(server, sent):
    with server.connect(sent) as connection:
        reply = read_to_the_end(connection)
    assert reply.startswith(b"HTTP/1.1 400 ")
    assert b'{"error": {"message"' in reply


def test_a_large_reply_arrives_whole(server):
    assert server.http.get("/large").json() == "x" * 20_000_000


def test_a_stalled_reader_holds_the_application_back_and_is_dropped(impatient_server):
    with impatient_server.connect(b"GET /flood HTTP/1.1\r\nHost: x\r\n\r\n"):
        eventually(lambda: impatient_server.fact("readers_lost"))
        assert impatient_server.fact("flooded_bytes") < 32 * MEGABYTE


def test_a_stalled_sender_is_dropped(impatient_server):
    with impatient_server.connect(b"POST /count HTTP/1.1\r\nHost") as connection:
        assert read_to_the_end(connection) == b""
    with impatient_server.connect(post("/count", "Content-Length: 10") + b"half") as connection:
        assert read_to_the_end(connection) == b""
    eventually(lambda: impatient_server.fact("senders_lost"))


def test_a_thousand_connections_wait_in_the_backlog(server):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    with contextlib.ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)  # so that it accepts none of them yet
        try:
            waiting = [stack.enter_context(server.connect(b"GET /facts HTTP/1.1\r\n\r\n")) for _ in range(1000)]
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert {connection.recv(12) for connection in waiting} == {b"HTTP/1.1 200"}


def test_sigterm_lets_a_stream_finish():
    with running() as server, server.http.stream("GET", "/stream") as reply:
        lines = reply.iter_lines()
        assert next(lines) == "first"
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.fact("draining"))
        server.http.get("/release")
        assert list(lines) == ["last"]
        assert (server.process.wait(30), server.process.stdout.read()) == (0, "shutdown ran\n")


@pytest.mark.parametrize(("grace_seconds", "signals"), [(0.1, 1), (600, 2)])
def test_a_stream_that_outlasts_the_grace_time_is_ended_by_shutdown(grace_seconds, signals):
    with running(grace_seconds=grace_seconds) as server, server.http.stream("GET", "/stream") as reply:
        server.process.send_signal(signal.SIGINT)
        if signals == 2:
            eventually(lambda: server.fact("draining"))
            server.process.send_signal(signal.SIGINT)
        assert list(reply.iter_lines()) == ["first", "aborted"]
        assert server.process.wait(30) == 0


def test_the_server_answers_and_stops_during_startup():
    with running(startup="endless") as server:
        assert server.http.get("/facts").status_code == 200
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_failed_startup_is_raised():
    ended = subprocess.run(command(free_port(), startup="fails"), capture_output=True, text=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (1, "shutdown ran\n")
    assert ended.stderr.endswith("RuntimeError: no such model\n")


def test_a_port_in_use_is_one_clear_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        ended = subprocess.run(command(port), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert ended.stderr.startswith(f"Cannot listen on 127.0.0.1:{port}: ")
    assert ended.stderr.endswith("Address already in use\n")


def test_a_url_that_is_too_long_gets_a_json_400(server):
    reply = server.http.get("/facts?" + "a" * 20_000)
    assert (reply.status_code, "too long" in reply.json()["error"]["message"]) == (400, True)


def test_head_and_http_1_0_get_no_chunks(server):
    with server.connect(b"HEAD /release HTTP/1.1\r\n\r\nGET /release HTTP/1.0\r\n\r\n") as connection:
        head, second_head, body = read_to_the_end(connection).split(b"\r\n\r\n")
    assert (head[:12], second_head[:12], body) == (b"HTTP/1.1 200", b"HTTP/1.0 200", b"{}")


def test_a_line_break_in_a_header_cannot_split_the_reply(server):
    reply = server.http.get("/split")
    assert (reply.status_code, "forged" in reply.headers) == (500, False)
