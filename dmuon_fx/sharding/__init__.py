"""Where tensors lie among ranks, and the collectives between them. Nothing else imports torch.distributed."""
