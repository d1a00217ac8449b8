import json
import os
import subprocess
import sys
from pathlib import Path

from tests.devices import off_gpu

ABSENT = ["django", "pytest_django", "channels", "msgspec", "llguidance", "jsonschema", "flash_attn", "tokenloft_apps"]


@off_gpu
def test_the_command_tests_and_benchmarks_with_only_the_engines_own_dependencies(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    command = ["-m", "tests.gpu", "-k", "test_caps or a_real_grammar", "--json", tmp_path / "figures.json"]
    command += ["--attention-backend", "reference"]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    said = subprocess.check_output([sys.executable, *command], text=True, **options)
    assert "1 passed, 1 skipped" in said
    assert "There is no CUDA device" in said
    (figures,) = json.loads((tmp_path / "figures.json").read_text())
    assert figures["tokenloft"].keys() > figures["transformers"].keys()
    assert len(figures["ratios"]) == 3
