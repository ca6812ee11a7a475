"""Kernels in CuTe DSL for SM90. Importing any module here needs the `syrk` extra."""
