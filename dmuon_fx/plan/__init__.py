"""What a step will do, as data: stage kinds, trees, matrix views, state slots and the planner."""
