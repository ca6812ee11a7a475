"""Torch operations: the reference, and the only backend with derivatives."""
