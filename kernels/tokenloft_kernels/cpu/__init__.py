"""The tuned CPU back end: kernels written in Python, compiled for the host processor by Numba.

`simd` gives them pointers and vectors, `native` compiles them, `program` runs a list of them on all cores without the
GIL, and `backend` turns the kernel interface into such lists.
"""
