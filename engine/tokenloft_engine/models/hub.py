"""Finding files that are named by a folder or by an id on the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import snapshot_download

from tokenloft_engine.errors import ModelError

_MODEL_SETTINGS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_MODEL_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin"]


def fetch_model(source: str | Path) -> Path:
    return fetch(source, _MODEL_SETTINGS, _MODEL_WEIGHTS)


def fetch(source: str | Path, settings: Sequence[str], weights: Sequence[str]) -> Path:
    """A folder as it is, or a download of `settings` and of the first kind of `weights` that the repository has."""
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if str(source).startswith(("/", ".", "~")):
        raise ModelError(f"There is no folder {source}.")
    try:
        for pattern in weights:
            folder = Path(snapshot_download(str(source), allow_patterns=[*settings, pattern]))
            if any(folder.glob(pattern)):
                break
    except Exception as error:  # the hub's client raises many kinds, its HTTP library's among them
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(f"{source} is not a folder, and could not be fetched from the hub: {reason}") from error
    return folder
