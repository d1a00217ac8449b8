"""Tests the kernels and the engine on this machine's GPU, and then benchmarks them.

Run it in a checkout. Nothing has to be installed from it, and it needs neither Django nor a network.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def main():
    parser = argparse.ArgumentParser("python -m tests.gpu", description=__doc__)
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="Selects tests, as in pytest.")
    parser.epilog = "Other arguments go to benchmarks/gpu.py: --shapes, --attention-backend and --json."
    options, others = parser.parse_known_args()

    paths = [ROOT, ROOT / "engine", ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths)), "HF_HUB_OFFLINE": "1"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    # Without the project's settings for pytest, which name Django's.
    tests = ["pytest", "-c", os.devnull, "--rootdir", ROOT, "--confcutdir", ROOT, "-q", "-rfEs", "-k", options.k]
    commands = {"tests": [*tests, ROOT / "tests/gpu"], "benchmark": ["benchmarks.gpu", *others]}

    # A process each, so that the benchmark has the GPU to itself. It runs even if a test fails.
    failed = [
        name
        for name, command in commands.items()
        if options.only in (None, name) and subprocess.call([sys.executable, "-m", *command], env=environment)
    ]
    sys.exit(f"Failed: {' and '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main()
