"""Servers on loopback for the one under test to call."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


class _Handler(BaseHTTPRequestHandler):
    def answer(self, status, headers, body):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


class Site(_Handler):
    """Serves `pages`, which are (status, headers, body) by path, and lists the paths asked for in `received`."""

    def do_GET(self):
        self.server.received.append(self.path)
        self.answer(*self.server.pages.get(self.path, (404, {}, b"")))


class Collector(_Handler):
    """Takes traces by OTLP, and lists their spans in `received`."""

    def do_POST(self):
        export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
        self.server.received += [
            span for resource in export.resource_spans for scope in resource.scope_spans for span in scope.spans
        ]
        self.answer(200, {"content-length": "0"}, b"")


@contextlib.contextmanager
def listening(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url, server.pages, server.received = f"http://127.0.0.1:{server.server_port}", {}, []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
