"""Operations for which plain torch is slow on a CPU. They run on any device.

`reference` has the plain version of each. tests/test_kernels.py checks parity, and benchmarks/kernels.py the speedup.
"""
