"""The engine that runs a plan on the GPU kernels. Importing any module here needs Triton."""
