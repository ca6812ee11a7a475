"""Triton and CuTe kernels. Importing any module here needs Triton."""
