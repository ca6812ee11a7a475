"""Owners, exchanges and sums across ranks. Nothing else imports torch.distributed."""
