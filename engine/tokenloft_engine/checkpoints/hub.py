"""Finding files that are named by a folder or by an id on the Hugging Face hub."""

import glob
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import list_repo_files, snapshot_download
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from tokenloft_engine.errors import ModelError

# A sentence-transformers Dense module's weights are small, and count as settings.
_MODEL_SETTINGS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model", "*_Dense/model.safetensors"]
_MODEL_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]
_TOKEN_ADVICE = "set HF_TOKEN to a token of an account that may read it"

_GGUF_ON_HUB = re.compile(r"(?P<repository>[\w.-]+/[\w.-]+):(?P<tag>[\w.-]+)")
_GGUF_ENDING = r"(-\d{5}-of-\d{5})?\.gguf$"

Progress = Callable[[int, int], None]  # bytes done, and bytes in all


def fetch_settings(source: str | Path, revision: str | None = None) -> Path:
    """A model's folder, which may not have its weights yet."""
    if revision and Path(source).expanduser().is_dir():
        raise ModelError(f"{source} is a folder, and only a model on the hub has a revision.")
    return fetch(source, _MODEL_SETTINGS, [], revision=revision)


def fetch_model(source: str | Path, progress: Progress | None = None, revision: str | None = None) -> Path:
    return fetch(source, _MODEL_SETTINGS, _MODEL_WEIGHTS, progress, revision)


def is_gguf(source: str | Path) -> bool:
    """A path to such a file, or `owner/repository:TAG` for one on the hub."""
    named = str(source).lower().endswith(".gguf") or _GGUF_ON_HUB.fullmatch(str(source))
    return bool(named) and not Path(source).expanduser().is_dir()


def fetch_gguf(source: str | Path, progress: Progress | None = None, revision: str | None = None) -> Path:
    """A GGUF file, or the first part of a split one. Of a repository, only the files with that tag are fetched."""
    if not (named := _GGUF_ON_HUB.fullmatch(str(source))) or Path(source).is_file():
        if revision:
            raise ModelError(f"{source} is a file, and only a model on the hub has a revision.")
        return Path(source).expanduser()
    repository, tag = named["repository"], re.sub(_GGUF_ENDING, "", named["tag"])
    files: dict[str, list[str]] = {}  # by their name without the ending, which the parts of one model share
    for name in sorted(_list_files(repository, revision)):
        if re.search(_GGUF_ENDING, name) and "mmproj" not in name.lower():  # that is a vision tower
            files.setdefault(re.sub(_GGUF_ENDING, "", name), []).append(name)
    if not (matching := [stem for stem in files if re.search(rf"(^|[-./]){re.escape(tag)}$", stem, re.IGNORECASE)]):
        tags = ", ".join(sorted({re.split(r"[-./]", stem)[-1] for stem in files})) or "none"
        raise ModelError(f"{repository} has no GGUF file for {tag}. It has: {tags}.")
    parts = files[min(matching, key=len)]  # so that Q4_K_M does not mean UD-Q4_K_M where there are both
    return fetch(repository, [glob.escape(part) for part in parts], [], progress, revision) / parts[0]


def _list_files(repository: str, revision: str | None) -> list[str]:
    """Those that were fetched before will do while the hub cannot be reached."""
    try:
        return list_repo_files(repository, revision=revision)
    except Exception as error:
        try:
            folder = Path(snapshot_download(repository, revision=revision, local_files_only=True))
        except Exception:
            raise ModelError(f"{repository} could not be fetched from the hub: {_cause(error, revision)}") from error
        return [str(path.relative_to(folder)) for path in folder.rglob("*.gguf")]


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
