"""Whether the standard OTEL_* variables turn tracing on. When they do not, no part of it is loaded or run."""

import logging
import os
from collections.abc import Mapping

from tokenloft.messages import Application

logger = logging.getLogger(__name__)


def with_tracing(application: Application) -> Application:
    """A cluster may set these variables for every program, so a setting that cannot work is no reason to stop."""
    values = {
        name.removeprefix("OTEL_"): value.strip().lower() for name, value in os.environ.items() if name[:5] == "OTEL_"
    }
    has_endpoint = values.get("EXPORTER_OTLP_TRACES_ENDPOINT") or values.get("EXPORTER_OTLP_ENDPOINT")
    exporter = values.get("TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    if exporter == "none" or values.get("SDK_DISABLED") == "true":
        return application
    if problem := _problem_with(exporter, values):
        logger.warning("Tracing is off: %s.", problem)
        return application
    try:
        from tokenloft.asgi.traced import Traced, tracer_from_environment
    except ImportError:
        logger.warning("Tracing is off: it needs the extra 'otel' (pip install 'tokenloft[otel]').")
        return application
    return Traced(application, tracer_from_environment(to_console=exporter == "console"))


def _problem_with(exporter: str, values: Mapping[str, str]) -> str | None:
    protocol = values.get("EXPORTER_OTLP_TRACES_PROTOCOL") or values.get("EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    if exporter not in ("otlp", "console"):
        return f"OTEL_TRACES_EXPORTER must be otlp, console or none, and is {exporter!r}"
    if exporter == "otlp" and protocol != "http/protobuf":
        return f"the OTLP protocol must be http/protobuf (a collector's port 4318), and is {protocol!r}"
    return None
