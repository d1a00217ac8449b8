"""The systems on which Tokenloft runs. `make` runs this file before it installs, so old Pythons must parse it."""

import platform
import sys

_PROCESSORS = {"Linux": ("x86_64", "aarch64"), "Darwin": ("arm64",)}  # those for which torch has wheels
_SUPPORTED = "Tokenloft runs on Linux (x86-64 or Arm64, with glibc 2.28 or later) and on macOS with Apple silicon"


def require_supported_system() -> None:
    """Exits with a message that names the cause, where pip or an import would fail obscurely."""
    if tuple(sys.version_info) < (3, 11):
        sys.exit(f"Tokenloft needs Python 3.11 or later, not {platform.python_version()}. Give make PYTHON=python3.11.")
    system, processor = platform.system(), platform.machine()
    if processor not in _PROCESSORS.get(system, ()):
        advice = " On Windows, use WSL 2." if system == "Windows" else ""
        sys.exit(f"{_SUPPORTED}, and this is {system} on {processor}.{advice}")
    if system == "Linux":
        library, version = platform.libc_ver()
        if library != "glibc" or [int(part) for part in version.split(".")[:2]] < [2, 28]:
            sys.exit(f"{_SUPPORTED}, and this has {f'glibc {version}' if library == 'glibc' else 'no glibc'}.")


if __name__ == "__main__":
    require_supported_system()
