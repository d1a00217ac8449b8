import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from tests.devices import off_gpu

SHARED_MEMORY = 99 * 1024  # a program's limit on sm_86 and sm_89; sm_80 has 163 KiB and sm_90 227 KiB


@off_gpu
def test_every_kernel_compiles_for_ampere_and_hopper_within_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    options = {"env": environment, "cwd": Path(__file__).parents[2], "stdout": subprocess.PIPE}
    command = [sys.executable, "-m", "tests.gpu.compile_kernels"]
    with (
        subprocess.Popen([*command, "80"], **options) as ampere,
        subprocess.Popen([*command, "90"], **options) as hopper,
    ):
        outputs = [compiler.communicate()[0] for compiler in (ampere, hopper)]
    assert (ampere.returncode, hopper.returncode) == (0, 0)
    for output in outputs:
        binaries = [json.loads(line) for line in output.splitlines()]
        counts = Counter(binary["kernel"] for binary in binaries)
        assert counts.keys() == {
            "_attend",
            "_merge",
            "_store",
            "_norm",
            "_rotate",
            "_activate",
            "_shrink",
            "_expand",
            "_grouped_linear",
            "_quantized_linear",
            "_quantized_lookup",
        }
        assert counts["_attend"] == 10  # prefill and decode, at four head sizes and with all the variants
        assert all(binary["bytes"] and binary["shared"] <= SHARED_MEMORY for binary in binaries), binaries
