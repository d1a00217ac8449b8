"""Finding files that are named by a folder or by an id on the Hugging Face hub."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from tokenloft_engine.errors import ModelError

_MODEL_SETTINGS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_MODEL_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]

Progress = Callable[[int, int], None]  # bytes done, and bytes in all


def fetch_model(source: str | Path, progress: Progress | None = None) -> Path:
    return fetch(source, _MODEL_SETTINGS, _MODEL_WEIGHTS, progress)


def fetch(
    source: str | Path, settings: Sequence[str], weights: Sequence[str], progress: Progress | None = None
) -> Path:
    """A folder as it is, or a download of `settings` and of the first kind of `weights` that the repository has."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if str(source).startswith(("/", ".", "~")):
        raise ModelError(f"There is no folder {source}.")
    bar = _reporting_bar(progress) if progress else None
    try:
        for pattern in weights:
            folder = Path(snapshot_download(str(source), allow_patterns=[*settings, pattern], tqdm_class=bar))
            if any(folder.glob(pattern)):
                break
    except Exception as error:  # the hub's client raises many kinds, its HTTP library's among them
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{source} is not a folder, and could not be fetched from the hub: {reason}") from error
    return folder


def _reporting_bar(progress: Progress) -> type[tqdm]:
    """The hub's client counts bytes on two bars, as they arrive and as they are written. The one ahead is reported."""
    counts: dict[int, int] = {}

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)  # type: ignore[no-untyped-call]
            self._counts_bytes = options.get("unit") == "B"  # a bar with no terminal keeps neither its unit nor a count

        def update(self, n: float | None = 1) -> None:
            super().update(n)
            if self._counts_bytes and self.total:
                counts[id(self)] = counts.get(id(self), 0) + int(n or 0)
                progress(min(max(counts.values()), int(self.total)), int(self.total))

    return Bar
