"""What the pipeline measures. No label holds text that a caller chose: `model` is a loaded base model's name."""

import time

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_WAITS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_GAPS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5, 10)

_first_token = Histogram(
    "tokenloft_time_to_first_token_seconds", "From a parsed request to its first output.", ["model"], buckets=_WAITS
)
_inter_token = Histogram(
    "tokenloft_inter_token_latency_seconds", "Between two outputs of one request.", ["model"], buckets=_GAPS
)
_duration = Histogram(
    "tokenloft_request_duration_seconds", "From a parsed request to its end.", ["model"], buckets=_WAITS
)
_ended = Counter("tokenloft_requests", "Admitted requests, by how they ended.", ["model", "outcome"])
_queued = Gauge("tokenloft_queued_requests", "Admitted requests that have had no output yet.")


class Stopwatch:
    """Times one admitted request. `started` is from `time.perf_counter`."""

    def __init__(self, model: str, started: float) -> None:
        self._model, self._started = model, started
        self._last_output: float | None = None
        self._observe_gap = _inter_token.labels(model).observe
        _queued.inc()

    def output(self) -> None:
        now = time.perf_counter()
        if self._last_output is None:
            _queued.dec()
            _first_token.labels(self._model).observe(now - self._started)
        else:
            self._observe_gap(now - self._last_output)
        self._last_output = now

    def stop(self, outcome: str) -> None:
        if self._last_output is None:
            _queued.dec()
        _duration.labels(self._model).observe(time.perf_counter() - self._started)
        _ended.labels(self._model, outcome).inc()
