"""A chain as a `torch.optim.Optimizer`."""
