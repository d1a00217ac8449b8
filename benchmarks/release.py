"""Runs an earlier commit of this repository beside the working tree."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

RELEASE = "28de804"


def unpack(commit: str, folder: Path) -> tuple[list[str], dict[str, str]]:
    """Returns the command that stands for that commit's `tokenloft`, and the environment that it needs."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    roots = [str(folder / root) for root in ("platform", "apps", "engine", "kernels")]
    return [sys.executable, str(folder / "manage.py")], {"PYTHONPATH": os.pathsep.join(roots)}
