"""Transforms, their plan, and the two ways to run it."""
