"""The kernels as they compile for other processors than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tokenloft_kernels.cpu.intrinsics import FEATURES, LANES

pytestmark = pytest.mark.skipif("+avx2" not in FEATURES.split(","), reason="needs an x86 processor with AVX2")

AVX2 = "+avx2,+fma,+f16c"
VNNI = """
import numba
from tokenloft_kernels.cpu import int8, intrinsics, native
floats, pairs = intrinsics.PointerType("float32"), intrinsics.PointerType("int16")
share = numba.typeof(native.Share(1, 0, 1))
int8.linear.compile((share, floats, pairs, floats, floats, floats, numba.int64))
print(*int8.linear.inspect_asm().values())
"""


def python_for(processor, features, *arguments):
    target = {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    result = subprocess.run([sys.executable, *arguments], env=os.environ | target, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_kernels_pass_their_tests_at_the_other_vector_width():
    # The kernels see the first word on AVX-512 and LLVM obeys the last, so it makes each vector two of AVX2's.
    features, lanes = (AVX2, 8) if LANES == 16 else (f"+avx512f,{AVX2},-avx512f", 16)
    tests = [str(path) for path in Path(__file__).parent.glob("test_*.py") if path != Path(__file__)]
    program = f"import pytest, tokenloft_kernels.cpu.simd as s; assert s.LANES == {lanes}; exit(pytest.main())"
    assert " passed" in python_for("haswell", features, "-c", program, "-q", "-k", "not reference", *tests)


def test_8_bit_products_use_vnni_where_there_is_one():
    assert "vpdpwssd\t%zmm" in python_for("icelake-server", "+avx512f,+avx512bw,+avx512vnni", "-c", VNNI)
