"""Tensors in, tensors out: nothing here knows a pytree or a rank."""
