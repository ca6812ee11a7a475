"""What torch.compile runs in place of the package's Python. Imported on first use: torch._dynamo takes seconds."""
