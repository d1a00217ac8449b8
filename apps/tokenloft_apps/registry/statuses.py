"""How far one replica is with one model."""

from typing import Literal, TypedDict

Status = Literal["loading", "ready", "idle", "failed", "disabled"]


class ModelStatus(TypedDict):
    """Plain data, which the API and a replica's record pass on as it is."""

    status: Status
    stage: str | None
    progress: float | None  # of the stage, from 0 to 1
    reason: str | None


def model_status(status: Status, stage: str | None = None, reason: str | None = None) -> ModelStatus:
    return ModelStatus(status=status, stage=stage, progress=None, reason=reason)


DISABLED = model_status("disabled")
