"""Finding files that are named by a folder or by an id on the Hugging Face hub."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from tokenloft_engine.errors import ModelError

# A sentence-transformers Dense module's weights are small, and count as settings.
_MODEL_SETTINGS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*_Dense/model.safetensors"]
_MODEL_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
_TOKEN_ADVICE = "set HF_TOKEN to a token of an account that may read it"

Progress = Callable[[int, int], None]  # bytes done, and bytes in all


def fetch_settings(source: str | Path, revision: str | None = None) -> Path:
    """A model's folder, which may not have its weights yet."""
    if revision and Path(source).expanduser().is_dir():
        raise ModelError(f"{source} is a folder, and only a model on the hub has a revision.")
    return fetch(source, _MODEL_SETTINGS, [], revision=revision)


def fetch_model(source: str | Path, progress: Progress | None = None, revision: str | None = None) -> Path:
    return fetch(source, _MODEL_SETTINGS, _MODEL_WEIGHTS, progress, revision)


def fetch(
    source: str | Path,
    settings: Sequence[str],
    weights: Sequence[str],
    progress: Progress | None = None,
    revision: str | None = None,
) -> Path:
    """A folder as it is, or a download of `settings` and of the first kind of `weights` that the repository has."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if str(source).startswith(("/", ".", "~")):
        raise ModelError(f"There is no folder {source}.")
    bar = _reporting_bar(progress) if progress else None
    try:
        for patterns in [[*settings, pattern] for pattern in weights] or [list(settings)]:
            folder = Path(snapshot_download(str(source), revision=revision, allow_patterns=patterns, tqdm_class=bar))
            if any(folder.glob(patterns[-1])):
                break
    except Exception as error:  # the hub's client raises many kinds, its HTTP library's among them
        cause = _cause(error, revision)
        raise ModelError(f"{source} is not a folder, and could not be fetched from the hub: {cause}") from error
    return folder


def _cause(error: BaseException, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return f"it is gated. Accept its terms on its page, and {_TOKEN_ADVICE}."
    if isinstance(error, RevisionNotFoundError):
        return f"it has no commit, tag or branch {revision!r}."
    # To a caller who may not read a repository, the hub does not say whether it exists.
    if isinstance(error, HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return f"there is no such public repository. Check the spelling or, if it is private or gated, {_TOKEN_ADVICE}."
    if isinstance(error.__cause__, HfHubHTTPError):
        return _cause(error.__cause__, revision)
    return str(error).strip().partition("\n")[0]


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
