"""From a user's call to a flat step: checks, caches, the choice of backend, and torch.compile."""
