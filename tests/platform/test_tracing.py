"""When tracing is on. tests/e2e/inference/test_traces.py has what it then sends."""

import os
import subprocess
import sys

import pytest

from tokenloft.asgi.tracing import with_tracing

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}


@pytest.fixture(autouse=True)
def _no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "warning"),
    [
        ({"OTEL_SERVICE_NAME": "a"}, ""),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "True"}, ""),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, ""),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "must be http/protobuf"),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp"),
        (ENDPOINT, "tokenloft[otel]"),
    ],
)
def test_when_it_is_off_no_layer_is_added(monkeypatch, caplog, variables, warning):
    monkeypatch.setitem(sys.modules, "tokenloft.asgi.traced", None)  # as if the extra were not installed
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert with_tracing(application := object()) is application
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.slow
def test_nor_is_the_exporter_loaded():
    program = "import sys, tokenloft.asgi; sys.exit('opentelemetry.exporter' in sys.modules)"
    env = os.environ | {"DJANGO_SETTINGS_MODULE": "tests.settings"}
    assert subprocess.run([sys.executable, "-c", program], env=env, timeout=120).returncode == 0
