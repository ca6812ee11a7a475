"""Holds the routing of real architectures against what their forward passes do. Run `python -m benchmarks.routing`."""
