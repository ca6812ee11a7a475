"""The engine that runs a plan as torch operations."""
