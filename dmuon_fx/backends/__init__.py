"""The ways to run a plan: torch operations, GPU kernels, and compiled loops on the CPU."""
